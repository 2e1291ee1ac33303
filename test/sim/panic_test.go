package sim

import (
	"log/slog"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

func TestAPanicHoldsUpOnlyItsOwnPod(t *testing.T) {
	for _, place := range []string{"step", "task"} {
		t.Run(place, func(t *testing.T) {
			w := fullOf(t, 2)
			slog.SetDefault(slog.New(slog.DiscardHandler)) // for this once, a panic breaks no rule
			cursed, panics := w.submit(w.plainPod("cursed")).UID, 0
			w.bug = func(where string, uid types.UID) {
				if where == place && uid == cursed {
					panics++
					panic("a bug")
				}
			}
			w.submit(w.plainPod("later"))
			w.run(time.Minute)
			crashOne(t, w, w.runtime.Containers[0])
			if panics == 0 || panics > 50 || !isTrue(w.api.Pod("later"), v1.PodReady) {
				t.Errorf("after %d panics: %v", panics, status{w.api.Pod("later")})
			}

			w.bug = func(string, types.UID) {}
			wantConverged(t, w)
		})
	}
}
