package persistent

import (
	"context"
	"errors"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"cleat/internal/kube"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/staging"
)

// unanswered is a failure to read an object that says nothing about the object.
type unanswered struct{ error }

func (u unanswered) Unwrap() error { return u.error }

func unlessAnswered(err error) error {
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return err
	}
	return unanswered{err}
}

// lookUp is resolve with offline recovery: it keeps what the API server says, and goes by that while it says nothing.
func (m *Manager) lookUp(ctx context.Context, pod *v1.Pod, source *v1.Volume) (*Volume, error) {
	if m.Kept == nil {
		return m.resolve(ctx, pod, source)
	}
	kept, found := m.Kept.KeptBinding(pod.UID, source.Name)
	if found = found && kept.Claim != nil; !found || !m.Kept.Away() {
		volume, err := m.resolve(ctx, pod, source)
		if err == nil {
			m.Kept.KeepBinding(pod.UID, source.Name, kube.Binding{Claim: volume.claim, PV: volume.PV})
		}
		if _, silent := errors.AsType[unanswered](err); !silent || !found {
			return volume, err
		}
	}
	volume := &Volume{pod: pod, Claim: kept.Claim.Name}
	volume.bind(kept.Claim, kept.PV, source)
	var driver storagev1.CSIDriverSpec
	if csi := kept.PV.Spec.CSI; csi != nil {
		driver, _ = m.Kept.DriverSpec(ctx, csi.Driver) // one that is not known counts as attaching
	}
	volume.barred = staging.WhyNotOffline(kept.PV, true, driver)
	return volume, volume.check(source)
}

// mayMount refuses to make a mount on an old record, if another node may have the volume by now.
func (v *Volume) mayMount() error {
	if v.barred == "" {
		return nil
	}
	return podspec.Awaiting(podspec.Dependency{}, podspec.ObjectUnreadable,
		"PersistentVolume %q is not mounted until the API server answers: %s", v.PV.Name, v.barred)
}

// renew asks the API server again about a barred volume whose mount has to be made anew.
func (m *Manager) renew(ctx context.Context, volume *Volume, name string) error {
	if volume.barred == "" {
		return nil
	}
	fresh, err := m.lookUp(ctx, volume.pod, podspec.Volume(volume.pod, name))
	if err != nil {
		return err
	}
	return fresh.mayMount()
}

// WhyNotOffline says why a pod's volume would not be mounted after a reboot without the API server, or is empty.
// It reads only the API.
func WhyNotOffline(ctx context.Context, server Server, pod *v1.Pod, source *v1.Volume) (string, error) {
	if !Handles(source) {
		return "", nil
	}
	volume, err := (&Manager{Options: Options{API: server}}).resolve(ctx, pod, source)
	if err != nil {
		return "", err
	}
	driver := &storagev1.CSIDriver{}
	if csi := volume.PV.Spec.CSI; csi != nil {
		if err := get(ctx, server.Client.Storage().Get().Resource("csidrivers").Name(csi.Driver), driver); err != nil && !apierrors.IsNotFound(err) {
			return "", err
		}
	}
	return staging.WhyNotOffline(volume.PV, volume.Claim != "", driver.Spec), nil
}
