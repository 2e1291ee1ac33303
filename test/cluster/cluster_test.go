package cluster_test

import (
	"io"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	v1 "k8s.io/api/core/v1"

	"cleat/test/cluster"
)

// Two nodes and Services: what only the whole harness can show.
func TestPodsOnTwoNodesReachEachOther(t *testing.T) {
	c := cluster.Start(t, cluster.Options{Services: true, Config: "maxPods: 42"})
	second := c.AddNode(t, cluster.Options{Runtime: "containerd-1.6"})
	c.Nodes.Wait(t, c.Name, "has the configured capacity", func(n *v1.Node) bool { return n.Status.Capacity.Pods().Value() == 42 })

	image := second.AddImage(t, "site:1", cluster.Image{Files: fstest.MapFS{"www/index.html": {Data: []byte("hello"), Mode: 0o644}}})
	web := c.Run(t, cluster.Pod("web", "httpd -h /www; "+cluster.Idle, func(p *v1.Pod) {
		p.Labels, p.Spec.NodeName, p.Spec.Containers[0].Image = map[string]string{"app": "web"}, second.Name, image
	}))
	if live := second.Live(t, "web"); !slices.Equal(live, []string{cluster.ID(web)}) {
		t.Errorf("the runtime runs %v, the API names %s", live, cluster.ID(web))
	}
	c.Kubectl(t, "expose", "pod", "web", "--port", "80")
	c.Create(t, cluster.Pod("client", "until timeout 3 wget -qO /m/page web; do sleep 0.2; done", cluster.Never))
	c.WaitMarks(t, "page", "hello")
	c.Pods.Wait(t, "client", "has succeeded", cluster.Succeeded)
	c.WaitEvent(t, "client", "Started")

	reply, err := c.HTTP().Get("http://" + web.Status.PodIP)
	cluster.Must(t, err)
	defer reply.Body.Close()
	if page, _ := io.ReadAll(reply.Body); string(page) != "hello" {
		t.Errorf("the first node read %q from the pod", page)
	}
	if pods := c.AgentGet(t, "/pods"); !strings.Contains(pods, `"client"`) || strings.Contains(pods, string(web.UID)) {
		t.Errorf("the first node lists the wrong pods: %s", pods)
	}
	c.Delete(t, "web")
	c.Pods.WaitGone(t, "web")
	cluster.Eventually(t, "the audit log shows that the node removed the pod", func() bool {
		return slices.ContainsFunc(c.Requests(), func(r cluster.Request) bool { return r.Verb == "delete" && r.Object.Name == "web" })
	})
}
