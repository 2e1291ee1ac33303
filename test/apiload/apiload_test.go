// Package apiload counts what cleat and the upstream kubelet ask of one API server, for docs/api-load.md.
package apiload

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	. "cleat/test/cluster"
)

const (
	// The less favourable case for cleat, which follows Services namespace by namespace.
	podsPerNode, namespaces = 30, 10
	// Each phase is counted until its stragglers have come, such as events.
	settle   = 8 * time.Second
	idle     = time.Minute
	outage   = 20 * time.Second
	recovery = 45 * time.Second
)

var watchLength = regexp.MustCompile(`timeoutSeconds=([1-9]\d*)`)

// counts has, for each kind of request, the numbers for cleat and for upstream.
type counts map[string][2]int

func (c counts) add(kind string, agent, n int) {
	row := c[kind]
	row[agent] += n
	c[kind] = row
}

func (c counts) print(title string) {
	var total [2]int
	fmt.Printf("\n| %s | cleat | upstream |\n|---|---:|---:|\n", title)
	for _, kind := range slices.Sorted(maps.Keys(c)) {
		fmt.Printf("| %s | %d | %d |\n", kind, c[kind][0], c[kind][1])
		total[0], total[1] = total[0]+c[kind][0], total[1]+c[kind][1]
	}
	fmt.Printf("| all | %d | %d |\n", total[0], total[1])
}

// audit reads the audit log: the requests received since a time, the watches that are still open, and how often
// in a day those have to be renewed, by the length that each has asked for.
func audit(c *Cluster, since time.Time) (requests, open, renewals counts) {
	requests, open, renewals = counts{}, counts{}, counts{}
	for line := range strings.Lines(c.Log("audit")) {
		var entry struct {
			Request
			Stage, RequestURI string
			User              struct{ Username string }
		}
		if json.Unmarshal([]byte(line), &entry) != nil || entry.At.Before(since) {
			continue
		}
		agent := slices.Index([]string{"system:node:node1", "system:node:node2"}, entry.User.Username)
		resource := path.Join(entry.Object.Resource, entry.Object.Subresource)
		if entry.Verb == "watch" {
			change := map[bool]int{true: 1, false: -1}[entry.Stage == "ResponseStarted"]
			open.add(resource, agent, change)
			if length := watchLength.FindStringSubmatch(entry.RequestURI); length != nil {
				seconds, _ := strconv.Atoi(length[1])
				renewals.add(resource, agent, change*24*3600/seconds)
			}
			if change < 0 {
				continue
			}
		}
		if entry.Response.Code >= 400 {
			resource += " (" + strconv.Itoa(entry.Response.Code) + ")"
		}
		requests.add(entry.Verb+" "+resource, agent, 1)
	}
	return requests, open, renewals
}

// unanswered is how many of an agent's requests have found no server, by its own count.
func unanswered(t *testing.T, c *Cluster, n *Node) (sum int) {
	t.Helper()
	reply, err := c.HTTP().Get("http://" + net.JoinHostPort(n.IP, "10255") + "/metrics")
	Must(t, err)
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	Must(t, err)
	for line := range strings.Lines(string(body)) {
		if strings.HasPrefix(line, `rest_client_requests_total{code="<error>"`) {
			count, err := strconv.Atoi(strings.TrimSpace(line[strings.LastIndex(line, " "):]))
			Must(t, err)
			sum += count
		}
	}
	return sum
}

func TestLoad(t *testing.T) {
	if os.Getenv("CLEAT_API_LOAD") == "" {
		t.Skip("takes minutes: run make api-load")
	}
	phase := func(c *Cluster, title string, since time.Time, wait time.Duration) counts {
		time.Sleep(wait)
		requests, _, _ := audit(c, since)
		requests.print(title)
		return requests
	}
	watches := func(c *Cluster, title string) {
		_, open, renewals := audit(c, time.Time{})
		open.print(title)
		renewals.print("Their renewals in a day")
	}
	const config = "readOnlyPort: 10255" // for metrics that can be read without the API server
	c := Start(t, Options{Config: config})
	for i := range namespaces {
		space := "team-" + strconv.Itoa(i)
		c.Kubectl(t, "create", "namespace", space)
		c.Kubectl(t, "wait", "-n", space, "--for=create", "serviceaccount/default", "configmap/kube-root-ca.crt")
	}
	nodes := []*Node{c.Node, c.AddNode(t, Options{Config: config, Agent: Tool("kubelet")})}
	phase(c, "Registering", time.Time{}, settle)
	watches(c, "Watches without pods")

	var names []string
	began := time.Now()
	for i := range podsPerNode * len(nodes) {
		space, name := "team-"+strconv.Itoa(i/len(nodes)%namespaces), "pod-"+strconv.Itoa(i)
		_, err := c.Client.CoreV1().ConfigMaps(space).Create(t.Context(), &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
		Must(t, err)
		own := v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: name}}}
		pod := Pod(name, Idle, WithVolume("own", own), func(p *v1.Pod) { p.Namespace, p.Spec.NodeName = space, nodes[i%len(nodes)].Name })
		_, err = c.Client.CoreV1().Pods(space).Create(t.Context(), pod, metav1.CreateOptions{})
		Must(t, err)
		names = append(names, space+"/"+name)
	}
	for _, name := range names {
		c.Pods.Wait(t, name, "is Ready", Ready)
	}
	if started := phase(c, "Starting the pods", began, settle); started["patch pods/status"][0] > 2*podsPerNode {
		t.Error("more than two status writes for each pod started")
	}
	watches(c, "Watches while pods start")
	phase(c, "The minute after", time.Now(), idle)
	watches(c, "Watches at rest")
	if quiet := phase(c, "An idle minute", time.Now(), idle); quiet["patch pods/status"][0]+quiet["get pods"][0] > 0 {
		t.Error("requests about pods while idle")
	}

	c.Kill(t, APIServer)
	time.Sleep(outage / 4)
	attempts := counts{}
	for sign := -1; sign <= 1; sign += 2 {
		for agent, n := range nodes {
			attempts.add("unanswered", agent, sign*unanswered(t, c, n))
		}
		if sign < 0 {
			time.Sleep(outage)
		}
	}
	attempts.print("20 s of an outage")
	began = time.Now()
	c.Start(t, APIServer)
	phase(c, "The 45 s after it", began, recovery)

	began = time.Now()
	for _, name := range names {
		Must(t, c.Client.CoreV1().Pods(path.Dir(name)).Delete(t.Context(), path.Base(name), metav1.DeleteOptions{}))
	}
	for _, name := range names {
		c.Pods.WaitGone(t, name)
	}
	phase(c, "Deleting the pods", began, settle/2)
}
