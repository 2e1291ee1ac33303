package staging

import (
	"crypto/sha256"
	"fmt"
	"time"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

var ready = plan.VolumeState{Phase: plan.VolumeReady}

func waiting(cause podspec.Cause, format string, args ...any) plan.VolumeState {
	return plan.VolumeState{Phase: plan.VolumeWaiting, Problem: podspec.Problem{Cause: cause, Message: fmt.Sprintf(format, args...)}}
}

func failed(problem *podspec.Problem) plan.VolumeState {
	return plan.VolumeState{Phase: plan.VolumeFailed, Problem: *problem}
}

// or is the state of a volume that waits for the call: its latest failure, if it has one.
func (a *attempts) or(state plan.VolumeState) plan.VolumeState {
	if a.problem != nil {
		state = failed(a.problem)
		state.RetryAt = a.retryAt
	}
	return state
}

// readiness says whether a wanted use may be published now.
func (m *Machine) readiness(v *volume, u *use, now time.Time, d *Decisions) plan.VolumeState {
	if m.expectsDriver(v, now, d) {
		return waiting(podspec.DriverNotRegistered, "waiting for CSI driver %s to register", v.Driver)
	}
	if m.lacksDriver(v) {
		return failed(m.drivers[v.Driver].Unusable(v.Driver))
	}
	if !u.admitted {
		if problem := m.refusal(v, u); problem != nil {
			return failed(problem)
		}
		return v.calls[Unstage].or(waiting(podspec.VolumeNotStaged, "waiting for it to be unstaged, since it has another SELinux label"))
	}
	attaching := m.needsAttaching(v) && !v.attachmentRead
	switch {
	case attaching && !v.reported:
		return waiting(podspec.VolumeNotReported, "waiting for the Node to list the volume as in use")
	case attaching && v.Target != "":
		return waiting(podspec.VolumeNotAttached, "waiting for the controller to attach the volume, which another node may still have")
	case attaching:
		return v.calls[ReadAttachment].or(waiting(podspec.VolumeNotAttached, "waiting for CSI driver %s to attach the volume (VolumeAttachment %s)",
			v.Driver, v.AttachmentName(m.node)))
	case v.Path == "" || v.staged == Done:
		return ready
	case v.Target != "":
		return v.calls[Stage].or(waiting(podspec.VolumeNotStaged, "waiting for the disk of iSCSI target %s", v.Target))
	case v.Driver == "":
		return v.calls[Stage].or(waiting(podspec.VolumeNotStaged, "waiting for the volume's device to be mounted"))
	case v.calls[Unstage].running:
		return waiting(podspec.VolumeNotStaged, "waiting for CSI driver %s to answer NodeUnstageVolume", v.Driver)
	}
	return v.calls[Stage].or(waiting(podspec.VolumeNotStaged, "waiting for CSI driver %s to answer NodeStageVolume", v.Driver))
}

// AttachmentName is the name of the VolumeAttachment of a CSI volume to a node.
func (v Volume) AttachmentName(node string) string {
	return fmt.Sprintf("csi-%x", sha256.Sum256([]byte(v.Handle+v.Driver+node)))
}
