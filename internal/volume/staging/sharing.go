package staging

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
)

// admit lets in, oldest first, the uses that can share the volume with those that have it.
func (m *Machine) admit(v *volume) {
	for _, u := range v.uses {
		if u.admitted || m.lacksDriver(v) {
			continue
		}
		if m.refusal(v, u) == nil && !m.stagedWithOtherLabel(v, u) {
			u.admitted, u.label = true, m.labelFor(v, u)
		}
	}
}

func (m *Machine) lacksDriver(v *volume) bool {
	return v.Driver != "" && !m.drivers[v.Driver].Described
}

// expectsDriver reports whether the agent has only just started, so that a driver's absence is no failure yet.
func (m *Machine) expectsDriver(v *volume, now time.Time, d *Decisions) bool {
	deadline := m.began.Add(registrationPatience)
	expected := m.lacksDriver(v) && now.Before(deadline)
	if expected {
		d.wakeBy(deadline)
	}
	return expected
}

func (m *Machine) takesLabel(v *volume) bool {
	return ptr.Deref(m.drivers[v.Driver].Spec.SELinuxMount, false)
}

func (m *Machine) labelFor(v *volume, u *use) string {
	if m.takesLabel(v) {
		return u.want.Label
	}
	return ""
}

// stagedWithOtherLabel reports whether what earlier pods have left must be unstaged first.
func (m *Machine) stagedWithOtherLabel(v *volume, u *use) bool {
	return v.recorded && !v.isHeld() && v.label != m.labelFor(v, u)
}

func (v *volume) isHeld() bool {
	return slices.ContainsFunc(v.uses, func(u *use) bool { return u.admitted })
}

// refusal is why a use cannot be admitted, or nil.
func (m *Machine) refusal(v *volume, u *use) *podspec.Problem {
	if mode := v.Lifecycle(); v.Driver != "" && !supports(m.drivers[v.Driver], mode) {
		return podspec.Awaiting(OnDriver(v.Driver), "", "CSI driver %s has no CSIDriver object that lists %s in volumeLifecycleModes", v.Driver, mode)
	}
	if m.takesLabel(v) && u.want.LabelError != nil {
		return podspec.ProblemOf(u.want.LabelError, "")
	}
	label := m.labelFor(v, u)
	for _, other := range m.otherPods(v, u) {
		switch {
		case slices.Contains(u.want.Spec.PV.Spec.AccessModes, v1.ReadWriteOncePod):
			return conflict("it is ReadWriteOncePod, and the pod with UID %s uses it", other.Pod)
		case other.label != label:
			return conflict("conflicting SELinux labels: the pod with UID %s has it mounted with %q, and this pod needs %q", other.Pod, other.label, label)
		}
	}
	return nil
}

func conflict(format string, args ...any) *podspec.Problem {
	return &podspec.Problem{Cause: podspec.VolumeHeldByAnotherPod, Message: fmt.Sprintf(format, args...)}
}

// otherPods lists the admitted uses of other pods, through whichever PersistentVolume they reach the volume.
func (m *Machine) otherPods(v *volume, u *use) (others []*use) {
	for _, same := range m.volumes {
		if same.Name != v.Name {
			continue
		}
		for _, other := range same.uses {
			if other.admitted && other.Pod != u.Pod {
				others = append(others, other)
			}
		}
	}
	return others
}

// Lifecycle tells an inline CSI volume from a claimed one.
func (v Volume) Lifecycle() storagev1.VolumeLifecycleMode {
	if v.Path == "" {
		return storagev1.VolumeLifecycleEphemeral
	}
	return storagev1.VolumeLifecyclePersistent
}

func supports(driver Driver, mode storagev1.VolumeLifecycleMode) bool {
	if modes := driver.Spec.VolumeLifecycleModes; len(modes) > 0 {
		return slices.Contains(modes, mode)
	}
	return mode == storagev1.VolumeLifecyclePersistent
}
