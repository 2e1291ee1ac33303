package kube

import (
	"context"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
)

// Offline recovery keeps what is behind a pod's persistent volumes under a key of the pod's own, because its spec does
// not name those objects.
const volumesPrefix = "volumes/"

// Binding is what was last read of one of a pod's volumes. An inline volume has no claim, and its PersistentVolume is made up.
type Binding struct {
	Claim *v1.PersistentVolumeClaim `json:"claim,omitempty"`
	PV    *v1.PersistentVolume      `json:"persistentVolume"`
}

// boundReferences lists the drivers and the Secrets that mounting the volumes takes.
func boundReferences(bindings map[string]Binding) map[reference]bool {
	found := map[reference]bool{}
	for _, binding := range bindings {
		source := binding.PV.Spec.CSI
		if source == nil {
			continue
		}
		found[reference{csiDrivers, "", source.Driver}] = true
		for _, secret := range []*v1.SecretReference{source.NodeStageSecretRef, source.NodePublishSecretRef} {
			if secret != nil {
				found[reference{secrets, secret.Namespace, secret.Name}] = true
			}
		}
	}
	return found
}

// KeepBinding is for offline recovery. It has the binding of a held pod's volume kept, and what that refers to watched.
func (o *Objects) KeepBinding(uid types.UID, volume string, binding Binding) {
	o.mu.Lock()
	if h := o.pods[uid]; h != nil {
		bindings := map[string]Binding{}
		maps.Copy(bindings, h.bindings)
		bindings[volume], h.bindings = binding, bindings
		o.hold(h)
	}
	o.mu.Unlock()
	o.keep(volumesPrefix + string(uid))
}

// KeptBinding is what KeepBinding was last given, by this agent or an earlier one.
func (o *Objects) KeptBinding(uid types.UID, volume string) (binding Binding, found bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if h := o.pods[uid]; h != nil {
		binding, found = h.bindings[volume]
	}
	return binding, found
}

// Away reports whether the latest request got no answer from the API server.
func (o *Objects) Away() bool { return !o.client.State().Reachable }

// DriverSpec is that of the CSIDriver object of a kept binding. It is empty if there is no such object.
func (o *Objects) DriverSpec(ctx context.Context, name string) (storagev1.CSIDriverSpec, error) {
	driver, err := get[*storagev1.CSIDriver](ctx, o, reference{csiDrivers, "", name})
	if apierrors.IsNotFound(err) {
		return storagev1.CSIDriverSpec{}, nil
	} else if err != nil {
		return storagev1.CSIDriverSpec{}, err
	}
	return driver.Spec, nil
}

// KeptDriver is the CSIDriver object that some pod's volumes were last known to have, or nil. A driver may register
// before that pod is held.
func (o *Objects) KeptDriver(name string) *storagev1.CSIDriver {
	o.mu.Lock()
	defer o.mu.Unlock()
	var drivers []*storagev1.CSIDriver
	if e := o.entries[reference{csiDrivers, "", name}]; e != nil {
		drivers = ofType[*storagev1.CSIDriver](e.objects)
	}
	for _, kept := range o.past {
		drivers = append(drivers, kept.Drivers...)
	}
	if i := slices.IndexFunc(drivers, func(driver *storagev1.CSIDriver) bool { return driver.Name == name }); i >= 0 {
		return drivers[i]
	}
	return nil
}

// exportVolumes needs the lock.
func (o *Objects) exportVolumes(h *holder, kept *Kept) {
	kept.Bindings = h.bindings
	for ref := range boundReferences(h.bindings) {
		e := o.entries[ref]
		kept.Secrets = append(kept.Secrets, ofType[*v1.Secret](e.objects)...)
		kept.Drivers = append(kept.Drivers, ofType[*storagev1.CSIDriver](e.objects)...)
	}
}

// restoreVolumes needs the lock. It lets the watches of what the bindings refer to start from what was kept with them.
func (o *Objects) restoreVolumes(h *holder) {
	kept, _ := o.claim(volumesPrefix + string(h.uid))
	h.bindings = kept.Bindings
	offer := func(ref reference, content Kept) {
		if _, has := o.past[ref.String()]; !has && o.entries[ref] == nil {
			o.past[ref.String()] = content
		}
	}
	for _, secret := range kept.Secrets {
		offer(reference{secrets, secret.Namespace, secret.Name}, Kept{Secrets: []*v1.Secret{secret}})
	}
	for _, driver := range kept.Drivers {
		offer(reference{csiDrivers, "", driver.Name}, Kept{Drivers: []*storagev1.CSIDriver{driver}})
	}
}
