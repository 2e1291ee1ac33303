// Package pki gets what projected volumes need from the certificates API: trust bundles and pods' own certificates.
// Few pods use either, so nothing here runs, and nothing is watched, unless one does.
package pki

import (
	"bytes"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"cleat/internal/base/sched"
	"cleat/internal/kube"
)

// patience is how long a caller waits for a first answer. If it comes later, the pod is told.
const patience = 30 * time.Second

type bundle = certificatesv1.ClusterTrustBundle

// Bundles follows the cluster's trust bundles for as long as some pod shows one.
type Bundles struct {
	client  *kube.Client
	changed func(types.UID)

	mu    sync.Mutex
	watch *bundleWatch // nil while there are no users
}

type bundleWatch struct {
	stop     context.CancelFunc
	answered chan struct{} // closed once there is a list or a failure
	answer   func()

	// Guarded by Bundles.mu.
	users   map[types.UID]bool
	byName  map[string]*bundle // nil until listed
	failure error
}

// NewBundles does no I/O. It calls changed for each user when a bundle changes.
func NewBundles(client *kube.Client, changed func(types.UID)) *Bundles {
	return &Bundles{client: client, changed: changed}
}

// Anchors returns the certificates that the source selects, each once. The pod is a user until Release.
func (b *Bundles) Anchors(ctx context.Context, pod *v1.Pod, source *v1.ClusterTrustBundleProjection) ([]byte, error) {
	watch := b.use(pod.UID)
	await(ctx, watch.answered)
	b.mu.Lock()
	listed, failure := watch.byName != nil, watch.failure
	all := slices.Collect(maps.Values(watch.byName))
	b.mu.Unlock()
	if !listed {
		return nil, fmt.Errorf("cannot read ClusterTrustBundles: %w", failure)
	}
	return anchors(all, source)
}

// Release forgets the pod.
func (b *Bundles) Release(uid types.UID) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.watch == nil {
		return
	}
	if delete(b.watch.users, uid); len(b.watch.users) == 0 {
		b.watch.stop()
		b.watch = nil
	}
}

// Close forgets all pods.
func (b *Bundles) Close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.watch != nil {
		b.watch.stop()
		b.watch = nil
	}
}

func (b *Bundles) use(uid types.UID) *bundleWatch {
	defer sched.Unrecoverable()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.watch == nil {
		ctx, stop := context.WithCancel(context.Background())
		answered := make(chan struct{})
		b.watch = &bundleWatch{
			stop: stop, answered: answered, answer: sync.OnceFunc(func() { close(answered) }),
			users: map[types.UID]bool{}, failure: errors.New("the API server has not answered yet"),
		}
		go b.follow(ctx, b.watch)
	}
	b.watch.users[uid] = true
	return b.watch
}

func (b *Bundles) follow(ctx context.Context, watch *bundleWatch) {
	update := func(change func()) {
		b.mu.Lock()
		change()
		users := slices.Collect(maps.Keys(watch.users))
		b.mu.Unlock()
		watch.answer()
		for _, uid := range users {
			b.changed(uid)
		}
	}
	handler := kube.Handler[*bundle]{
		Listed: func(all []*bundle) {
			byName := make(map[string]*bundle, len(all))
			for _, one := range all {
				byName[one.Name] = one
			}
			update(func() { watch.byName = byName })
		},
		Changed: func(one *bundle) { update(func() { watch.byName[one.Name] = one }) },
		Deleted: func(one *bundle) { update(func() { delete(watch.byName, one.Name) }) },
		Failed: func(err error) {
			b.mu.Lock()
			watch.failure = err
			b.mu.Unlock()
			watch.answer()
		},
	}
	// An upgrade of the server can take a version away, so the search begins again.
	for ctx.Err() == nil {
		for _, version := range b.client.CertificateVersions() {
			b.followIn(ctx, version, handler)
		}
		handler.Failed(errors.New("the API server does not have them"))
		sched.Sleep(ctx, sched.Jitter(patience))
	}
}

// followIn returns when the server says that it has no bundles in this version.
func (b *Bundles) followIn(ctx context.Context, version *rest.RESTClient, handler kube.Handler[*bundle]) {
	ctx, lacking := context.WithCancel(ctx)
	defer lacking()
	failed := handler.Failed
	handler.Failed = func(err error) {
		if apierrors.IsNotFound(err) {
			lacking()
		} else {
			failed(err)
		}
	}
	kube.Follow(ctx, b.client, kube.Selection{Group: version, Resource: "clustertrustbundles", Fresh: true}, handler)
}

// anchors sorts what it returns, so that the file changes only when the set does.
func anchors(all []*bundle, source *v1.ClusterTrustBundleProjection) ([]byte, error) {
	selector, err := metav1.LabelSelectorAsSelector(source.LabelSelector) // nil selects nothing
	if err != nil {
		return nil, err
	}
	selects := func(one *bundle) bool {
		if source.Name != nil {
			return one.Name == *source.Name
		}
		return one.Spec.SignerName == ptr.Deref(source.SignerName, "") && selector.Matches(labels.Set(one.Labels))
	}
	var certificates [][]byte
	for _, one := range all {
		if !selects(one) {
			continue
		}
		for block, rest := pem.Decode([]byte(one.Spec.TrustBundle)); block != nil; block, rest = pem.Decode(rest) {
			certificates = append(certificates, pem.EncodeToMemory(&pem.Block{Type: block.Type, Bytes: block.Bytes}))
		}
	}
	switch {
	case len(certificates) > 0 || ptr.Deref(source.Optional, false):
		slices.SortFunc(certificates, bytes.Compare)
		return bytes.Join(slices.CompactFunc(certificates, bytes.Equal), nil), nil
	case source.Name != nil:
		return nil, fmt.Errorf("ClusterTrustBundle %q not found", *source.Name)
	}
	return nil, fmt.Errorf("no ClusterTrustBundle of signer %q matches the label selector", ptr.Deref(source.SignerName, ""))
}

func await(ctx context.Context, answered <-chan struct{}) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	select {
	case <-answered:
	case <-ctx.Done():
	}
}
