package agent

import (
	"context"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/kube"
	"cleat/internal/pod/podspec"
	"cleat/internal/staticpod"
)

func (a *agent) openStaticPods() (err error) {
	a.static, err = staticpod.New(StaticPodOptions(a.cfg), staticpod.Previous{
		Mirror: a.api.mirror,
		Sandboxes: func(ctx context.Context) ([]*runtimeapi.PodSandbox, error) {
			reply, err := a.runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
			return reply.GetItems(), err
		},
	})
	return err
}

func (a *agent) followStaticPods() error {
	a.background(func(ctx context.Context) { a.static.Run(ctx, a.fleet.SetPods) })
	return nil
}

// leaveAPIPods is for a node with no API server to ask.
func (a *agent) leaveAPIPods() error {
	a.fleet.DoWithoutAPI()
	return nil
}

func (a *agent) followAPIPods() error {
	a.background(func(ctx context.Context) {
		// Admission needs the Node's labels, so pods are asked for only once that is known.
		following := false
		for {
			changed := a.node.Changed()
			if uid := a.node.Current().UID; uid != "" {
				a.fleet.SetNode(uid)
				if !following {
					following = true
					a.learnNode()
					a.background(a.followPods)
				}
			}
			select {
			case <-ctx.Done():
				return
			case <-changed:
			}
		}
	})
	return nil
}

func (a *agent) followPods(ctx context.Context) {
	bound := kube.Selection{Resource: "pods", Fields: fields.OneTermEqualSelector("spec.nodeName", a.cfg.NodeName).String(), Fresh: true}
	kube.Follow(ctx, a.client, bound, a.keeping(kube.Handler[*v1.Pod]{
		Listed:  func(pods []*v1.Pod) { a.fleet.SetPods(podspec.SourceAPI, pods) },
		Changed: a.fleet.PodChanged,
		Deleted: a.fleet.PodDeleted,
	}))
}
