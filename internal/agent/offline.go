package agent

import (
	"context"
	"log/slog"
	"net/netip"
	"os"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/kube"
	"cleat/internal/kube/offline"
	"cleat/internal/pod/report"
	"cleat/internal/runtime/crispec"
	"cleat/internal/services"
)

// recallDelay is the API server's chance to answer first, so that a node which is online starts no stale pod.
const recallDelay = 10 * time.Second

// recovery is the parts of offline recovery.
type recovery struct {
	*offline.Keeper
	objects *kube.Objects
}

func (a *agent) openOffline(objects *kube.Objects, events *report.Events) {
	if !a.cfg.OfflineRecovery {
		return
	}
	a.offline, a.api.keptVolumes = &recovery{offline.Open(a.cfg.Layout, objects), objects}, objects
	a.background(a.offline.Run)
	a.background(a.offline.Mend)
	shelf, backlog := offline.Backlog(a.cfg.Layout)
	events.Resume(backlog)
	a.background(func(ctx context.Context) { events.KeepBacklog(ctx, shelf) })
}

// eraseOffline is for when the API server has answered. Until then, what an earlier run kept may be the only copy.
func (a *agent) eraseOffline() {
	wasOn, err := offline.Erase(a.cfg.Layout)
	if wasOn && err == nil && services.HasTable() {
		err = services.RemoveTable()
	}
	if err != nil {
		slog.Warn("Cannot erase what offline recovery kept", "error", err)
	}
}

func (a *agent) recallPods() error {
	if a.offline == nil {
		return nil
	}
	a.recallAt.Store(new(time.Now().Add(recallDelay)))
	a.background(func(ctx context.Context) {
		select {
		case <-ctx.Done():
			return
		case <-a.client.Refused():
		case <-time.After(recallDelay):
		}
		pods := a.offline.Recall()
		if len(pods) > 0 {
			slog.Warn("The API server has not answered; running the pods that were kept on disk", "pods", len(pods))
		}
		a.fleet.Recall(pods)
	})
	return nil
}

// routeOffline has the node stand in for the service proxy and the cluster's DNS, when an outage calls for that.
func (a *agent) routeOffline() error {
	if a.offline == nil {
		return nil
	}
	local := &services.Local{ClusterDNS: addresses(a.cfg.ClusterDNS), Resolvers: a.resolvers, HostIPs: a.node.HostIPs}
	cluster := services.Cluster{Client: a.client, Objects: a.offline.objects, DNS: local.ClusterDNS, Domain: a.cfg.ClusterDomain}
	services.Start(a.ctx, services.Options{
		Domain: a.cfg.ClusterDomain, Inherited: services.HasTable(), Scheduler: a.scheduler, Pods: a.pods,
		Services: a.offline.objects.HeldServices, Away: a.offline.objects.Away, Serve: local.Serve, Look: cluster.Look,
	})
	a.atExit(func() {
		if err := local.Close(); err != nil {
			slog.Warn("Pods' DNS queries may go nowhere for a while", "error", err)
		}
	})
	return nil
}

func (a *agent) resolvers() []netip.Addr {
	content, _ := os.ReadFile(ptr.Deref(a.cfg.ResolverConfig, "")) // a pod's start tells of a file that is missing
	return addresses(crispec.ParseResolver(content).Servers)
}

func addresses(texts []string) (parsed []netip.Addr) {
	for _, text := range texts {
		if address, err := netip.ParseAddr(text); err == nil {
			parsed = append(parsed, address)
		}
	}
	return parsed
}

// keeping has offline recovery hear of each pod too.
func (a *agent) keeping(next kube.Handler[*v1.Pod]) kube.Handler[*v1.Pod] {
	if a.offline == nil {
		listed := next.Listed
		next.Listed = func(pods []*v1.Pod) { listed(pods); a.eraseOffline() }
		return next
	}
	return kube.Handler[*v1.Pod]{
		Listed:  func(pods []*v1.Pod) { a.offline.SetPods(pods); next.Listed(pods) },
		Changed: func(pod *v1.Pod) { a.offline.PodChanged(pod); next.Changed(pod) },
		Deleted: func(pod *v1.Pod) { a.offline.PodDeleted(pod); next.Deleted(pod) },
		Failed:  next.Failed,
	}
}
