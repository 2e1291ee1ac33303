package sim

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/staging"
)

// nodeVolumes is one version of the Node's two lists.
type nodeVolumes struct {
	version         int // from 1
	inUse, attached []v1.UniqueVolumeName
}

// attachment is a VolumeAttachment, and the disk behind it.
type attachment struct {
	serial             int // goes into the publish context
	attached, deleting bool
	failed             bool
}

func uniqueName(handle string) v1.UniqueVolumeName {
	return v1.UniqueVolumeName(staging.CSIPrefix + driverName + "^" + handle)
}

func (s *storage) attaches() bool { return *s.spec.AttachRequired }

// editNode changes the Node, which the agent's watch and the controller hear of in their own time.
func (s *storage) editNode(edit func(*nodeVolumes)) {
	w := s.w
	edit(&s.node)
	s.node.version++
	w.note("api", "has the Node use %v, with %v attached", s.node.inUse, s.node.attached)
	s.checkMounts()
	s.wakeController()
	if a, seen := w.agent, s.node; a != nil {
		stalled := max(w.until[watchStalls], w.until[apiOutage]) - w.Elapsed()
		w.After(max(stalled, w.Between(0, 50*time.Millisecond)), func() { nodePort{a}.saw(seen) })
	}
}

func (s *storage) wakeController() {
	if s.inPlay && s.attaches() {
		s.w.After(s.w.Between(0, 500*time.Millisecond), s.control)
	}
}

// control is the attach and detach controller. It detaches what no pod needs and the Node does not use.
func (s *storage) control() {
	w := s.w
	for _, handle := range claimNames {
		name, a := uniqueName(handle), s.attachments[handle]
		needed := slices.ContainsFunc(w.api.List(), func(pod *v1.Pod) bool {
			return podspec.Volume(pod, handle) != nil && !podspec.IsTerminal(pod.Status.Phase)
		})
		switch {
		case a == nil && needed:
			s.attach(handle)
		case a == nil || needed || a.deleting || slices.Contains(s.node.inUse, name):
		default:
			a.deleting = true
			s.editNode(func(node *nodeVolumes) {
				node.attached = slices.DeleteFunc(slices.Clone(node.attached), func(other v1.UniqueVolumeName) bool { return other == name })
			})
			w.After(w.delay(), func() {
				delete(s.attachments, handle)
				w.note("csi", "detaches %s", handle)
				s.checkMounts()
				s.wakeController()
			})
		}
	}
}

func (s *storage) attach(handle string) {
	w := s.w
	s.serials++
	a := &attachment{serial: s.serials}
	s.attachments[handle] = a
	var try func()
	try = func() {
		if a.deleting {
			return
		}
		if a.failed = w.strikes(callFails) || w.holds(driverRefuses); a.failed {
			w.After(w.Between(time.Second, 10*time.Second), try)
			return
		}
		a.attached = true
		s.editNode(func(node *nodeVolumes) { node.attached = append(slices.Clone(node.attached), uniqueName(handle)) })
	}
	w.After(w.delay(), try)
}

func (a *attachment) publishContext() map[string]string {
	return map[string]string{"serial": strconv.Itoa(a.serial)}
}

// nodePort stands in for the node manager, which has goroutines of its own.
type nodePort struct{ *agent }

func (nodePort) Current() *v1.Node { return &v1.Node{} }

func (n nodePort) Volumes() staging.Node {
	stored := n.storage.stored
	reported := slices.DeleteFunc(slices.Clone(stored.inUse), func(name v1.UniqueVolumeName) bool { return !slices.Contains(n.storage.reported, name) })
	return staging.Node{Known: stored.version > 0, InUse: stored.inUse, Attached: stored.attached, Reported: reported}
}

func (n nodePort) saw(node nodeVolumes) {
	if node.version > n.storage.stored.version {
		n.storage.stored = node
		n.storage.Wake()
	}
}

