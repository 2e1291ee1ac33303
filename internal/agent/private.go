package agent

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	"cleat/internal/config"
	"cleat/internal/kube"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/logs"
	"cleat/internal/services"
	"cleat/internal/services/routing"
	"cleat/internal/staticpod"
	"cleat/internal/staticpod/workload"
)

// Private is the running agent of `cleat run`.
type Private struct {
	Pods podview.Lister
	Logs *logs.Manager

	agent   *agent
	objects kube.GivenObjects
	router  *services.Router // nil if the kernel cannot route
	// unrouted is why not.
	unrouted error

	mu   sync.Mutex
	gone []*podview.Pod
}

// RunPrivate is the agent of `cleat run`. It calls use once the agent has started, and stops the agent when use
// returns. use must return when its context ends.
func RunPrivate(ctx context.Context, cfg *config.Config, use func(context.Context, *Private) error) error {
	a := newAgent(ctx, cfg)
	p := &Private{agent: a, Pods: a.pods}
	a.pods.Observe(func(view *podview.Pod) {
		if !view.GoneAt.IsZero() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.gone = append(p.gone, view)
		}
	})
	return a.run(append(a.privateNode(p), func() error {
		p.Logs = a.logs
		if err := use(a.ctx, p); err != nil {
			return err
		}
		return context.Canceled
	}))
}

func (p *Private) takeObjects() error {
	p.agent.api.objects = &p.objects
	return nil
}

// routeServices serves once before any pod starts, so that no pod's first query is lost. Pods that need no Service
// can do without.
func (p *Private) routeServices() error {
	a := p.agent
	local := &services.Local{ClusterDNS: addresses(a.cfg.ClusterDNS), Resolvers: a.resolvers, HostIPs: a.node.HostIPs}
	first := services.Setup{Duties: routing.Duties{Routes: true, Names: true}, Table: routing.Build(nil, nil, a.cfg.ClusterDomain)}
	if p.unrouted = local.Serve(first); p.unrouted != nil {
		slog.Error("Pods will have no DNS", "error", p.unrouted)
		return nil
	}
	p.router = services.Start(a.ctx, services.Options{
		Domain: a.cfg.ClusterDomain, Alone: true, Scheduler: a.scheduler, Pods: a.pods, Services: p.objects.AllServices,
		Serve: func(setup services.Setup) error {
			err := local.Serve(setup)
			if err != nil {
				slog.Error("Cannot route Services; trying on", "error", err)
			}
			return err
		},
	})
	return nil
}

// Apply makes the set all that the node runs. The agent may keep its parts, and changes none.
func (p *Private) Apply(set *workload.Set) error {
	if p.router == nil && len(set.Services) > 0 {
		return fmt.Errorf("Services need Linux 5.2 or later, with nftables: %w", p.unrouted)
	}
	p.objects.Replace(set.ConfigMaps, set.Secrets, set.Services)
	if p.router != nil {
		p.router.ServicesChanged()
	}
	p.agent.fleet.SetPods(podspec.SourceHTTP, nil)
	p.agent.fleet.SetPods(podspec.SourceFile, set.Pods)
	return nil
}

// SetRefused has `cleat pods` and `cleat explain` tell why an edit is not in effect, or with nil no longer.
func (p *Private) SetRefused(why error) {
	var refusals []staticpod.Refusal
	if why != nil {
		refusals = append(refusals, staticpod.Refusal{Origin: "the manifests", Message: why.Error(), Since: p.agent.scheduler.Now()})
	}
	p.agent.static.SetRefused(refusals...)
}

// StopPods stops them as it would any others: with their hooks, order and grace. What they refer to stays.
func (p *Private) StopPods() { p.agent.fleet.SetPods(podspec.SourceFile, nil) }

// Gone gives the last snapshot of each pod that has left since the last call. Pods.Ended has only so many.
func (p *Private) Gone() (gone []*podview.Pod) {
	p.mu.Lock()
	defer p.mu.Unlock()
	gone, p.gone = p.gone, nil
	return gone
}

// Explain says what `cleat explain` would.
func (p *Private) Explain(view *podview.Pod) explain.Pod {
	return explain.OfPod(view, explain.Options{Now: p.agent.scheduler.Now(), Vitals: p.agent.vitalsOf})
}
