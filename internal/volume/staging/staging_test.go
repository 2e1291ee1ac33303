package staging

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

const driverName = "disks.test"

var (
	disk    = Volume{Name: CSIPrefix + driverName + "^disk", Driver: driverName, Handle: "disk", Path: "/staging"}
	refused = Result{Problem: podspec.Awaiting(OnDriver(driverName), podspec.DriverFailed, "no"), NoEffect: true}
)

// rig tells a Machine a story about one volume.
type rig struct {
	*Machine
	t    *testing.T
	now  time.Time
	node Node
	last Decisions
	call Call // the latest
	seen map[types.UID]plan.VolumeState
}

func newRig(t *testing.T, found Found, inUse ...v1.UniqueVolumeName) *rig {
	r := &rig{t: t, now: time.Unix(1e9, 0), node: Node{Known: true, InUse: inUse}, seen: map[types.UID]plan.VolumeState{}}
	r.Machine = New("node", found, r.now)
	return r
}

// plainRig has a driver that needs no attaching.
func plainRig(t *testing.T) *rig {
	r := newRig(t, Found{})
	r.register(1, storagev1.CSIDriverSpec{AttachRequired: new(false), SELinuxMount: new(true)})
	r.expect("list []")
	return r
}

func (r *rig) register(registration int, spec storagev1.CSIDriverSpec) []DriverNews {
	return r.SetDrivers(map[string]Driver{driverName: {Registration: registration, Described: true, Spec: spec}})
}

func useBy(pod types.UID) Use { return Use{Pod: pod, Entry: "pv", Volume: disk} }

func (r *rig) want(pod types.UID, edits ...func(*Want)) {
	want := Want{Use: useBy(pod), Name: "data", Spec: Spec{PV: &v1.PersistentVolume{}}}
	for _, edit := range edits {
		edit(&want)
	}
	r.Want(want)
}

func (r *rig) finish(result Result) { r.Finish(r.call, result, r.now, 0.5) }

// expect checks all that Next decides, in a few words.
func (r *rig) expect(want string) {
	r.t.Helper()
	r.last = r.Next(r.node, r.now)
	var words []string
	if r.last.Relist {
		words = append(words, strings.ReplaceAll(fmt.Sprint("list ", r.last.InUse), CSIPrefix+driverName+"^", ""))
	}
	for _, r.call = range r.last.Calls {
		words = append(words, r.call.Kind.String())
	}
	for _, turn := range r.last.Turns {
		if turn.Refusal != nil {
			words = append(words, fmt.Sprint("refuse ", turn.Ticket))
		} else {
			words = append(words, fmt.Sprint("turn ", turn.Ticket))
		}
	}
	for _, delay := range r.last.Delays {
		words = append(words, fmt.Sprint(delay.Pod, " is still ", delay.Doing))
	}
	for _, pod := range r.last.Pods {
		state := pod.States["data"]
		if r.seen[pod.Pod] = state; pod.States != nil {
			phase := map[plan.VolumePhase]string{plan.VolumeReady: "ready", plan.VolumeWaiting: "waits", plan.VolumeFailed: "fails"}[state.Phase]
			words = append(words, strings.TrimSpace(fmt.Sprint(pod.Pod, " ", phase, " ", state.Problem.Cause)))
		}
	}
	if got := strings.Join(words, ", "); got != want {
		r.t.Fatalf("decided %q, want %q", got, want)
	}
}

func (r *rig) expectWakeIn(d time.Duration) {
	r.t.Helper()
	if got := r.last.WakeAt.Sub(r.now); got != d {
		r.t.Fatalf("wakes in %v, want %v", got, d)
	}
	r.now = r.last.WakeAt
}

func (r *rig) stageFor(pod types.UID, edits ...func(*Want)) {
	r.t.Helper()
	r.want(pod, edits...)
	r.expect(fmt.Sprintf("Stage, %s waits VolumeNotStaged", pod))
	r.finish(Result{})
	r.expect(fmt.Sprint(pod, " ready"))
}

