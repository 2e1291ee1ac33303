package dra

import (
	"context"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"cleat/internal/kube"
)

type server struct {
	client   *kube.Client
	nodeName string
}

// NewServer returns nil for a nil client.
func NewServer(client *kube.Client, nodeName string) Server {
	if client == nil {
		return nil
	}
	return server{client, nodeName}
}

func (s server) Claim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
	claim := &resourceapi.ResourceClaim{}
	return claim, s.client.Resource().Get().Namespace(namespace).Resource("resourceclaims").Name(name).Timeout(callTimeout).Do(ctx).Into(claim)
}

func (s server) SliceDrivers(ctx context.Context) (names []string, err error) {
	var list resourceapi.ResourceSliceList
	selector := fields.Set{resourceapi.ResourceSliceSelectorNodeName: s.nodeName}
	err = s.client.Resource().Get().Resource("resourceslices").Param("fieldSelector", selector.String()).
		Param("resourceVersion", "0").Timeout(callTimeout).Do(ctx).Into(&list)
	if apierrors.IsNotFound(err) {
		return nil, nil // the cluster has this API turned off
	}
	for _, slice := range list.Items {
		names = append(names, slice.Spec.Driver)
	}
	return names, err
}

func (s server) DeleteSlices(ctx context.Context, driver string) error {
	selector := fields.Set{resourceapi.ResourceSliceSelectorNodeName: s.nodeName, resourceapi.ResourceSliceSelectorDriver: driver}
	return s.client.Resource().Delete().Resource("resourceslices").Param("fieldSelector", selector.String()).Timeout(callTimeout).Do(ctx).Error()
}
