package staticpod

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/store"
	"cleat/internal/pod/podspec"
	"cleat/internal/staticpod/manifest"
)

// record is a static pod's last good manifest, and the identity that goes with it. It is replaced, never changed.
type record struct {
	Source   string    `json:"source"`
	Origin   string    `json:"origin"`
	UID      types.UID `json:"uid"`
	Digest   string    `json:"digest"`
	Manifest *v1.Pod   `json:"manifest"`

	// meaning is the manifest's digest by this release, whose defaults may differ from those that gave Digest.
	meaning string
	seen    time.Time
}

func newRecord(p pick) *record {
	return &record{
		Source: p.source, Origin: p.file.origin, UID: cmp.Or(p.pod.UID, types.UID(hash(p.source+p.digest))),
		Digest: p.digest, Manifest: p.pod, meaning: p.digest, seen: time.Now(),
	}
}

func hash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:16])
}

func (r *record) pick() pick {
	return pick{r.Source, &file{origin: r.Origin}, definition{r.Manifest, r.meaning}}
}

func (r *record) samePod(other *record) bool { return r.UID == other.UID && r.Digest == other.Digest }

// pod is the pod that the node runs.
func (r *record) pod() *v1.Pod {
	pod := r.Manifest.DeepCopy()
	pod.UID, pod.Status.Phase = r.UID, v1.PodPending
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, podspec.SourceAnnotation, r.Source)
	pod.Annotations[podspec.SeenAnnotation] = r.seen.Format("2006-01-02T15:04:05.000000000Z07:00")
	pod.Annotations[podspec.HashAnnotation] = string(r.UID)
	pod.Annotations[podspec.ManifestAnnotation] = r.Digest
	// Without this, the control plane would keep deleting the mirror of a pod on a tainted node.
	stay := v1.Toleration{Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute}
	if r.Source == podspec.SourceFile {
		if i := slices.IndexFunc(pod.Spec.Tolerations, func(t v1.Toleration) bool { return t.MatchToleration(&stay) }); i >= 0 {
			pod.Spec.Tolerations[i] = stay
		} else {
			pod.Spec.Tolerations = append(pod.Spec.Tolerations, stay)
		}
	}
	return pod
}

func podsOf(records []*record) []*v1.Pod {
	pods := make([]*v1.Pod, len(records))
	for i, r := range records {
		pods[i] = r.pod()
	}
	return pods
}

// checkpoint is what outlives the agent.
type checkpoint struct {
	pods    map[string]*record // by full name
	backups map[string]bool    // by backupKey: once seen beside their original, they stay ignored when that goes
	strays  map[string]bool    // by strayKey

	storedPods    storedMap[*record]
	storedBackups storedMap[bool]
	storedStrays  storedMap[bool]
	failing       bool
}

func (c *checkpoint) isOpen() bool { return c.storedPods.table != nil }

func (c *checkpoint) open(state string) {
	c.pods = c.storedPods.open(filepath.Join(state, "static-pods"))
	c.backups = c.storedBackups.open(filepath.Join(state, "static-backups"))
	c.strays = c.storedStrays.open(filepath.Join(state, "static-strays"))
	for _, r := range c.pods {
		manifest.Default(r.Manifest)
		r.meaning, r.seen = manifest.Digest(r.Manifest), time.Now()
	}
}

// keep writes again what the disk loses, until the context ends.
func (c *checkpoint) keep(ctx context.Context) {
	var tables sync.WaitGroup
	tables.Go(func() { c.storedPods.table.Keep(ctx) })
	tables.Go(func() { c.storedBackups.table.Keep(ctx) })
	c.storedStrays.table.Keep(ctx)
	tables.Wait()
}

// save writes what has changed. A full disk must not keep static pods from running: the next call tries again, and
// meanwhile a restart would derive the same UIDs.
func (c *checkpoint) save() {
	err := errors.Join(c.storedBackups.set(c.backups), c.storedStrays.set(c.strays), c.storedPods.set(c.pods))
	if err != nil && !c.failing {
		slog.Error("Cannot store the static pods' last good manifests", "err", err)
	}
	c.failing = err != nil
}

// storedMap keeps a map on disk. Its keys may be longer than a file's name.
type storedMap[T comparable] struct {
	table *store.Table[storedEntry[T]]
	held  map[string]T
}

type storedEntry[T any] struct {
	Key   string `json:"key"`
	Value T      `json:"value"`
}

func (s *storedMap[T]) open(dir string) map[string]T {
	table, entries, problems := store.Open[storedEntry[T]](dir, 1)
	for _, problem := range problems {
		slog.Warn("Cannot use a static pod's record; its manifest and the runtime stand in for it", "err", problem)
	}
	s.table, s.held = table, map[string]T{}
	for _, entry := range entries {
		s.held[entry.Key] = entry.Value
	}
	return maps.Clone(s.held)
}

func (s *storedMap[T]) set(wanted map[string]T) error {
	for key := range s.held {
		if _, keep := wanted[key]; !keep {
			if err := s.table.Delete(hash(key)); err != nil {
				return err
			}
			delete(s.held, key)
		}
	}
	for key, value := range wanted {
		if s.held[key] != value {
			if err := s.table.Put(hash(key), storedEntry[T]{key, value}); err != nil {
				return err
			}
			s.held[key] = value
		}
	}
	return nil
}
