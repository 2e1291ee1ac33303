package sim

import (
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/flight"
	"cleat/internal/pod/plan"
)

// recordedShare is how many seeds there are for each that is recorded and replayed, which doubles its cost.
const recordedShare = 4

// recorderPort writes a chapter for each pod, in one run of the agent.
type recorderPort struct {
	w       *world
	header  flight.Header
	scribes map[types.UID]*flight.Scribe
}

func (w *world) newRecorder() *recorderPort {
	header := flight.Header{Node: nodeName, Build: "simulated", BootID: w.rebooted.String(), StartedAt: time.Unix(0, 0).Add(w.Elapsed())}
	return &recorderPort{w, header, map[types.UID]*flight.Scribe{}}
}

func (r *recorderPort) Record(moment *flight.Moment) {
	uid, recordings := moment.Pod.UID, r.w.Recordings
	if r.scribes[uid] == nil {
		r.scribes[uid], recordings[uid] = &flight.Scribe{}, flight.AppendHeader(recordings[uid], r.header)
	}
	recordings[uid] = r.scribes[uid].Append(recordings[uid], moment)
}

func (*recorderPort) Parting(types.UID, *plan.Instance) {}

// judgeRecordings finds what the planner reads and the recording leaves out.
func (w *world) judgeRecordings() {
	for _, uid := range slices.Sorted(maps.Keys(w.Recordings)) {
		var past flight.Past
		err := flight.Read(w.Recordings[uid], func(entry flight.Entry) {
			past.Add(entry)
			if _, difference := entry.Moment.Replan(); difference != "" {
				w.broke(Replays, "pod %s at %s: %s", uid, entry.Moment.At, difference)
			}
		})
		if err != nil {
			w.broke(Replays, "pod %s: %v", uid, err)
		}
	}
}
