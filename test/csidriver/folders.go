package csidriver

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"cleat/test/cluster"
)

// Overflow is the handle of a volume that Folders has no room to attach.
const Overflow = "overflow"

// Folders is a driver that makes real mounts: of a folder on the node or, for a block volume, of the device that
// the attribute "device" names. It fails the test when the node calls it out of order.
type Folders struct {
	csi.UnimplementedNodeServer
	*Driver

	t        *testing.T
	attaches bool

	// What quirks set.
	topology      *csi.Topology
	beforePublish func(*csi.NodePublishVolumeRequest) (done bool, err error)
	beforeUnstage func() error

	mu        sync.Mutex
	published map[string]string // handles, by target
}

// StartFolders starts a Folders driver.
func StartFolders(t *testing.T, c *cluster.Cluster, name string, spec storagev1.CSIDriverSpec, quirks ...Quirk) *Folders {
	t.Helper()
	f := &Folders{t: t, attaches: ptr.Deref(spec.AttachRequired, true), published: map[string]string{}}
	for _, quirk := range quirks {
		quirk(f)
	}
	f.Driver = Start(t, c, name, spec, f)
	return f
}

// Data is the folder, on the node, that holds a volume's files.
func (f *Folders) Data(handle string) string { return filepath.Join("/run/disks", f.Name, handle) }

// NodeGetInfo gives a limit, so that the CSINode has one.
func (f *Folders) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: "folders", MaxVolumesPerNode: 100, AccessibleTopology: f.topology}, nil
}

// NodeGetCapabilities says that it stages.
func (*Folders) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{Capabilities: []*csi.NodeServiceCapability{{Type: &csi.NodeServiceCapability_Rpc{
		Rpc: &csi.NodeServiceCapability_RPC{Type: csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME},
	}}}}, nil
}

// ControllerPublishVolume attaches every volume but Overflow.
func (*Folders) ControllerPublishVolume(_ context.Context, r *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error) {
	if r.VolumeId == Overflow {
		return nil, status.Error(codes.ResourceExhausted, "no free slot")
	}
	return &csi.ControllerPublishVolumeResponse{PublishContext: map[string]string{"slot": "7"}}, nil
}

// checkInUse is what keeps a disk from being detached while it is mounted.
func (f *Folders) checkInUse(step, handle string) {
	node, err := f.cluster.Client.CoreV1().Nodes().Get(f.t.Context(), f.cluster.Name, metav1.GetOptions{})
	if err != nil || !f.attaches {
		return
	}
	attached := slices.ContainsFunc(node.Status.VolumesAttached, func(a v1.AttachedVolume) bool { return strings.HasSuffix(string(a.Name), f.Name+"^"+handle) })
	if !f.InUse(node, handle) || !attached {
		f.t.Errorf("%s of %s while in use is %t and attached is %t", step, handle, f.InUse(node, handle), attached)
	}
}

// Mounted reports whether the node has a mount at the path.
func (f *Folders) Mounted(path string) bool {
	table, _ := os.ReadFile(f.cluster.Path("/proc/1/mountinfo"))
	return strings.Contains(string(table), " "+path+" ")
}

func (f *Folders) bind(source, target string) (err error) {
	if !f.Mounted(target) {
		_, err = f.cluster.Try(nil, "mount", "--bind", source, target)
	}
	return err
}

func (f *Folders) unbind(target string) (err error) {
	if f.Mounted(target) {
		_, err = f.cluster.Try(nil, "umount", target)
	}
	return err
}

// NodeStageVolume mounts the volume's folder.
func (f *Folders) NodeStageVolume(_ context.Context, r *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.checkInUse("staging", r.VolumeId); f.attaches && r.PublishContext["slot"] != "7" {
		f.t.Errorf("staging of %s has the publish context %v", r.VolumeId, r.PublishContext)
	}
	return &csi.NodeStageVolumeResponse{}, errors.Join(os.MkdirAll(f.cluster.Path(f.Data(r.VolumeId)), 0o755), f.bind(f.Data(r.VolumeId), r.StagingTargetPath))
}

// NodePublishVolume mounts what was staged or, for an inline volume, a new folder.
func (f *Folders) NodePublishVolume(_ context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.beforePublish != nil {
		if done, err := f.beforePublish(r); done || err != nil {
			return &csi.NodePublishVolumeResponse{}, err
		}
	}
	source := r.StagingTargetPath
	if source == "" {
		source = f.Data(r.VolumeId)
	} else if f.checkInUse("publishing", r.VolumeId); !f.Mounted(source) {
		f.t.Errorf("publishing of %s, which is not staged", r.VolumeId)
	}
	err := os.MkdirAll(f.cluster.Path(source), 0o755)
	switch {
	case f.Mounted(r.TargetPath):
	case r.VolumeCapability.GetBlock() != nil:
		source, err = r.VolumeContext["device"], os.WriteFile(f.cluster.Path(r.TargetPath), nil, 0o600)
	default:
		if err = os.Mkdir(f.cluster.Path(r.TargetPath), 0o750); os.IsExist(err) {
			err = nil
		}
	}
	f.published[r.TargetPath] = r.VolumeId
	return &csi.NodePublishVolumeResponse{}, errors.Join(err, f.bind(source, r.TargetPath))
}

// NodeUnpublishVolume removes the pod's mount and its mount point.
func (f *Folders) NodeUnpublishVolume(_ context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.unbind(r.TargetPath); err != nil {
		return nil, err
	}
	delete(f.published, r.TargetPath)
	_ = os.Remove(f.cluster.Path(r.TargetPath))
	return &csi.NodeUnpublishVolumeResponse{}, nil
}

// NodeUnstageVolume removes the shared mount.
func (f *Folders) NodeUnstageVolume(_ context.Context, r *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for target, handle := range f.published {
		if handle == r.VolumeId {
			f.t.Errorf("unstaging of %s, which is published at %s", handle, target)
		}
	}
	if f.Mounted(r.StagingTargetPath) {
		f.checkInUse("unstaging", r.VolumeId)
	}
	if f.beforeUnstage != nil {
		if err := f.beforeUnstage(); err != nil {
			return nil, err
		}
	}
	return &csi.NodeUnstageVolumeResponse{}, f.unbind(r.StagingTargetPath)
}