func (n nodePort) list() {
	if n.w.holds(apiOutage) {
		n.w.After(time.Second, n.list)
		return
	}
	n.saw(n.w.storage.node)
}

func (n nodePort) SetVolumesInUse(names []v1.UniqueVolumeName) {
	own := n.storage
	if own.desired = names; own.writing || slices.Equal(names, own.reported) && slices.Equal(names, own.stored.inUse) {
		return
	}
	own.writing = true
	n.Go(func() {
		for !n.write() && n.pause(n.Context, n.w.Between(0, time.Second)) == nil {
		}
		own.writing = false
	})
}

// write reports whether the server has the latest list. Names that it drops stop counting as reported at once.
func (n nodePort) write() bool {
	w, own, names := n.w, n.storage, n.storage.desired
	own.reported = slices.DeleteFunc(slices.Clone(own.reported), func(name v1.UniqueVolumeName) bool { return !slices.Contains(names, name) })
	var reply nodeVolumes
	err := storageAPI(n).request(n.Context, true, func() error {
		w.effects++
		w.storage.editNode(func(node *nodeVolumes) { node.inUse = names })
		reply = w.storage.node
		return nil
	})
	if err != nil {
		return false
	}
	own.reported = names
	n.saw(reply)
	own.Wake()
	return slices.Equal(names, own.desired)
}

// storageAPI serves the claims. Each is bound to the PersistentVolume of its name, which is its handle too.
type storageAPI struct{ *agent }

func (s storageAPI) request(ctx context.Context, changes bool, serve func() error) error {
	return s.send(ctx, call{changes: changes}, func() error {
		if s.w.holds(apiOutage) {
			return errTimeout
		}
		return serve()
	})
}

func (s storageAPI) Claim(ctx context.Context, _, name string) (*v1.PersistentVolumeClaim, error) {
	return &v1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(name)},
		Spec:       v1.PersistentVolumeClaimSpec{VolumeName: name}, Status: v1.PersistentVolumeClaimStatus{Phase: v1.ClaimBound},
	}, s.request(ctx, false, func() error { return nil })
}

func (s storageAPI) PersistentVolume(ctx context.Context, name string) (*v1.PersistentVolume, error) {
	pv := &v1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1.PersistentVolumeSpec{
		ClaimRef: &v1.ObjectReference{UID: types.UID(name)}, AccessModes: []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
	}}
	pv.Spec.CSI = &v1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: name}
	switch name {
	case exclusiveClaim:
		pv.Spec.AccessModes[0] = v1.ReadWriteOncePod
	case blockClaim:
		pv.Spec.VolumeMode = new(v1.PersistentVolumeBlock)
	}
	return pv, s.request(ctx, false, func() error { return nil })
}

func (s storageAPI) Attachment(ctx context.Context, name string) (*storagev1.VolumeAttachment, error) {
	object := &storagev1.VolumeAttachment{}
	return object, s.request(ctx, false, func() error {
		attachments := s.w.storage.attachments
		for _, handle := range slices.Sorted(maps.Keys(attachments)) {
			if (staging.Volume{Driver: driverName, Handle: handle}).AttachmentName(nodeName) != name {
				continue
			}
			a := attachments[handle]
			if object.Status.Attached, object.Status.AttachmentMetadata = a.attached, a.publishContext(); a.failed {
				object.Status.AttachError = &storagev1.VolumeError{Message: "no slot"}
			}
			if a.deleting {
				object.DeletionTimestamp = &metav1.Time{}
			}
			return nil
		}
		return apierrors.NewNotFound(storagev1.Resource("volumeattachments"), name)
	})
}

func (storageAPI) PatchClaimStatus(context.Context, string, string, []byte) (*v1.PersistentVolumeClaim, error) {
	return nil, apierrors.NewMethodNotSupported(v1.Resource("persistentvolumeclaims"), "patch") // the driver expands nothing
}
