package dra

import (
	"context"
	"errors"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/kube"
)

// Server is a hardware.ClaimServer.
type Server struct {
	Client   *kube.Client
	NodeName string
}

// Claim gets a ResourceClaim.
func (s Server) Claim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
	claim := &resourceapi.ResourceClaim{}
	return claim, s.Client.Resource().Get().Namespace(namespace).Resource("resourceclaims").Name(name).Timeout(callTimeout).Do(ctx).Into(claim)
}

// DeleteSlices removes a driver's ResourceSlices for this node.
func (s Server) DeleteSlices(ctx context.Context, driver string) error {
	selector := fields.Set{resourceapi.ResourceSliceSelectorNodeName: s.NodeName, resourceapi.ResourceSliceSelectorDriver: driver}
	return s.Client.Resource().Delete().Resource("resourceslices").Param("fieldSelector", selector.String()).Timeout(callTimeout).Do(ctx).Error()
}

// FindSlices names the driver of each of this node's ResourceSlices, once the server answers. Some of the drivers may
// have left while the agent was down.
func (s Server) FindSlices(ctx context.Context, found func(driver string)) {
	selector := fields.Set{resourceapi.ResourceSliceSelectorNodeName: s.NodeName}
	for failures := 1; ; failures++ {
		var list resourceapi.ResourceSliceList
		err := s.Client.Resource().Get().Resource("resourceslices").Param("fieldSelector", selector.String()).
			Param("resourceVersion", "0").Timeout(callTimeout).Do(ctx).Into(&list)
		for _, slice := range list.Items {
			found(slice.Spec.Driver)
		}
		answered := err == nil || apierrors.IsNotFound(err) // the cluster may have this API turned off
		if answered || !sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, 5*time.Second, 5*time.Minute))) {
			return
		}
	}
}

// NoServer is the hardware.ClaimServer of a node that belongs to no cluster.
type NoServer struct{}

// Claim always fails.
func (NoServer) Claim(context.Context, string, string) (*resourceapi.ResourceClaim, error) {
	return nil, errors.New("this node has no API server")
}

// DeleteSlices has none to delete.
func (NoServer) DeleteSlices(context.Context, string) error { return nil }
