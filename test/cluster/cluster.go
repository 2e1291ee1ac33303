package cluster

import (
	"encoding/json"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// Cluster is a control plane and its first node, which share a box.
type Cluster struct {
	*Node
	// Config and Client are an administrator's.
	Config *rest.Config
	Client *kubernetes.Clientset
	// Pods and Nodes have seen every version since the start.
	Pods  *Record[*v1.Pod]
	Nodes *Record[*v1.Node]
}

// Start starts etcd, the API server, the controllers, the scheduler and node1, and waits until that is Ready.
func Start(t testing.TB, options Options) *Cluster {
	t.Helper()
	parts := []string{Controllers, "scheduler"}
	if options.Services {
		parts = append(parts, "proxy", "dns")
	}
	c := &Cluster{Node: newNode(t, 1, options, "up", parts...)}
	var err error
	c.Config, err = clientcmd.BuildConfigFromFlags("", c.Path("/etc/kubernetes/super-admin.conf"))
	Must(t, err)
	c.Config.QPS, c.Config.Dial = -1, c.Dial
	c.Config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	if options.Lean {
		c.Config.ContentType = runtime.ContentTypeProtobuf
	}
	c.Client, err = kubernetes.NewForConfig(c.Config)
	Must(t, err)
	c.Pods = Follow[*v1.Pod](t, c.Client.CoreV1().RESTClient(), "pods")
	c.Nodes = Follow[*v1.Node](t, c.Client.CoreV1().RESTClient(), "nodes")
	c.bringUp(t, c.Node)
	return c
}

// AddNode joins node2 to the cluster, and waits until it is Ready. There can be no third.
func (c *Cluster) AddNode(t testing.TB, options Options) *Node {
	t.Helper()
	n := newNode(t, 2, options, "join", filepath.Base(c.Dir))
	c.bringUp(t, n)
	return n
}

func (c *Cluster) bringUp(t testing.TB, n *Node) {
	t.Helper()
	if !n.options.NoAgent {
		n.StartAgent(t)
		c.Nodes.Wait(t, n.Name, "is Ready", NodeReady)
	}
}

// RestartAgent kills the first node's agent and starts it again. The Node reads Ready throughout,
// so this waits until the new agent has run a pod to its end.
func (c *Cluster) RestartAgent(t testing.TB) {
	t.Helper()
	c.Kill(t, Agent)
	c.StartAgent(t)
	canary := c.Create(t, Pod("", "true", Never, HostNetwork, func(p *v1.Pod) { p.GenerateName = "canary-" }))
	c.Pods.Wait(t, canary.Name, "is run by the new agent", Succeeded)
}

// Kubectl runs kubectl as an administrator and returns its trimmed output.
func (c *Cluster) Kubectl(t testing.TB, args ...string) string {
	t.Helper()
	return c.Exec(t, append([]string{"kubectl"}, args...)...)
}

// Apply is `kubectl apply` of YAML or JSON.
func (c *Cluster) Apply(t testing.TB, manifest string) {
	t.Helper()
	_, err := c.Try(strings.NewReader(manifest), "kubectl", "apply", "-f", "-")
	Must(t, err)
}

// PodAPI is the client for pods in the default namespace.
func (c *Cluster) PodAPI() corev1.PodInterface {
	return c.Client.CoreV1().Pods(metav1.NamespaceDefault)
}

// Create sends a pod to the API server.
func (c *Cluster) Create(t testing.TB, pod *v1.Pod) *v1.Pod {
	t.Helper()
	pod, err := c.Client.CoreV1().Pods(pod.Namespace).Create(t.Context(), pod, metav1.CreateOptions{})
	Must(t, err)
	return pod
}

// Run creates a pod and waits until it is Ready.
func (c *Cluster) Run(t testing.TB, pod *v1.Pod) *v1.Pod {
	t.Helper()
	pod = c.Create(t, pod)
	return c.Pods.Wait(t, keyOf(pod), "is Ready", func(p *v1.Pod) bool { return p.UID == pod.UID && Ready(p) })
}

// Delete asks for a pod in the default namespace to be deleted. Pods.WaitGone waits for that.
func (c *Cluster) Delete(t testing.TB, name string) {
	t.Helper()
	Must(t, c.PodAPI().Delete(t.Context(), name, metav1.DeleteOptions{}))
}

// WaitEvent waits for an event with that reason about the named object, of any kind and namespace.
func (c *Cluster) WaitEvent(t testing.TB, name, reason string) (event v1.Event) {
	t.Helper()
	Eventually(t, "a "+reason+" event about "+name, func() bool {
		list, err := c.Client.CoreV1().Events("").List(t.Context(),
			metav1.ListOptions{FieldSelector: "involvedObject.name=" + name + ",reason=" + reason})
		if err != nil || len(list.Items) == 0 {
			return false
		}
		event = list.Items[0]
		return true
	})
	return event
}

// Request is something that a node asked of the API server.
type Request struct {
	Verb   string // get, list, watch, create, patch, ...
	Object struct {
		Resource, Subresource, Namespace, Name string
	} `json:"objectRef"`
	Response  struct{ Code int } `json:"responseStatus"`
	At        time.Time          `json:"requestReceivedTimestamp"`
	UserAgent string
}

// Requests lists what nodes have asked of the API server, from its audit log, in the order of the answers.
func (c *Cluster) Requests() (requests []Request) {
	for line := range strings.Lines(c.Log("audit")) {
		var entry struct {
			Request
			Stage string
		}
		// A watch is logged when it starts and again when it ends. The last line may be half written.
		if json.Unmarshal([]byte(line), &entry) == nil && (entry.Verb != "watch" || entry.Stage == "ResponseStarted") {
			requests = append(requests, entry.Request)
		}
	}
	return requests
}