func TestAVolumeIsListedFromBeforeItsAttachmentCountsUntilItIsUnstaged(t *testing.T) {
	r := newRig(t, Found{})
	r.register(1, storagev1.CSIDriverSpec{})
	only := []v1.UniqueVolumeName{disk.Name}
	r.node.Attached, r.node.Reported = only, only // of an earlier listing, which a write may be taking out
	r.want("a")
	r.expect("list [disk], a waits VolumeNotReported")
	r.node.Reported = nil
	r.expect("")
	r.node.Reported = only
	r.expect("ReadAttachment, a waits VolumeNotAttached")
	r.finish(Result{PublishContext: map[string]string{"slot": "7"}})
	r.expect("Stage, a waits VolumeNotStaged")
	if r.call.PublishContext["slot"] != "7" {
		t.Errorf("staged with %v", r.call.PublishContext)
	}
	r.finish(Result{})
	r.want("b")
	r.expect("a ready, b ready")
	r.Release("a")
	r.expect("")
	r.Release("b")
	r.expect("Unstage")
	r.finish(refused)
	r.expect("")
	r.expectWakeIn(FirstRetry)
	r.expect("Unstage")
	r.finish(Result{})
	r.expect("list []")
	if !r.last.WakeAt.IsZero() || len(r.volumes)+len(r.busy)+len(r.shown) > 0 {
		t.Errorf("it is not at rest: %+v", r.Machine)
	}
}

func TestAnAttachmentIsReadForErrorsUntilTheNodeShowsIt(t *testing.T) {
	r := newRig(t, Found{})
	r.register(1, storagev1.CSIDriverSpec{})
	r.want("a")
	r.expect("list [disk], a waits VolumeNotReported")
	r.node.Reported = r.last.InUse
	r.expect("a waits VolumeNotAttached")
	for _, harmless := range []Result{{Problem: podspec.Problemf("", "not found")}, {PublishContext: map[string]string{}}} {
		r.expectWakeIn(firstLook)
		r.expect("ReadAttachment")
		r.finish(harmless)
		r.expect("")
	}
	r.expectWakeIn(2 * firstLook)
	r.expect("ReadAttachment")
	r.finish(Result{Problem: &podspec.Problem{Cause: podspec.AttachFailed, Message: "no slot"}})
	r.expect("a fails AttachFailed")
	r.node.Attached = r.node.Reported
	r.expect("ReadAttachment, a waits VolumeNotAttached")
	r.finish(Result{})
	r.expect("Stage, a waits VolumeNotStaged")

	r.node.Attached = nil // by force, while it is being staged
	r.expect("ReadAttachment, a waits VolumeNotAttached")
	r.Finish(Call{Kind: Stage, Volume: disk}, Result{}, r.now, 0)
	r.node.Attached = r.node.Reported
	r.expect("")
	r.finish(Result{}) // it may have read the old attachment
	r.expect("ReadAttachment")
	r.finish(Result{})
	r.expect("Stage, a waits VolumeNotStaged")
}

func TestADriverThatTurnsOutNotToAttachEndsTheWait(t *testing.T) {
	r := newRig(t, Found{})
	r.want("a")
	r.expect("list [], a waits DriverNotRegistered")
	r.expectWakeIn(registrationPatience)
	r.expect("a fails DriverNotRegistered")
	r.register(1, storagev1.CSIDriverSpec{})
	r.expect("list [disk], a waits VolumeNotReported")
	r.register(1, storagev1.CSIDriverSpec{AttachRequired: new(false)})
	r.expect("list [], Stage, a waits VolumeNotStaged")
}

func TestABackOffEndsOnlyWithItsOwnCause(t *testing.T) {
	r := plainRig(t)
	spec := r.drivers[driverName].Spec
	r.want("a")
	r.expect("Stage, a waits VolumeNotStaged")
	for _, delay := range []time.Duration{FirstRetry, 2 * FirstRetry} {
		r.finish(refused)
		r.expect("a fails DriverFailed")
		r.expectWakeIn(delay)
		r.expect("Stage")
	}
	r.finish(refused)
	r.want("b")
	r.SetDrivers(map[string]Driver{driverName: r.drivers[driverName], "other.test": {Registration: 2, Described: true}})
	r.expect("a fails DriverFailed, b fails DriverFailed")

	if news := r.register(3, spec); len(news) != 2 {
		t.Errorf("the driver's return is news to %v", news)
	}
	r.expect("Stage, a waits VolumeNotStaged, b waits VolumeNotStaged")
	r.register(4, spec) // before the call to the old one has failed
	r.finish(refused)
	r.expect("Stage")

	r.finish(Result{Problem: &podspec.Problem{Cause: podspec.ObjectMissing, Message: "no secret"}, NoEffect: true})
	r.register(5, spec)
	r.expect("a fails ObjectMissing, b fails ObjectMissing")
}

