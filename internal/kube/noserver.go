package kube

import (
	"context"
	"errors"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
)

// ErrNoServer is what a read returns on a node that has no kubeconfig.
var ErrNoServer = errors.New("this node has no API server")

// NoObjects takes the place of Objects on a node without an API server. Every read fails with ErrNoServer.
type NoObjects struct{}

// Hold has nothing to watch.
func (NoObjects) Hold(*v1.Pod, func(podspec.Dependency)) {}

// Release has nothing to forget.
func (NoObjects) Release(types.UID) {}

// ConfigMapFor fails.
func (NoObjects) ConfigMapFor(_ context.Context, pod *v1.Pod, name string) (*v1.ConfigMap, error) {
	return nil, noServer(reference{configMaps, pod.Namespace, name})
}

// SecretFor fails.
func (NoObjects) SecretFor(_ context.Context, pod *v1.Pod, name string) (*v1.Secret, error) {
	return nil, noServer(reference{secrets, pod.Namespace, name})
}

// Secret fails.
func (NoObjects) Secret(_ context.Context, namespace, name string) (*v1.Secret, error) {
	return nil, noServer(reference{secrets, namespace, name})
}

// RuntimeClass fails.
func (NoObjects) RuntimeClass(_ context.Context, name string) (*nodev1.RuntimeClass, error) {
	return nil, noServer(reference{runtimeClasses, "", name})
}

// ServiceAccount fails.
func (NoObjects) ServiceAccount(context.Context, string, string) (*v1.ServiceAccount, error) {
	return nil, ErrNoServer
}

// Services fails.
func (NoObjects) Services(context.Context, *v1.Pod) ([]*v1.Service, error) {
	return nil, fmt.Errorf("cannot read services: %w", ErrNoServer)
}

// KnownServices knows none.
func (NoObjects) KnownServices(string) []*v1.Service { return nil }

// Token fails.
func (NoObjects) Token(context.Context, *v1.Pod, string, *int64) (string, time.Time, error) {
	return "", time.Time{}, fmt.Errorf("cannot get a service account token: %w", ErrNoServer)
}

func noServer(ref reference) error { return fmt.Errorf("cannot read %s: %w", ref, ErrNoServer) }

// KnownSecret has its answer at once: there is none.
func (NoObjects) KnownSecret(_, _ string) (secret *v1.Secret, answered bool) { return nil, true }
