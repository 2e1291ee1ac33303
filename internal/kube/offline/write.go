package offline

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/pod/podspec"
)

// Run brings the disk up to date after each change, and once more when the context ends. No pod waits for it.
func (k *Keeper) Run(ctx context.Context) {
	for failures := 0; ; {
		stopping := ctx.Err() != nil
		err := k.flush()
		if err != nil && failures == 0 {
			slog.Warn("Cannot keep pods for offline recovery; trying on", "error", err)
		}
		switch {
		case stopping:
			return
		case err != nil:
			failures++
			sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, time.Second, 30*time.Second)))
		default:
			failures = 0
			select {
			case <-ctx.Done():
			case <-k.wake:
			}
		}
	}
}

// Mend writes again what the disk loses, until the context ends.
func (k *Keeper) Mend(ctx context.Context) {
	var pods sync.WaitGroup
	pods.Go(func() { k.podTable.Keep(ctx) })
	k.objectTable.Keep(ctx)
	pods.Wait()
}

// flush writes all that has changed. What fails stays due, and does not hold up the rest.
func (k *Keeper) flush() (first error) {
	k.mu.Lock()
	pods, keys, listed := k.dirtyPods, k.dirtyObjects, k.listed
	k.dirtyPods, k.dirtyObjects, k.listed = map[types.UID]*v1.Pod{}, map[string]bool{}, false
	k.mu.Unlock()

	if listed { // what a later release kept is outdated now, and may hold Secrets
		first = cmp.Or(k.podTable.RemoveNewer(), k.objectTable.RemoveNewer())
	}
	for uid, pod := range pods {
		if err := k.writePod(uid, pod); err != nil {
			first = cmp.Or(first, err)
			k.edit(func() {
				if _, superseded := k.dirtyPods[uid]; !superseded {
					k.dirtyPods[uid] = pod
				}
			})
		}
	}
	for key := range keys {
		if err := k.writeObject(key); err != nil {
			first = cmp.Or(first, err)
			k.edit(func() { k.dirtyObjects[key] = true })
		}
	}
	return first
}

func (k *Keeper) writePod(uid types.UID, pod *v1.Pod) error {
	if pod == nil {
		return k.podTable.Delete(string(uid))
	}
	err := k.podTable.Put(string(uid), pod)
	if old, has := k.podTable.Get(string(uid)); err != nil && has && podspec.Outdates(pod, old) {
		_ = k.podTable.Delete(string(uid)) // even a full disk allows that
	}
	return err
}

func (k *Keeper) writeObject(key string) error {
	k.mu.Lock()
	used := k.users[key] > 0
	k.mu.Unlock()
	if !used {
		k.objects.Forget(key)
		return k.objectTable.Delete(fileKey(key))
	}
	if kept, known := k.objects.Export(key); known {
		return k.objectTable.Put(fileKey(key), kept)
	}
	return nil // Objects tells of it when the server answers
}
