package staticpod

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/pod/podspec"
	"cleat/internal/staticpod/manifest"
)

// mirrorPatience bounds the wait for an API server that may itself be one of the pods in question.
const mirrorPatience = 5 * time.Second

// Previous shows what an earlier agent left running. The upstream kubelet's UIDs cannot be computed, only adopted.
type Previous struct {
	// Sandboxes lists every sandbox in the runtime. If it is nil, nothing is adopted.
	Sandboxes func(context.Context) ([]*runtimeapi.PodSandbox, error)
	// Mirror gets a pod from the API server. Without one it is NoMirror.
	Mirror func(ctx context.Context, namespace, name string) (*v1.Pod, error)
}

// NoMirror is Previous.Mirror where there is no API server.
func NoMirror(_ context.Context, _, name string) (*v1.Pod, error) {
	return nil, apierrors.NewNotFound(v1.Resource("pods"), name)
}

// foundSandboxes holds the static pods' sandboxes that were there at the start, until a manifest claims each or none can.
type foundSandboxes struct {
	sandboxes map[string]*runtimeapi.PodSandbox // by the pod's full name
	// suspects holds, by source, the files that have been broken ever since it first answered, and are no strays.
	suspects map[string]map[string]bool
}

func (p Previous) await(ctx context.Context) foundSandboxes {
	for failures := 1; ; failures++ {
		delay := retry.Delay(failures, 50*time.Millisecond, time.Second)
		if found, err := p.list(ctx); err == nil || !pause(ctx, delay) {
			return found
		}
	}
}

// pause reports whether the context outlasted it. It adds little, since httpCheckFrequency is a promise.
func pause(ctx context.Context, d time.Duration) bool { return sched.Sleep(ctx, wait.Jitter(d, 0.1)) }

func (p Previous) list(ctx context.Context) (foundSandboxes, error) {
	h := foundSandboxes{map[string]*runtimeapi.PodSandbox{}, map[string]map[string]bool{}}
	if p.Sandboxes == nil {
		return h, nil
	}
	sandboxes, err := p.Sandboxes(ctx)
	if err != nil {
		return h, fmt.Errorf("listing the runtime's sandboxes: %w", err)
	}
	for _, sandbox := range sandboxes {
		name := sandbox.GetMetadata().GetNamespace() + "/" + sandbox.GetMetadata().GetName()
		if slices.Contains(sources, sourceOf(sandbox)) && supersedes(sandbox, h.sandboxes[name]) {
			h.sandboxes[name] = sandbox
		}
	}
	return h, nil
}

func sourceOf(sandbox *runtimeapi.PodSandbox) string {
	return sandbox.GetAnnotations()[podspec.SourceAnnotation]
}

func uidOf(sandbox *runtimeapi.PodSandbox) types.UID {
	return types.UID(sandbox.GetMetadata().GetUid())
}

func supersedes(a, b *runtimeapi.PodSandbox) bool {
	const ready = runtimeapi.PodSandboxState_SANDBOX_READY
	return b == nil || cmp.Or(podspec.TrueFirst(a.GetState() == ready, b.GetState() == ready), cmp.Compare(b.GetCreatedAt(), a.GetCreatedAt())) < 0
}

// identify gives a pick its UID: the running pod's if that was made from the same manifest, else one of its own.
func (s *Static) identify(ctx context.Context, p pick, stored *record) *record {
	name := podspec.FullName(p.pod)
	sandbox := s.foundSandboxes.sandboxes[name]
	delete(s.foundSandboxes.sandboxes, name)

	next := *newRecord(p)
	if stored != nil && stored.Source == p.source && stored.meaning == p.digest {
		next = *stored
		next.Origin = p.file.origin
	}
	// A sandbox other than the stored one means that another agent ran in between, or that the record was lost.
	isNews := sourceOf(sandbox) == p.source && uidOf(sandbox) != next.UID && (stored == nil || stored.UID != uidOf(sandbox))
	if isNews && p.pod.UID == "" && s.previous.madeFrom(ctx, sandbox, p) {
		next.UID = uidOf(sandbox)
		if s.checkpoint.isOpen() {
			slog.Info("Adopted a static pod", "pod", name, "uid", next.UID)
		}
	}
	if stored != nil && *stored == next {
		return stored
	}
	return &next
}

func (p Previous) madeFrom(ctx context.Context, sandbox *runtimeapi.PodSandbox, picked pick) bool {
	if digest, ours := sandbox.GetAnnotations()[podspec.ManifestAnnotation]; ours {
		return digest == picked.digest
	}
	if changed := picked.file.changedAt; !changed.IsZero() && changed.UnixNano() < sandbox.GetCreatedAt() {
		return true
	}
	pod := newRecord(picked).pod()
	if !sameOwnEntries(pod.Labels, sandbox.GetLabels()) || !sameOwnEntries(pod.Annotations, sandbox.GetAnnotations()) {
		return false
	}
	mirror := p.mirrorOf(ctx, pod)
	return mirror != nil && mirror.Annotations[v1.MirrorPodAnnotationKey] == string(uidOf(sandbox)) && sameSpec(pod, mirror)
}

func (p Previous) mirrorOf(ctx context.Context, pod *v1.Pod) *v1.Pod {
	for {
		mirror, err := p.Mirror(ctx, pod.Namespace, pod.Name)
		if err == nil {
			return mirror
		}
		// The node authorizer forbids reading a pod that does not exist.
		if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) || !pause(ctx, 500*time.Millisecond) {
			return nil
		}
	}
}

// sameOwnEntries compares labels or annotations, apart from those that agents and runtimes add.
func sameOwnEntries(a, b map[string]string) bool {
	own := func(entries map[string]string) map[string]string {
		entries = maps.Clone(entries)
		maps.DeleteFunc(entries, func(key, _ string) bool {
			return strings.HasPrefix(key, "io.kubernetes.") || strings.HasPrefix(key, "kubernetes.io/config.") || key == podspec.ManifestAnnotation
		})
		return entries
	}
	return maps.Equal(own(a), own(b))
}

// sameSpec compares a pod with its mirror, apart from what a stock API server adds to every pod.
func sameSpec(pod, mirror *v1.Pod) bool {
	bare := func(p *v1.Pod) *v1.PodSpec {
		p = p.DeepCopy()
		manifest.Default(p)
		spec := &p.Spec
		spec.Priority, spec.PreemptionPolicy, spec.Overhead, spec.EphemeralContainers = nil, nil, nil, nil
		if pod.Spec.PriorityClassName == "" {
			spec.PriorityClassName = ""
		}
		spec.Tolerations = slices.DeleteFunc(spec.Tolerations, func(t v1.Toleration) bool {
			return t.Key == v1.TaintNodeNotReady || t.Key == v1.TaintNodeUnreachable
		})
		return spec
	}
	return equality.Semantic.DeepEqual(bare(pod), bare(mirror))
}
