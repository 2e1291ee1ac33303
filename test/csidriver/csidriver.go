// Package csidriver runs CSI drivers for a cluster test, inside the test's process. It also plays the programs that
// come with a driver: the registrar that announces it to the node, and the attacher.
package csidriver

import (
	"context"
	"fmt"
	"net"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"cleat/test/cluster"
)

// Service is a driver's node service, and the part of its controller that attaches.
type Service interface {
	csi.NodeServer
	ControllerPublishVolume(context.Context, *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error)
}

// Call is one call about a volume.
type Call struct {
	Method  string // such as NodeStageVolume
	Request interface{ GetVolumeId() string }
}

// Hook stands between the node and the driver. It decides whether and when to let the call proceed.
type Hook func(call Call, proceed func() error) error

// Driver is a running driver.
type Driver struct {
	registration.UnimplementedRegistrationServer
	Name string

	cluster *cluster.Cluster
	socket  string

	mu    sync.Mutex
	calls map[string][]Call
	hooks map[string]Hook
}

// Start creates the CSIDriver object, serves the driver on node1 until the test ends, and waits for its CSINode entry.
func Start(t *testing.T, c *cluster.Cluster, name string, spec storagev1.CSIDriverSpec, service Service) *Driver {
	t.Helper()
	d := &Driver{
		Name: name, cluster: c, socket: "/var/lib/kubelet/plugins_registry/" + name + ".sock",
		calls: map[string][]Call{}, hooks: map[string]Hook{},
	}
	_, err := c.Client.StorageV1().CSIDrivers().Create(t.Context(), &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec}, metav1.CreateOptions{})
	cluster.Must(t, err)
	cluster.Must(t, os.MkdirAll(c.Path(path.Dir(d.socket)), 0o750))
	listener, err := net.Listen("unix", c.Path(d.socket))
	cluster.Must(t, err)
	server := grpc.NewServer(grpc.UnaryInterceptor(d.intercept))
	csi.RegisterNodeServer(server, service)
	registration.RegisterRegistrationServer(server, d)
	var running sync.WaitGroup
	running.Go(func() { _ = server.Serve(listener) })
	running.Go(func() { d.attach(t.Context(), service) })
	t.Cleanup(func() {
		server.Stop()
		running.Wait()
	})
	cluster.Eventually(t, "the CSINode lists "+name, func() bool { return d.Entry(t) != nil })
	return d
}

// GetInfo is the registrar's.
func (d *Driver) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: d.Name, Endpoint: d.socket, SupportedVersions: []string{"1.0.0"}}, nil
}

// NotifyRegistrationStatus is the registrar's.
func (*Driver) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

// Entry is what the CSINode says of the driver, or nil.
func (d *Driver) Entry(t *testing.T) *storagev1.CSINodeDriver {
	node, _ := d.cluster.Client.StorageV1().CSINodes().Get(t.Context(), d.cluster.Name, metav1.GetOptions{})
	if i := slices.IndexFunc(node.Spec.Drivers, func(entry storagev1.CSINodeDriver) bool { return entry.Name == d.Name }); i >= 0 {
		return &node.Spec.Drivers[i]
	}
	return nil
}

func (d *Driver) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
	about, ok := request.(interface{ GetVolumeId() string })
	call := Call{Method: path.Base(info.FullMethod), Request: about}
	if !ok || call.Method == "NodeGetVolumeStats" {
		return handler(ctx, request)
	}
	d.mu.Lock()
	d.calls[about.GetVolumeId()] = append(d.calls[about.GetVolumeId()], call)
	hook := d.hooks[about.GetVolumeId()]
	d.mu.Unlock()
	if hook == nil {
		return handler(ctx, request)
	}
	err = hook(call, func() (err error) { reply, err = handler(ctx, request); return err })
	return reply, err
}

// SetHook puts a hook on the calls about one volume, or with nil takes it off.
func (d *Driver) SetHook(handle string, hook Hook) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.hooks[handle] = hook
}

// Calls lists the calls about a volume so far.
func (d *Driver) Calls(handle string) []Call {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.calls[handle])
}

// Story is Calls in a few words, such as "Stage Publish".
func (d *Driver) Story(handle string) string {
	var words []string
	for _, call := range d.Calls(handle) {
		words = append(words, strings.TrimSuffix(strings.TrimPrefix(call.Method, "Node"), "Volume"))
	}
	return strings.Join(words, " ")
}