func TestOnlyWhatMayBeStagedIsUnstaged(t *testing.T) {
	for want, result := range map[Progress]Result{Undone: refused, Maybe: {Problem: refused.Problem}, Done: {}} {
		r := plainRig(t)
		r.want("a")
		r.expect("Stage, a waits VolumeNotStaged")
		r.Release("a")
		r.expect("")
		r.finish(result)
		if r.expect("Unstage"); r.call.Staged != want {
			t.Errorf("unstages from %d, want %d", r.call.Staged, want)
		}
	}
}

func TestAPodThatComesDuringUnstagingHasItStagedAgain(t *testing.T) {
	for _, result := range []Result{{}, refused} {
		r := plainRig(t)
		r.stageFor("a")
		r.Release("a")
		r.expect("Unstage")
		r.want("b")
		r.Ask(1, useBy("b"), Publish, r.now)
		r.expect("b waits VolumeNotStaged")
		r.finish(result)
		r.expect("Stage, b waits VolumeNotStaged")
		r.finish(Result{})
		r.expect("turn 1, b ready")
	}
}

func TestTurnsComeOneAtATime(t *testing.T) {
	r := plainRig(t)
	r.stageFor("a")
	r.want("b")
	r.Ask(1, useBy("a"), Publish, r.now)
	r.Ask(2, useBy("b"), Publish, r.now)
	r.Ask(3, useBy("b"), Publish, r.now)
	r.Ask(4, useBy("c"), Publish, r.now)
	r.expect("turn 1, refuse 4, b ready")
	r.Doing(1, "", "publishing")
	r.EndTurn(2, nil)
	r.expectWakeIn(turnPatience)
	r.expect("a is still publishing, b is still waiting for another call about the volume to end")
	r.expect("")
	r.EndTurn(1, &Changes{Published: Done, Size: 7})
	if r.expect("turn 3"); !r.last.Turns[0].Shared || r.last.Turns[0].Size != 7 {
		t.Errorf("the turn is %+v", r.last.Turns[0])
	}
	r.Release("b")
	r.Ask(5, Use{Pod: "a", Entry: "pv"}, Unpublish, r.now) // its record has been damaged
	r.expect("")
	r.EndTurn(3, &Changes{})
	if r.expect("turn 5"); r.last.Turns[0].Volume != disk {
		t.Errorf("the turn is %+v", r.last.Turns[0])
	}
	r.EndTurn(5, &Changes{Gone: true})
	r.expect("Unstage")
}

func TestWhoMayShare(t *testing.T) {
	label := func(label string) func(*Want) { return func(w *Want) { w.Label = label } }
	for text, test := range map[string]struct {
		edit func(*Want)
		then string
	}{
		"the pod with UID a uses it": {func(w *Want) {
			w.Spec.PV.Spec.AccessModes, w.Label = []v1.PersistentVolumeAccessMode{v1.ReadWriteOncePod}, "c1"
		}, "b ready"},
		"conflicting SELinux labels": {label("c2"), "Unstage, b waits VolumeNotStaged"},
	} {
		r := plainRig(t)
		r.stageFor("a", label("c1"))
		r.want("b", test.edit)
		r.Ask(1, useBy("b"), Publish, r.now)
		if r.expect("refuse 1, b fails VolumeHeldByAnotherPod"); !strings.Contains(r.seen["b"].Problem.Message, text) {
			t.Errorf("the problem is %q", r.seen["b"].Problem.Message)
		}
		r.Release("a")
		if r.expect(test.then); r.call.Kind == Unstage {
			r.finish(Result{})
			if r.expect("Stage, b waits VolumeNotStaged"); r.call.Label != "c2" {
				t.Errorf("staged with %q", r.call.Label)
			}
		}
	}
	r := plainRig(t)
	r.want("a", func(w *Want) { w.LabelError = errors.New("two labels") })
	r.want("b", func(w *Want) { w.Volume.Path = "" })
	if r.expect("a fails, b fails"); !strings.Contains(r.seen["b"].Problem.Message, "lists Ephemeral") {
		t.Errorf("the problem is %q", r.seen["b"].Problem.Message)
	}
}

