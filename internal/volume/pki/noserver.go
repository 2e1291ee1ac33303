package pki

import (
	"context"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/kube"
)

// NoServer takes the place of Bundles and of Certificates on a node without an API server.
type NoServer struct{}

// Anchors fails.
func (NoServer) Anchors(context.Context, *v1.Pod, *v1.ClusterTrustBundleProjection) ([]byte, error) {
	return nil, fmt.Errorf("cannot read ClusterTrustBundles: %w", kube.ErrNoServer)
}

// Credential fails.
func (NoServer) Credential(context.Context, *v1.Pod, string, int, *v1.PodCertificateProjection) (key, chain []byte, err error) {
	return nil, nil, kube.ErrNoServer
}

// Release has nothing to forget.
func (NoServer) Release(types.UID) {}