// attach answers the driver's VolumeAttachments. They have no finalizer, so detaching needs no answer.
func (d *Driver) attach(ctx context.Context, service Service) {
	api := d.cluster.Client.StorageV1().VolumeAttachments()
	for ctx.Err() == nil {
		watch, err := api.Watch(ctx, metav1.ListOptions{})
		if err != nil {
			return
		}
		for event := range watch.ResultChan() {
			a, ok := event.Object.(*storagev1.VolumeAttachment)
			if !ok || a.Spec.Attacher != d.Name || a.Status.Attached || a.Status.AttachError != nil {
				continue
			}
			pv, err := d.cluster.Client.CoreV1().PersistentVolumes().Get(ctx, *a.Spec.Source.PersistentVolumeName, metav1.GetOptions{})
			if err != nil {
				continue
			}
			request := &csi.ControllerPublishVolumeRequest{NodeId: d.Name, VolumeCapability: &csi.VolumeCapability{}}
			if pv.Spec.CSI != nil {
				request.VolumeId = pv.Spec.CSI.VolumeHandle
			}
			reply, err := service.ControllerPublishVolume(ctx, request)
			a.Status.Attached, a.Status.AttachmentMetadata = err == nil, reply.GetPublishContext()
			if err != nil {
				a.Status.AttachError = &storagev1.VolumeError{Message: err.Error(), ErrorCode: new(int32(status.Code(err)))}
			}
			_, _ = api.UpdateStatus(ctx, a, metav1.UpdateOptions{}) // a conflict comes with another event
		}
	}
}

// Source is a PersistentVolume's way to one of the driver's volumes.
func (d *Driver) Source(handle string) v1.PersistentVolumeSource {
	return v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: d.Name, VolumeHandle: handle, FSType: "ext4"}}
}

// InUse reports whether a Node lists the volume in volumesInUse.
func (d *Driver) InUse(node *v1.Node, handle string) bool {
	return slices.Contains(node.Status.VolumesInUse, v1.UniqueVolumeName(fmt.Sprintf("kubernetes.io/csi/%s^%s", d.Name, handle)))
}

// Volume creates a PersistentVolume of 1 GiB, in a storage class of its own name, and waits until it can be claimed.
func Volume(t *testing.T, c *cluster.Cluster, name string, source v1.PersistentVolumeSource, edits ...func(*v1.PersistentVolume)) v1.PersistentVolumeClaimSpec {
	t.Helper()
	pv := &v1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1.PersistentVolumeSpec{
		PersistentVolumeSource: source, StorageClassName: name, AccessModes: []v1.PersistentVolumeAccessMode{v1.ReadWriteOnce},
		Capacity: v1.ResourceList{v1.ResourceStorage: resource.MustParse("1Gi")},
	}}
	if source.Local != nil {
		pv.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchExpressions: []v1.NodeSelectorRequirement{{Key: v1.LabelHostname, Operator: v1.NodeSelectorOpIn, Values: []string{c.Name}}},
		}}}}
	}
	for _, edit := range edits {
		edit(pv)
	}
	api := c.Client.CoreV1().PersistentVolumes()
	_, err := api.Create(t.Context(), pv, metav1.CreateOptions{})
	cluster.Must(t, err)
	cluster.Eventually(t, "volume "+name+" is available", func() bool {
		now, err := api.Get(t.Context(), name, metav1.GetOptions{})
		return err == nil && now.Status.Phase == v1.VolumeAvailable
	})
	return v1.PersistentVolumeClaimSpec{
		StorageClassName: &name, AccessModes: pv.Spec.AccessModes, VolumeMode: pv.Spec.VolumeMode,
		Resources: v1.VolumeResourceRequirements{Requests: pv.Spec.Capacity},
	}
}

// Claim is Volume with a bound claim of the same name. It returns the source for a pod.
func Claim(t *testing.T, c *cluster.Cluster, name string, source v1.PersistentVolumeSource, edits ...func(*v1.PersistentVolume)) v1.VolumeSource {
	t.Helper()
	api := c.Client.CoreV1().PersistentVolumeClaims(metav1.NamespaceDefault)
	_, err := api.Create(t.Context(), &v1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: Volume(t, c, name, source, edits...)}, metav1.CreateOptions{})
	cluster.Must(t, err)
	cluster.Eventually(t, "claim "+name+" is bound", func() bool {
		now, err := api.Get(t.Context(), name, metav1.GetOptions{})
		return err == nil && now.Status.Phase == v1.ClaimBound
	})
	return v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
}
