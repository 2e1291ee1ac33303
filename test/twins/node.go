package twins

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/test/cluster"
	"cleat/test/twins/scenario"
)

// config keeps upstream's longest waits below patience.
const config = `
syncFrequency: 10s
crashLoopBackOff: {maxContainerRestartPeriod: 10s}
maxPods: 250`

// node is one agent in its cluster. It hands what it hears of each pod to that pod's twin.
type node struct {
	*cluster.Cluster
	twins sync.Map // by pod name
}

func startNode(t testing.TB, agent, actor string) *node {
	n := &node{Cluster: cluster.Start(t, cluster.Options{Agent: agent, Config: config, Lean: true, Disk: 4 << 30})}
	n.Stop(t, cluster.Controllers) // they would only take CPU
	n.Stop(t, "scheduler")

	program, err := os.ReadFile(actor)
	cluster.Must(t, err)
	for _, tag := range []string{"1", "2"} {
		image := n.AddImage(t, strings.TrimPrefix(scenario.Image, "registry.k8s.io/")+":"+tag, cluster.Image{
			Files: fstest.MapFS{"actor": {Data: program, Mode: 0o755}}, Config: oci.ImageConfig{Env: []string{"IMAGE=" + tag}},
		})
		// Otherwise the first pod alone would have the events of a pull.
		_, err := n.Images.PullImage(t.Context(), &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: image}})
		cluster.Must(t, err)
	}

	listener, err := net.Listen("unix", filepath.Join(n.Dir, "marks/twins.sock"))
	cluster.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go n.serve(listener)
	follow(t, n, "pods", func(pod *v1.Pod, gone bool) { n.with(pod.Name, func(w *twin) { w.sawPod(pod, gone) }) })
	follow(t, n, "events", func(event *v1.Event, _ bool) { n.with(event.InvolvedObject.Name, func(w *twin) { w.sawEvent(event) }) })
	n.awaitAgent(t)
	return n
}

func (n *node) with(pod string, do func(*twin)) {
	if w, known := n.twins.Load(pod); known {
		do(w.(*twin))
	}
}

func follow[T any, P interface {
	*T
	runtime.Object
}](t testing.TB, n *node, resource string, saw func(object P, gone bool)) {
	tell := func(object any, gone bool) {
		if last, missed := object.(cache.DeletedFinalStateUnknown); missed {
			object = last.Obj
		}
		saw(object.(P), gone)
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(n.Client.CoreV1().RESTClient(), resource, metav1.NamespaceDefault, fields.Everything()),
		ObjectType:    P(new(T)),
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(object any) { tell(object, false) },
			UpdateFunc: func(_, object any) { tell(object, false) },
			DeleteFunc: func(object any) { tell(object, true) },
		},
	})
	go informer.RunWithContext(t.Context())
	cluster.Eventually(t, resource+" are watched", informer.HasSynced)
}

// serve takes the actors' calls. Each begins with the pod, the container, and "run" or a question.
func (n *node) serve(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			lines := bufio.NewScanner(conn)
			lines.Scan()
			var pod, container, what string
			if _, err := fmt.Sscan(lines.Text(), &pod, &container, &what); err != nil {
				return
			}
			n.with(pod, func(w *twin) {
				if what == "run" {
					w.direct(container, conn, lines)
				} else {
					w.answer(container, what, conn, lines)
				}
			})
		}()
	}
}

// awaitAgent waits until the agent has run a pod to its end.
func (n *node) awaitAgent(t testing.TB) {
	canary := n.Create(t, cluster.Pod("", "true", cluster.Never, cluster.HostNetwork, func(p *v1.Pod) { p.GenerateName = "canary-" }))
	n.Pods.Wait(t, canary.Name, "has run", cluster.Succeeded)
	n.Delete(t, canary.Name)
}

// wasReadySince reports whether the Node has been Ready in all its versions but the first so many.
func (n *node) wasReadySince(versions int) bool {
	return !slices.ContainsFunc(n.Nodes.History(n.Name)[versions:], func(node *v1.Node) bool { return !cluster.NodeReady(node) })
}
