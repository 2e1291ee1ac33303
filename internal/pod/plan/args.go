package plan

import (
	"math"
	"time"

	"cleat/internal/pod/podspec"
)

// Args is what one kind of step needs besides its key.
type Args interface {
	// sameAs compares what makes a difference to the outcome. See Step.Same.
	sameAs(other Args) bool
}

// StoreArgs is for Store.
type StoreArgs struct{ Revision int }

// CgroupArgs is for SetCgroup.
type CgroupArgs struct {
	Envelope podspec.Envelope
	// SandboxID is set in a resize, which the runtime hears of first and may refuse.
	SandboxID string
}

// SandboxArgs is for RunSandbox.
type SandboxArgs struct{ Attempt int32 }

// ImageArgs is for PullImage, FindImage and ReuseImage.
type ImageArgs struct {
	Image   string // as the spec names it
	Attempt int32  // each instance resolves the name anew
}

// CreateArgs is for CreateContainer.
type CreateArgs struct {
	ImageArgs
	Generation int64 // of the allocation
	SandboxID  string
	Streak     int32
}

// ProbeArgs is for the three probes.
type ProbeArgs struct {
	Passing bool      // the answer that holds until the step ends
	First   time.Time // the first attempt that counts; the others follow once a period
	// EarlyFrom, if set, begins a few extra attempts in quick succession, which count only if they pass.
	EarlyFrom time.Time
	// SpareUntil, if set, is the soonest that the answer may be no.
	SpareUntil time.Time
}

// ResizeArgs is for ResizeContainer.
type ResizeArgs struct {
	Generation int64 // of the allocation
	Revision   int   // of the record that announces the resize
}

// StopArgs is for StopContainer.
type StopArgs struct {
	KillAt time.Time // zero for as soon as may be
	// Afresh is the least time between this signal and the kill, if the runtime was away when the signal was first due.
	Afresh time.Duration
}

// leastGrace is what a container gets between the signal and the kill, even when its hook used up the grace period.
const leastGrace = 2 * time.Second

// Timeout is in whole seconds, as the runtime takes it. It is rounded up, so that no kill comes early.
func (a StopArgs) Timeout(now time.Time) int64 {
	return int64(math.Ceil(max(a.KillAt.Sub(now), a.Afresh, leastGrace).Seconds()))
}

// ListArgs is for ListVolumes.
type ListArgs struct {
	// Complete means that no volume is still being set up, so that nothing can be added to the list.
	Complete bool
}

// DiskVolume is a volume that a pod's folder shows. It is for UnmountVolumes.
type DiskVolume struct {
	Kind string // as its folder is named
	Name string // the pod's name for it, or its PersistentVolume's
	// Persistent means that its data outlives the pod.
	Persistent bool
}

func (a StoreArgs) sameAs(other Args) bool  { return a == other }
func (a ImageArgs) sameAs(other Args) bool  { return a == other }
func (a ListArgs) sameAs(other Args) bool   { return a == other }
func (a DiskVolume) sameAs(other Args) bool { return a == other }

// A failure sets Afresh, and must keep its back-off.
func (a StopArgs) sameAs(other Args) bool {
	b, is := other.(StopArgs)
	return is && a.KillAt.Equal(b.KillAt)
}

// A failed call can leave a sandbox behind, which raises the attempt and changes nothing about the failure.
func (SandboxArgs) sameAs(Args) bool { return true }

func (a CgroupArgs) sameAs(other Args) bool {
	b, _ := other.(CgroupArgs)
	return a.Envelope == b.Envelope
}

func (a CreateArgs) sameAs(other Args) bool {
	b, _ := other.(CreateArgs)
	return a.ImageArgs == b.ImageArgs && a.Generation == b.Generation
}

func (a ProbeArgs) sameAs(other Args) bool {
	b, _ := other.(ProbeArgs)
	return a.Passing == b.Passing
}

func (a ResizeArgs) sameAs(other Args) bool {
	b, _ := other.(ResizeArgs)
	return a.Generation == b.Generation
}

// argsOf is zero for a step of another kind.
func argsOf[A Args](step Step) A {
	args, _ := step.Args.(A)
	return args
}
