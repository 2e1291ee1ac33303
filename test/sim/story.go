package sim

import (
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/test/sim/containerd"
)

// story is the truth about one pod. Each excuse in it covers certain instances or sandboxes, or ends the pod.
type story struct {
	pod       *v1.Pod // the latest spec
	protected bool    // static, or of system priority
	born      time.Duration
	// instances are all that were created, runs those that were started in the pod's present life.
	instances, runs []*containerd.Container
	sandboxes       []*containerd.Sandbox

	// largest is the most that any of its specs has asked for.
	largest size
	// sizings are the resources that it was admitted and resized with, oldest first.
	sizings []sizing
	// grounds are the reasons in a status for which the model's facts let the node end the pod.
	grounds map[string]bool
	// unassignedSince is the age at which its requests for hardware began to fail, and missedPlugin that one found no plugin.
	unassignedSince time.Duration
	missedPlugin    bool
	// withdrawn is when its manifest last went away, if it ever has.
	withdrawn time.Duration

	// unrecorded means that the disk has lost or refused the pod's newest record, and forgotten is when an agent last
	// started in that state.
	unrecorded bool
	forgotten  time.Duration
	// pruned means that somebody took a sandbox from the runtime, and with it the count of attempts.
	pruned bool
	ended  bool // the API has shown a terminal phase

	// released is when it last gave up its room, and cameBack when it last got that again offline.
	released moment
	cameBack time.Duration
	// takenBack are the grounds from before that, which the disk may still have.
	takenBack map[string]bool
	// createFailed means that a call may have made an instance, and the image have been pulled anew for the next try.
	createFailed bool
	shownCounts  map[string]int32 // of restarts, on the node
}

// fate is what the model knows of one instance, beyond what the runtime does.
type fate struct {
	created, ended moment
	// outdated means that it had an old image or size when it exited, and asked that the agent stopped it for only that.
	outdated, asked bool
	interrupted     bool // there was a cause to replace it when it exited
	byHand          bool // somebody has asked for its restart
	shown           bool // the API has named it
	shownEnded      bool // the API has shown its exit
	crashes         int  // in a row, that led to it

	// starter last called for its start, at startCalled.
	starter       *agent
	startCalled   time.Duration
	startTimedOut bool
}

// startGivenUp reports whether the runtime may be starting the instance with nobody waiting for it.
func (f *fate) startGivenUp() bool { return f.startTimedOut || f.starter.Dead() }

func (w *world) fateOf(id string) *fate {
	if w.fates[id] == nil {
		w.fates[id] = &fate{}
	}
	return w.fates[id]
}

// sizing is the pod with the resources that it was given at one moment.
type sizing struct {
	at  time.Duration
	pod *v1.Pod
}

func newest(instances []*containerd.Container, container string) *containerd.Container {
	for _, c := range slices.Backward(instances) {
		if c.Name() == container {
			return c
		}
	}
	return nil
}

func (s *story) lastRun(container string) *containerd.Container { return newest(s.runs, container) }

func (s *story) lastResized() time.Duration {
	if len(s.sizings) < 2 {
		return 0
	}
	return s.sizings[len(s.sizings)-1].at
}

// forgot reports whether the agent may have lost what it had recorded of something that began at that time.
func (s *story) forgot(begun time.Duration) bool { return begun < s.forgotten }

func (w *world) storyOf(annotations map[string]string) *story {
	return w.stories[annotations[storyAnnotation]]
}

func (w *world) storyOfInstance(c *containerd.Container) *story {
	return w.storyOf(c.Sandbox.Config.Annotations)
}

func uidOf(s *containerd.Sandbox) types.UID { return types.UID(s.Config.Metadata.Uid) }

// knownToHaveRun reports whether the runtime or the API can still tell of one of the pod's runs.
func (w *world) knownToHaveRun(story *story) bool {
	return slices.ContainsFunc(story.runs, func(run *containerd.Container) bool {
		return w.runtime.Container(run.ID) != nil || w.fateOf(run.ID).shown
	})
}

// alive returns a running instance of the pod, or nil.
func (w *world) alive(uid types.UID) *containerd.Container {
	for _, c := range w.runtime.Containers {
		if c.Alive && uidOf(c.Sandbox) == uid {
			return c
		}
	}
	return nil
}

// specChanged notes a pod's first spec, or a newer one.
func (w *world) specChanged(pod *v1.Pod) {
	story := w.storyOf(pod.Annotations)
	if story.largest == nil || story.pod.Generation != pod.Generation {
		largest := sizeOf(pod)
		largest.raiseTo(story.largest)
		story.largest = largest
	}
	story.pod, w.byUID[pod.UID] = pod, story
}

// storiesOf lists the stories with a UID. Static pods may share one.
func (w *world) storiesOf(uid types.UID) (stories []*story) {
	if story := w.byUID[uid]; story != nil && !podspec.IsStatic(story.pod) {
		return append(stories, story)
	}
	for _, story := range w.stories {
		if story.pod.UID == uid {
			stories = append(stories, story)
		}
	}
	return stories
}

// recorded notes whether the disk has the pod's newest record.
func (w *world) recorded(uid types.UID, has bool) {
	for _, story := range w.storiesOf(uid) {
		story.unrecorded = !has
	}
}

// lifeEnded lets a static pod whose files are gone begin afresh under the same UID.
func (w *world) lifeEnded(uid types.UID) {
	for _, story := range w.storiesOf(uid) {
		if podspec.IsStatic(story.pod) {
			story.runs = nil
		}
	}
}