func TestWhatTheDiskShowsStaysUntilItsPodSpeaks(t *testing.T) {
	r := newRig(t, Found{Uses: []FoundUse{{Use: useBy("a")}}}, disk.Name, "stale")
	r.node.Known = false
	r.expect("")
	r.node.Known = true
	r.Ask(1, useBy("a"), Unpublish, r.now)
	r.expect("list [disk]")
	r.register(1, storagev1.CSIDriverSpec{})
	if r.expect("turn 1"); r.last.Turns[0].Published != Maybe {
		t.Errorf("the turn is %+v", r.last.Turns[0])
	}
	r.EndTurn(1, &Changes{Gone: true})
	r.expect("Unstage")
}

func TestAStagingWhoseDriverIsGoneWaitsForItInSilence(t *testing.T) {
	r := newRig(t, Found{Uses: []FoundUse{{Use: Use{Volume: disk}}}}, disk.Name)
	r.expect("list [disk]")
	r.expectWakeIn(registrationPatience)
	r.expect("Unstage")
	r.finish(Result{Problem: Driver{}.Unusable(driverName)})
	if r.expect(""); !r.last.WakeAt.IsZero() {
		t.Errorf("it wakes at %v", r.last.WakeAt)
	}
	r.register(1, storagev1.CSIDriverSpec{})
	r.expect("Unstage")
}

func TestADamagedRecordMayBeOfAnyVolume(t *testing.T) {
	found := Found{Uses: []FoundUse{{Use: Use{Volume: disk}}, {Use: Use{Pod: "a", Entry: "pv"}}}}
	for then, resolve := range map[string]func(*rig){
		"list [disk], Unstage":                   func(r *rig) { r.Release("a") },
		"list [disk], a waits VolumeNotReported": func(r *rig) { r.want("a") },
	} {
		r := newRig(t, found, disk.Name, CSIPrefix+driverName+"^other")
		r.register(1, storagev1.CSIDriverSpec{})
		r.expect("list [disk other]")
		resolve(r)
		r.expect(then)
	}
}

func TestAStrayMountKeepsTheNamesOfItsKind(t *testing.T) {
	r := newRig(t, Found{Strays: []Stray{{Pod: "a", Marker: "iscsi/"}}}, "iscsi/2", "fc/1", "iscsi/1")
	r.expect("list [iscsi/1 iscsi/2]")
	r.Release("a")
	r.expect("list []")
}

func lun(number string) Volume {
	return Volume{Name: v1.UniqueVolumeName("san:3260:" + number), Alias: v1.UniqueVolumeName("san:" + number), Target: "iqn", Path: "/" + number}
}

func onLUN(number string) func(*Want) {
	return func(want *Want) { want.Volume, want.ListedAs = lun(number), lun(number).Alias }
}

func TestATargetsDisksAreAttachedAndThenStagedOneAtATime(t *testing.T) {
	r := newRig(t, Found{})
	r.want("a", onLUN("1"))
	r.want("b", onLUN("2"))
	r.expect("list [san:1 san:2], a waits VolumeNotReported, b waits VolumeNotReported")
	r.node.Reported = r.last.InUse
	r.expect("a waits VolumeNotAttached, b waits VolumeNotAttached")
	r.node.Attached = r.node.Reported
	r.expect("Stage, a waits VolumeNotStaged, b waits VolumeNotStaged")
	r.finish(Result{})
	r.expect("Stage, a ready")
	r.Release("a")
	r.expect("")
	r.finish(Result{})
	r.expect("Unstage, b ready")
	r.finish(Result{})
	r.expect("list [san:2]")
}

func TestAFoundDiskStaysListedAsTheNodeSpellsIt(t *testing.T) {
	r := newRig(t, Found{Uses: []FoundUse{{Use: Use{Pod: "a", Volume: lun("1")}}, {Use: Use{Pod: "b", Volume: lun("2")}}}}, "san:1", "san:3260:2")
	r.expect("list [san:1 san:3260:2]")
}

func TestWithoutAControllerADiskIsStagedAtOnce(t *testing.T) {
	r := newRig(t, Found{})
	r.node = Node{NoController: true}
	r.want("a", onLUN("1"))
	r.expect("Stage, a waits VolumeNotStaged")
}
