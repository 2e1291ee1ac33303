package plan

import (
	"cmp"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// RecordVersion is the format of Record on disk.
const RecordVersion = 1

// Record holds the decisions about a pod that neither the runtime nor the API server could give back after a crash.
type Record struct {
	// Revision rises with every change. Zero means that there is nothing to store.
	Revision int `json:"revision"`

	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Source    string `json:"source"`
	Manifest  string `json:"manifest,omitempty"` // a static pod's digest

	StartedAt  time.Time        `json:"startedAt"`
	Allocation *Allocation      `json:"allocation,omitempty"`
	Verdict    *podspec.Verdict `json:"verdict,omitempty"`
	Outcome    v1.PodPhase      `json:"outcome,omitempty"`
	Containers map[string]Marks `json:"containers,omitempty"`
	// Told is set, with offline recovery, before the cluster hears of the outcome. It can then not be taken back.
	Told bool `json:"told,omitempty"`
}

// Marks are decisions about a container's instances. Each holds an attempt plus one, so that zero means none.
type Marks struct {
	// Started is set before starting an init container, an instance that may run only once, or one with a postStart hook.
	Started int32 `json:"started,omitempty"`
	// StartedIn is that instance's sandbox, which its status does not tell once somebody has pruned the instance.
	StartedIn string `json:"startedIn,omitempty"`
	// Hooked is set once the hook has succeeded.
	Hooked int32 `json:"hooked,omitempty"`
	// Replaced is set before stopping an instance in order to run it again. Its exit code then decides nothing.
	Replaced int32 `json:"replaced,omitempty"`
	// Asked is set with Replaced if the cause is no fault of the instance's, such as a change to the spec. That is no crash.
	Asked int32 `json:"asked,omitempty"`
	// Retired covers every instance from before the latest restart of all containers.
	Retired int32 `json:"retired,omitempty"`
	// Resizing is set before an instance is resized. Until it is cleared, what the instance has is not known.
	Resizing int32 `json:"resizing,omitempty"`
	// Resized names the instance that Resources applies to, instead of what it was created with.
	Resized   int32                    `json:"resized,omitempty"`
	Resources *v1.ResourceRequirements `json:"resources,omitempty"`
	// ResizedAt is the record's revision when that resize began.
	ResizedAt int `json:"resizedAt,omitempty"`

	// The rest is for offline recovery. Reached is the last instance before a verdict.
	Reached int32 `json:"reached,omitempty"`
	// Images are those that the latest instance was made from.
	Images Pulled `json:"images,omitempty"`
}

func markOf(instance *Instance) int32 { return instance.Attempt + 1 }

// Durable is the record as it is stored. A static pod must come back after the shutdown that ended it.
func (r Record) Durable() Record {
	if r.Source != podspec.SourceAPI && r.Verdict != nil && r.Verdict.Reason == podspec.ReasonShutdown {
		r.Verdict, r.Outcome = nil, ""
	}
	return r
}

// Succeeding is the first record of a pod that takes the UID of one which has just gone. If it is the same manifest,
// put back while its pod was stopping, that is a restart and the containers' counts go on.
func Succeeding(gone, pod *v1.Pod) (record Record) {
	if !podspec.IsStatic(pod) || gone.Annotations[podspec.ManifestAnnotation] != pod.Annotations[podspec.ManifestAnnotation] {
		return record
	}
	record.Containers = map[string]Marks{}
	for _, shown := range slices.Concat(gone.Status.InitContainerStatuses, gone.Status.ContainerStatuses) {
		if shown.ContainerID != "" {
			record.Containers[shown.Name] = Marks{Retired: shown.RestartCount + 1}
		}
	}
	return record
}

// decide returns the record for a change.
func (p *planner) decide() *Record {
	record := &p.Memory.Record
	if record.Revision == 0 {
		record.Namespace, record.Name = p.Pod.Namespace, p.Pod.Name
		record.Source = p.Pod.Annotations[podspec.SourceAnnotation]
		record.Manifest = p.Pod.Annotations[podspec.ManifestAnnotation]
		record.StartedAt = p.now
		if known := p.Memory.Status.StartTime; known != nil {
			record.StartedAt = known.Time
		}
	}
	record.Revision = p.seen.Memory.Record.Revision + 1
	return record
}

// mark records a change to c.marks.
func (p *planner) mark(c *container) {
	record := p.decide()
	marks := map[string]Marks{}
	maps.Copy(marks, record.Containers)
	marks[c.Name] = c.marks
	record.Containers = marks
}

// acceptGrant takes over the ledger's allocation, but not in the middle of a step that acts on the old one.
func (p *planner) acceptGrant() {
	granted, held := p.seen.Grant.Allocation, p.Memory.Record.Allocation
	if granted != nil && granted != held {
		if p.underWay(CreateContainer, ResizeContainer) {
			p.sizing.inProgress = true
		} else {
			p.decide().Allocation = granted
			// Even a resize that leaves nothing to do is told of.
			p.sizing.inProgress = held != nil && !held.Matches(granted.Apply(p.Pod))
		}
	}
	p.Pod = p.Memory.Record.Allocation.Apply(p.Pod)
}

// acceptVerdict records the first verdict that reaches a pod.
func (p *planner) acceptVerdict() {
	if p.Memory.Record.Verdict != nil {
		return
	}
	if verdict := p.dueVerdict(); verdict != nil {
		p.decide().Verdict = verdict
		event := Event{Type: v1.EventTypeWarning, Reason: verdict.Reason, Message: verdict.Message, Annotations: verdict.Annotations}
		if verdict.Kind() == podspec.PastDeadline { // the pod asked for that
			event.Type = v1.EventTypeNormal
		}
		p.Events = append(p.Events, event)
	}
}

// dueVerdict leaves alone a pod that has finished by itself.
func (p *planner) dueVerdict() *podspec.Verdict {
	if !p.whyFinished().IsZero() {
		return p.lostWithItsPlugin()
	}
	return cmp.Or(p.seen.Grant.Verdict, p.finalFailure(), p.missingPlugin(), p.missedDeadline())
}

func (p *planner) missedDeadline() *podspec.Verdict {
	limit, record := p.Pod.Spec.ActiveDeadlineSeconds, &p.Memory.Record
	if limit == nil || record.Revision == 0 {
		return nil
	}
	deadline := record.StartedAt.Add(seconds(*limit))
	p.wakeAt(deadline)
	if p.now.Before(deadline) || p.Pod.DeletionTimestamp != nil {
		return nil
	}
	return &podspec.Verdict{Reason: podspec.ReasonDeadline, Message: "Pod was active on the node longer than the specified deadline"}
}

// finalFailure rejects a pod whose preparation can never succeed, unless something of it has run.
// A static pod has nowhere else to go, so it keeps trying.
func (p *planner) finalFailure() *podspec.Verdict {
	if podspec.IsStatic(p.Pod) || p.hasRun() {
		return nil
	}
	for _, kind := range []Kind{AssignHardware, RunSandbox} {
		if failed := p.progress(Key{Kind: kind}).Failed; failed != nil && failed.Final {
			return podspec.Rejection{Reason: failed.Reason, Detail: failed.Message}.Verdict()
		}
	}
	for i := range p.volumes {
		if v := &p.volumes[i]; v.ofPod && v.Problem.Final {
			return podspec.Rejection{Reason: v.Problem.Reason, Detail: v.Problem.Message}.Verdict()
		}
	}
	return nil
}

// evictionPatience is how long an eviction waits for a disk that may be the very thing under pressure.
const evictionPatience = 200 * time.Millisecond

// storeFirst holds back the steps that act on a decision until it is on disk, or the disk has refused it.
// Only a resize, a comeback and the start of a run-once container insist.
func (p *planner) storeFirst() {
	step := p.storeStep()
	if p.stored() || p.Stage >= Released && p.seen.Withdrawn {
		return
	}
	p.want(step)
	if mayGoAhead := p.Stage != Alive || p.comebackIsStored(); mayGoAhead && (p.failure(step) != nil || p.evictionIsOverdue()) {
		return
	}
	p.NeedsTurn = p.NeedsTurn && p.underWay(RunSandbox) // others need not wait for this pod's disk
	p.Steps = slices.DeleteFunc(p.Steps, func(step Step) bool {
		switch step.Kind {
		case Store, AssignHardware, SetCPUs, AcquireVolumes, MountVolumes, SetCgroup, PullImage, PullAhead, FindImage, ReuseImage:
			return false // a crash undoes nothing here
		default:
			return !step.Kind.IsProbe() && p.progress(step.Key).Running == nil
		}
	})
}

func (p *planner) evictionIsOverdue() bool {
	storing := p.progress(Key{Kind: Store}).Running
	if storing == nil || !p.evicted() {
		return false
	}
	enough := storing.Began.Add(evictionPatience)
	p.wakeAt(enough)
	return !p.now.Before(enough)
}

func (p *planner) evicted() bool {
	verdict := p.Memory.Record.Verdict
	return verdict != nil && verdict.Reason == podspec.ReasonEvicted
}

func (p *planner) storeStep() Step {
	return Step{Key: Key{Kind: Store}, Args: StoreArgs{p.Memory.Record.Revision}, Why: because(MustBeStored)}
}

func (p *planner) stored() bool {
	return p.Memory.Record.Revision == 0 || p.success(p.storeStep()) != nil
}

// Recall starts from a record that is on disk.
func (o *Observed) Recall(record Record) {
	stored := Step{Key: Key{Kind: Store}, Args: StoreArgs{record.Revision}}
	o.Memory.Record, o.Steps = record, map[Key]*Progress{stored.Key: {Done: &Success{Attempt: Attempt{Step: stored}}}}
}
