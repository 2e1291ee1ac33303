package faults

import (
	"bytes"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"

	. "cleat/test/cluster"
)

// relay stands between a node and the API server, as a load balancer does.
type relay struct {
	mu    sync.Mutex
	links []*link
}

type link struct {
	node   *net.TCPConn
	frozen atomic.Bool
}

// forward is one direction of a link. Once that is frozen it swallows everything, so even TCP notices nothing.
type forward struct {
	*link
	to io.Writer
}

func (f forward) Write(data []byte) (int, error) {
	if f.frozen.Load() {
		return len(data), nil
	}
	return f.to.Write(data)
}

func (r *relay) serve(t *testing.T, c *Cluster, listener net.Listener) {
	for {
		node, err := listener.Accept()
		if err != nil {
			return
		}
		server, err := c.Dial(t.Context(), "tcp", c.IP+":6443")
		if err != nil {
			_ = node.Close()
			continue
		}
		l := &link{node: node.(*net.TCPConn)}
		r.mu.Lock()
		r.links = append(r.links, l)
		r.mu.Unlock()
		go func() {
			_, _ = io.Copy(forward{l, server}, node)
			_, _ = node.Close(), server.Close()
		}()
		go func() {
			if _, _ = io.Copy(forward{l, node}, server); !l.frozen.Load() {
				_ = node.Close()
			}
		}()
	}
}

// each does something to the links that there are now. Later ones work.
func (r *relay) each(do func(*link)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, l := range r.links {
		do(l)
	}
}

func brokenLinks(t *testing.T, c *Cluster) {
	n := c.AddNode(t, Options{NoAgent: true})
	var r relay
	go r.serve(t, c, c.Listen(t, c.IP+":6444"))
	kubeconfig := n.Path("/etc/kubernetes/kubelet.conf")
	content, err := os.ReadFile(kubeconfig)
	Must(t, err)
	Must(t, os.WriteFile(kubeconfig, bytes.Replace(content, []byte(":6443"), []byte(":6444"), 1), 0o600))
	n.StartAgent(t)
	c.Nodes.Wait(t, n.Name, "is Ready", NodeReady)
	there := func(p *v1.Pod) { p.Spec.NodeName, p.Spec.HostNetwork = n.Name, true }
	witness := c.Run(t, Pod("witness", Idle, there))

	for name, fault := range map[string]func(*link){
		"reset":  func(l *link) { _, _ = l.node.SetLinger(0), l.node.Close() },
		"frozen": func(l *link) { l.frozen.Store(true) },
	} {
		// One pod's news has to get out, and another's has to get in.
		out, in := name+"-out", name+"-in"
		c.Run(t, Pod(out, Gate(out), Never, there))
		r.each(fault)
		n.Mark(t, out)
		c.Create(t, Pod(in, "true", Never, there))
		c.Pods.Wait(t, out, "has succeeded", Succeeded)
		c.Pods.Wait(t, in, "has succeeded", Succeeded)
	}
	undisturbed(t, c, n, witness)
	c.Nodes.Always(t, n.Name, "is heard from before the control plane gives up on it", func(n *v1.Node) bool {
		return NodeCondition(n, v1.NodeReady).Status != v1.ConditionUnknown
	})
}
