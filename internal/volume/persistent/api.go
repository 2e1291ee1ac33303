package persistent

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/kube"
)

const (
	requestTimeout = 10 * time.Second
	// So many quick retries take about 1.5 s, in which the server's caches learn of a pod that was just bound.
	getAttempts = 7
)

// Server is the API of a real API server.
type Server struct{ Client *kube.Client }

// Claim implements API.
func (s Server) Claim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error) {
	claim := &v1.PersistentVolumeClaim{}
	return claim, get(ctx, s.Client.Core().Get().Namespace(namespace).Resource("persistentvolumeclaims").Name(name), claim)
}

// PersistentVolume implements API.
func (s Server) PersistentVolume(ctx context.Context, name string) (*v1.PersistentVolume, error) {
	pv := &v1.PersistentVolume{}
	return pv, get(ctx, s.Client.Core().Get().Resource("persistentvolumes").Name(name), pv)
}

// Attachment implements API.
func (s Server) Attachment(ctx context.Context, name string) (*storagev1.VolumeAttachment, error) {
	attachment := &storagev1.VolumeAttachment{}
	return attachment, get(ctx, s.Client.Storage().Get().Resource("volumeattachments").Name(name), attachment)
}

// PatchClaimStatus implements API.
func (s Server) PatchClaimStatus(ctx context.Context, namespace, name string, patch []byte) (*v1.PersistentVolumeClaim, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	patched := &v1.PersistentVolumeClaim{}
	return patched, s.Client.Core().Patch(types.StrategicMergePatchType).Namespace(namespace).
		Resource("persistentvolumeclaims").Name(name).SubResource("status").Body(patch).Do(ctx).Into(patched)
}

func get(ctx context.Context, request *rest.Request, into runtime.Object) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for attempt := 1; ; attempt++ {
		err := request.Do(ctx).Into(into)
		if !apierrors.IsForbidden(err) || attempt == getAttempts {
			return err
		}
		if !sched.Sleep(ctx, sched.Jitter(retry.Delay(attempt, 25*time.Millisecond, time.Second))) {
			return err
		}
	}
}

// NoServer is the API of a node that has no API server.
type NoServer struct{}

// Claim implements API.
func (NoServer) Claim(context.Context, string, string) (*v1.PersistentVolumeClaim, error) {
	return nil, kube.ErrNoServer
}

// PersistentVolume implements API.
func (NoServer) PersistentVolume(context.Context, string) (*v1.PersistentVolume, error) {
	return nil, kube.ErrNoServer
}

// Attachment implements API.
func (NoServer) Attachment(context.Context, string) (*storagev1.VolumeAttachment, error) {
	return nil, kube.ErrNoServer
}

// PatchClaimStatus implements API.
func (NoServer) PatchClaimStatus(context.Context, string, string, []byte) (*v1.PersistentVolumeClaim, error) {
	return nil, kube.ErrNoServer
}
