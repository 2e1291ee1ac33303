package node

import (
	"context"
	"log/slog"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

// keepLease is the heartbeat. It waits for nothing but the Node, which owns the lease.
func (r *Reporter) keepLease(ctx context.Context) {
	period := time.Duration(r.reporting.NodeLeaseDurationSeconds) * time.Second / 4
	var lease *coordinationv1.Lease
	for failures := 0; ctx.Err() == nil; {
		changed, node := r.Changed(), r.Current()
		if node.UID == "" {
			select {
			case <-ctx.Done():
			case <-changed:
			}
			continue
		}
		began := time.Now()
		var err error
		if lease, err = r.renew(ctx, lease, node); err != nil {
			if failures++; ctx.Err() == nil && r.Client.State().Reachable && failures%20 == 2 {
				slog.Warn("Cannot renew the node's lease", "error", err)
			}
			sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, firstRetry, min(period, slowRetry)))-time.Since(began))
			continue
		}
		failures = 0
		r.checkAddress()
		sched.Sleep(ctx, period*24/25+sched.Jitter(period/25)-time.Since(began))
	}
}

// renew writes the lease, reading it first only if the last write left no copy.
func (r *Reporter) renew(ctx context.Context, lease *coordinationv1.Lease, node *v1.Node) (*coordinationv1.Lease, error) {
	client := r.Client.Coordination()
	call := func(request *rest.Request) (*coordinationv1.Lease, error) {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		reply := &coordinationv1.Lease{}
		if err := request.Namespace(v1.NamespaceNodeLease).Resource("leases").Throttle(nil).MaxRetries(0).Do(ctx).Into(reply); err != nil {
			return nil, err
		}
		return reply, nil
	}
	request := client.Put().Name(node.Name)
	if lease == nil {
		var err error
		if lease, err = call(client.Get().Name(node.Name)); apierrors.IsNotFound(err) {
			request, lease = client.Post(), &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: node.Name}}
		} else if err != nil {
			return nil, err
		}
	}
	lease.ManagedFields = nil
	lease.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}
	lease.Spec.HolderIdentity, lease.Spec.LeaseDurationSeconds = &r.options.NodeName, &r.reporting.NodeLeaseDurationSeconds
	lease.Spec.RenewTime = new(metav1.NowMicro())
	renewed, err := call(request.Body(lease))
	if apierrors.IsTooManyRequests(err) && lease.ResourceVersion != "" {
		return lease, err // nothing was written, so a busy server is spared the read
	}
	return renewed, err
}
