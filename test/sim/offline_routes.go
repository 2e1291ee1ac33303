package sim

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/services"
	"cleat/internal/services/routing"
)

// Each name of a pod has a Service. The real Router runs against a modelled kernel and service proxy.

const serviceLabel = "service"

// localRouting is what the node's kernel has of the agent's own rules.
type localRouting struct {
	served   services.Setup
	servedAt time.Duration
}

func serviceAddress(name string) netip.Addr {
	return netip.AddrFrom4([4]byte{10, 96, 0, byte(10 + slices.Index(apiNames, name))})
}

func allServices() (all []*v1.Service) {
	for _, name := range apiNames {
		all = append(all, &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: v1.ServiceSpec{
			ClusterIP: serviceAddress(name).String(), Selector: map[string]string{serviceLabel: name}, Ports: []v1.ServicePort{{Port: 80}},
		}})
	}
	return all
}

func (w *world) standsIn() bool { return w.recovery.served.Duties != routing.Duties{} }

func (a *agent) startRouter() {
	w := a.w
	services.Start(a.Context, services.Options{
		Domain: "cluster.local", Inherited: w.standsIn(), Scheduler: a.Process, Pods: a.index, Services: allServices, Away: keptVolumes{a}.Away,
		Serve: func(setup services.Setup) error {
			return a.send(context.Background(), call{}, func() error {
				w.serve(setup)
				return nil
			})
		},
		Look: func(ctx context.Context, members []routing.Members, connected bool) (found routing.Findings) {
			if a.pause(ctx, w.Between(0, 2*time.Second)) != nil || !connected || w.holds(apiOutage) {
				return found
			}
			unknown := slices.ContainsFunc(members, func(m routing.Members) bool {
				pod := w.api.Pod(m.Service)
				return pod == nil || !slices.Contains(m.Addresses, pod.Status.PodIP)
			})
			proxyIsBack := w.Elapsed() > w.until[apiOutage]+proxyDelay
			return routing.Findings{Proxy: proxyIsBack, DNS: proxyIsBack, Endpoints: !unknown}
		},
	})
}

// proxyDelay is how long after the API server the cluster's own routing is back.
const proxyDelay = 20 * time.Second

func (w *world) serve(setup services.Setup) {
	switch before := w.recovery.served.Duties; {
	case setup.Routes && !before.Routes:
		w.count(nodeRoutes, "")
	case before.Routes && !setup.Routes && w.holds(longOutage) && w.until[longOutage]-w.Elapsed() < outageLength-3*callTimeout:
		w.broke(ServicesWork, "the node stops routing while the API server is away")
	}
	w.recovery.localRouting = localRouting{setup, w.Elapsed()}
}

// whyUnreachable says why a ready pod cannot be had by its Service's name, or is empty.
func (w *world) whyUnreachable(name, ip string) string {
	served := w.recovery.served
	known := served.Table.Names[name+"."+namespace+".svc.cluster.local."]
	route := routing.Route{From: netip.AddrPortFrom(serviceAddress(name), 80), To: []netip.AddrPort{netip.AddrPortFrom(netip.MustParseAddr(ip), 80)}}
	switch {
	case !served.Routes || !served.Names || w.Elapsed()-w.recovery.servedAt > services.Lease:
		return "the node does not stand in"
	case known == nil || !slices.Equal(known.Addresses, []netip.Addr{route.From.Addr()}):
		return fmt.Sprintf("its name stands for %v", known)
	case !slices.ContainsFunc(served.Table.Routes, func(r routing.Route) bool { return r.From == route.From && slices.Equal(r.To, route.To) }):
		return fmt.Sprintf("the routes are %v", served.Table.Routes)
	}
	return ""
}
