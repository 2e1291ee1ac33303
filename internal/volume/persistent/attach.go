package persistent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/pod/podspec"
	"cleat/internal/volume/csi"
)

// ReasonAttachLimit rejects a pod whose volume the node has no room to attach.
const ReasonAttachLimit = "VolumeAttachmentLimitExceeded"

// takeOverList waits for the Node, and keeps in its volumesInUse what the disk shows. Since a volume is listed
// before it is mounted, one that the Node lacks needs no attaching.
func (m *Manager) takeOverList() {
	var node *v1.Node
	for {
		changed := m.Node.Changed()
		if node = m.Node.Current(); node.UID != "" {
			break
		}
		select {
		case <-changed:
		case <-m.life.Done():
			return
		}
	}
	m.mu.Lock()
	for _, uses := range m.pods {
		for _, u := range uses {
			u.listed = slices.Contains(node.Status.VolumesInUse, u.id)
		}
	}
	close(m.nodeKnown)
	m.mu.Unlock()
	m.sendList()
	if m.sweep {
		m.end("")
	}
}

// list has the use keep its volume in volumesInUse, or no longer.
func (m *Manager) list(u *use, listed bool) {
	m.mu.Lock()
	changes := u.listed != listed
	u.listed = listed
	m.mu.Unlock()
	if changes {
		m.sendList()
	}
}

func (m *Manager) sendList() {
	m.listing.Lock()
	defer m.listing.Unlock()
	var names []v1.UniqueVolumeName
	m.mu.Lock()
	for _, uses := range m.pods {
		for _, u := range uses {
			if u.listed {
				names = append(names, u.id)
			}
		}
	}
	m.mu.Unlock()
	m.Node.SetVolumesInUse(names)
}

func (m *Manager) attachmentName(who identity) string {
	return "csi-" + digest(who.handle+who.driver+m.NodeName)
}

// awaitAttachment returns what the driver's controller passes to its node.
//
// The order matters. The controller takes a volume out of volumesAttached before it detaches it, and does not detach
// one that is in volumesInUse. So a volume that is seen attached after it was listed stays attached.
func (m *Manager) awaitAttachment(ctx context.Context, u *use, driver *csi.Driver) (map[string]string, error) {
	m.begin(u, "waiting for the Node to list the volume as in use")
	select {
	case <-m.nodeKnown:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	m.list(u, true)
	if err := m.Node.AwaitVolumeInUse(ctx, u.id); err != nil {
		return nil, err
	}

	m.begin(u, "waiting for CSI driver %s to attach the volume (VolumeAttachment %s)", u.driver, m.attachmentName(u.identity))
	// The Node is watched. The VolumeAttachment may not be, and is only read meanwhile to learn of errors.
	look := time.After(sched.Jitter(2 * time.Second))
	for looks := 1; ; {
		changed := m.Node.Changed()
		if slices.ContainsFunc(m.Node.Current().Status.VolumesAttached, func(a v1.AttachedVolume) bool { return a.Name == u.id }) {
			return m.attachment(ctx, u, driver)
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-changed:
		case <-look:
			_, err := m.attachment(ctx, u, driver)
			if _, final := errors.AsType[*podspec.Problem](err); final || errors.Is(err, errAttach) {
				return nil, err
			}
			// Drivers are often installed together with the object that says that they need no attaching.
			if now, err := m.Drivers.Get(ctx, u.driver); err == nil && !needsAttaching(now) {
				m.list(u, false)
				return nil, nil
			}
			looks++
			look = time.After(sched.Jitter(retry.Delay(looks, 2*time.Second, 15*time.Second)))
		}
	}
}

func needsAttaching(driver *csi.Driver) bool { return ptr.Deref(driver.Spec.AttachRequired, true) }

var errAttach = errors.New("cannot attach the volume")

func (m *Manager) attachment(ctx context.Context, u *use, driver *csi.Driver) (map[string]string, error) {
	name, attachment := m.attachmentName(u.identity), &storagev1.VolumeAttachment{}
	if err := get(ctx, m.Client.Storage().Get().Resource("volumeattachments").Name(name), attachment); err != nil {
		return nil, fmt.Errorf("getting VolumeAttachment %s: %w", name, err)
	}
	switch failure := attachment.Status.AttachError; {
	case attachment.DeletionTimestamp != nil:
		return nil, fmt.Errorf("VolumeAttachment %s is being deleted", name)
	case attachment.Status.Attached:
		return attachment.Status.AttachmentMetadata, nil
	case failure == nil:
		return nil, fmt.Errorf("CSI driver %s has not attached the volume yet (VolumeAttachment %s)", u.driver, name)
	case ptr.Deref(failure.ErrorCode, 0) == int32(codes.ResourceExhausted) && driver.Spec.NodeAllocatableUpdatePeriodSeconds != nil:
		// The scheduler went by an old limit. With the new one, the pod's successor goes elsewhere.
		if err := driver.RefreshLimit(ctx); err != nil {
			return nil, err
		}
		return nil, &podspec.Problem{
			Reason: ReasonAttachLimit, Final: true,
			Message: fmt.Sprintf("CSI driver %s cannot attach more volumes to this node: %s", u.driver, failure.Message),
		}
	default:
		return nil, fmt.Errorf("CSI driver %s %w: %s", u.driver, errAttach, failure.Message)
	}
}
