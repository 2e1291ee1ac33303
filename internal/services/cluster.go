package services

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"cleat/internal/kube"
	"cleat/internal/services/routing"
)

const lookTimeout = 10 * time.Second

// Cluster looks at the cluster's own routing. It tries only the API server's Service, so no pod sees a strange connection.
type Cluster struct {
	Client  *kube.Client
	Objects *kube.Objects
	DNS     []netip.Addr
	Domain  string
}

// Look is for Options.Look.
func (c Cluster) Look(ctx context.Context, members []routing.Members, connected bool) (found routing.Findings) {
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	found.DNS = len(c.DNS) == 0 || c.dnsWorks(ctx)
	if connected {
		found.Proxy = len(members) == 0 || c.proxyWorks(ctx)
		found.Endpoints = !slices.ContainsFunc(members, func(m routing.Members) bool { return !c.knows(ctx, m) })
	}
	return found
}

func (c Cluster) dnsWorks(ctx context.Context) bool {
	message, err := routing.Question(uint16(rand.Uint32()), "kubernetes.default.svc."+routing.Absolute(c.Domain))
	query, ok := routing.ParseQuery(message)
	return err == nil && ok && slices.ContainsFunc(c.DNS, func(server netip.Addr) bool {
		return query.Outcome(ask(ctx, "udp", server, message)) == routing.NameExists
	})
}

func (c Cluster) proxyWorks(ctx context.Context) bool {
	for _, service := range c.Objects.KnownServices(metav1.NamespaceDefault) {
		address, err := netip.ParseAddr(service.Spec.ClusterIP)
		if service.Name != "kubernetes" || err != nil || len(service.Spec.Ports) == 0 {
			continue
		}
		conn, err := dialPastTable(ctx, "tcp", netip.AddrPortFrom(address, uint16(service.Spec.Ports[0].Port)))
		return err == nil && conn.Close() == nil
	}
	return false
}

// knows goes by Endpoints, because a node may not read EndpointSlices. A cluster that has none is not waited for.
func (c Cluster) knows(ctx context.Context, members routing.Members) bool {
	var endpoints v1.Endpoints //nolint:staticcheck // see above
	err := c.Client.Core().Get().Namespace(members.Namespace).Resource("endpoints").Name(members.Service).
		WarningHandler(rest.NoWarnings{}).MaxRetries(0).Do(ctx).Into(&endpoints)
	if err != nil {
		return apierrors.IsNotFound(err) || apierrors.IsForbidden(err)
	}
	var listed []string
	for _, subset := range endpoints.Subsets {
		for _, address := range subset.Addresses {
			listed = append(listed, address.IP)
		}
	}
	truncated := metav1.HasAnnotation(endpoints.ObjectMeta, v1.EndpointsOverCapacity)
	return truncated || !slices.ContainsFunc(members.Addresses, func(ip string) bool { return !slices.Contains(listed, ip) })
}
