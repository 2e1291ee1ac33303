// Package offline keeps on disk what the node's pods need from the API server, so that they can be started again
// after a reboot with no control plane. It is used only with --offline-recovery, because that includes Secrets.
package offline

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/paths"
	"cleat/internal/base/store"
	"cleat/internal/kube"
	"cleat/internal/pod/podspec"
)

const version = 1

// Keeper follows the pods that the API server has bound to the node. Each is kept for as long as it is bound, and
// each object for as long as a kept pod that has not finished refers to it. Only Run and Mend touch the disk.
type Keeper struct {
	objects     *kube.Objects
	podTable    *store.Table[*v1.Pod]
	objectTable *store.Table[kube.Kept]
	wake        chan struct{}

	mu           sync.Mutex
	recalled     []*v1.Pod
	listed       bool // the API server has listed the pods since the last flush
	pods         map[types.UID]keptPod
	users        map[string]int        // by key
	dirtyPods    map[types.UID]*v1.Pod // nil for one to delete
	dirtyObjects map[string]bool
}

type keptPod struct {
	version string
	keys    []string
}

func folder(paths paths.Layout) string { return filepath.Join(paths.State(), "offline") }

// Erase removes all that was ever kept, for an agent that starts without offline recovery.
func Erase(paths paths.Layout) (wasOn bool, err error) {
	_, err = os.Lstat(folder(paths))
	return err == nil, os.RemoveAll(folder(paths))
}

// Missing names what the disk lacks of a pod, and of the objects that its spec names. It only reads.
func Missing(paths paths.Layout, pod *v1.Pod) (missing []string) {
	if !store.Has(filepath.Join(folder(paths), "pods"), string(pod.UID)) {
		return []string{"the pod"}
	}
	return slices.DeleteFunc(kube.Needs(pod), func(key string) bool { return store.Has(filepath.Join(folder(paths), "objects"), fileKey(key)) })
}

// Backlog opens the table for the warnings that have yet to reach the API server.
func Backlog(paths paths.Layout) (table *store.Table[[]*v1.Event], events []*v1.Event) {
	table, records := load[[]*v1.Event](filepath.Join(folder(paths), "events"))
	return table, slices.Concat(records...)
}

// Open reads what earlier agents kept and restores it to objects, which must not have been used yet.
func Open(paths paths.Layout, objects *kube.Objects) *Keeper {
	k := &Keeper{
		objects: objects, wake: make(chan struct{}, 1), pods: map[types.UID]keptPod{}, users: map[string]int{},
		dirtyPods: map[types.UID]*v1.Pod{}, dirtyObjects: map[string]bool{},
	}
	var past []kube.Kept
	k.podTable, k.recalled = load[*v1.Pod](filepath.Join(folder(paths), "pods"))
	k.objectTable, past = load[kube.Kept](filepath.Join(folder(paths), "objects"))
	for _, pod := range k.recalled {
		k.put(pod)
	}
	clear(k.dirtyPods)
	clear(k.dirtyObjects)
	for _, kept := range past {
		if k.users[kept.Key] == 0 {
			k.dirtyObjects[kept.Key] = true // a crash came between removing a pod and removing its objects
		}
	}
	objects.Restore(past, func(key string) { k.edit(func() { k.dirtyObjects[key] = true }) })
	return k
}

func load[T any](dir string) (*store.Table[T], []T) {
	table, records, problems := store.Open[T](dir, version)
	// No pod's end would ever remove a Secret in a file that was set aside.
	if err := errors.Join(append(problems, table.RemoveDamaged())...); err != nil {
		slog.Warn("Cannot use some records of offline recovery; what needs them waits for the API server", "error", err)
	}
	return table, slices.Collect(maps.Values(records))
}

// fileKey is short enough for a file name, which a namespace and a name together may not be.
func fileKey(key string) string {
	sum := sha256.Sum256([]byte(key))
	return hex.EncodeToString(sum[:])
}

// Recall returns, once, the pods that were on disk. After the API server has answered there are none.
func (k *Keeper) Recall() (pods []*v1.Pod) {
	k.edit(func() { pods, k.recalled = k.recalled, nil })
	return pods
}

// SetPods gives all the pods that the API server has for the node. Like the next two, it never blocks.
func (k *Keeper) SetPods(pods []*v1.Pod) {
	k.edit(func() {
		k.recalled, k.listed = nil, true
		gone := maps.Clone(k.pods)
		for _, pod := range pods {
			delete(gone, pod.UID)
			k.put(pod)
		}
		for uid := range gone {
			k.remove(uid)
		}
	})
}

// PodChanged gives one new or changed pod.
func (k *Keeper) PodChanged(pod *v1.Pod) { k.edit(func() { k.put(pod) }) }

// PodDeleted gives a pod that the API server no longer has.
func (k *Keeper) PodDeleted(pod *v1.Pod) { k.edit(func() { k.remove(pod.UID) }) }

func (k *Keeper) edit(change func()) {
	k.mu.Lock()
	change()
	k.mu.Unlock()
	select {
	case k.wake <- struct{}{}:
	default:
	}
}

func (k *Keeper) put(pod *v1.Pod) {
	old, known := k.pods[pod.UID]
	if podspec.IsMirror(pod) || known && old.version == pod.ResourceVersion {
		return
	}
	kept := keptPod{version: pod.ResourceVersion}
	if !podspec.IsTerminal(pod.Status.Phase) {
		kept.keys = kube.Keys(pod)
	}
	for _, key := range kept.keys {
		if k.users[key]++; k.users[key] == 1 {
			k.dirtyObjects[key] = true
		}
	}
	k.release(old.keys)
	k.pods[pod.UID], k.dirtyPods[pod.UID] = kept, pod
}

func (k *Keeper) remove(uid types.UID) {
	if old, known := k.pods[uid]; known {
		k.release(old.keys)
		delete(k.pods, uid)
		k.dirtyPods[uid] = nil
	}
}

func (k *Keeper) release(keys []string) {
	for _, key := range keys {
		if k.users[key]--; k.users[key] == 0 {
			delete(k.users, key)
			k.dirtyObjects[key] = true
		}
	}
}
