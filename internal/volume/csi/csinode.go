package csi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	kubeletapis "k8s.io/kubelet/pkg/apis"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/kube"
)

const (
	nodeIDAnnotation = "csi.volume.kubernetes.io/nodeid"
	// migratedKinds tells controllers which in-tree kinds of volume this node hands to their CSI drivers.
	migratedKinds = "kubernetes.io/aws-ebs,kubernetes.io/azure-disk,kubernetes.io/azure-file,kubernetes.io/cinder," +
		"kubernetes.io/gce-pd,kubernetes.io/portworx-volume,kubernetes.io/vsphere-volume"
	maxNodeID = 256

	requestTimeout        = 30 * time.Second
	firstRetry, lastRetry = 50 * time.Millisecond, 30 * time.Second
)

// entries holds what the CSINode must say of each driver: nil for one that has left. Drivers that this run
// of the agent has not met keep their entries, since they may be about to register again.
type entries map[string]*storagev1.CSINodeDriver

// describe asks a driver about this node.
func (d *Drivers) describe(ctx context.Context, in *instance) error {
	info, err := call(ctx, in.name, "NodeGetInfo", in.service.NodeGetInfo, &csipb.NodeGetInfoRequest{})
	if err != nil {
		return err
	}
	if id := info.GetNodeId(); id == "" || len(id) > maxNodeID {
		return fmt.Errorf("CSI driver %s must give a node ID of 1 to %d bytes", in.name, maxNodeID)
	}
	topology := info.GetAccessibleTopology().GetSegments()
	if err := checkTopology(topology, d.node.Current().Labels); err != nil {
		return fmt.Errorf("CSI driver %s: %w", in.name, err)
	}
	entry := storagev1.CSINodeDriver{Name: in.name, NodeID: info.GetNodeId(), TopologyKeys: slices.Sorted(maps.Keys(topology))}
	if limit := info.GetMaxVolumesPerNode(); limit > 0 {
		entry.Allocatable = &storagev1.VolumeNodeResources{Count: new(int32(min(limit, math.MaxInt32)))}
	}
	d.node.SetMetadata(topology, nil)
	d.edit(func() { in.entry = entry })
	return nil
}

// checkTopology refuses labels that would make the API server refuse every later write of the Node.
func checkTopology(topology, labels map[string]string) error {
	for key, value := range topology {
		domain, _, prefixed := strings.Cut("."+key, "/")
		reserved := prefixed && (strings.HasSuffix(domain, ".kubernetes.io") || strings.HasSuffix(domain, ".k8s.io"))
		switch old, labelled := labels[key]; {
		case len(validation.IsQualifiedName(key))+len(validation.IsValidLabelValue(value)) > 0:
			return fmt.Errorf("topology %.80q=%.80q is not a valid label", key, value)
		case labelled && old != value:
			return fmt.Errorf("topology %s=%s collides with the node's label, which is %q", key, value, old)
		case reserved && !labelled && !kubeletapis.IsKubeletLabel(key):
			return fmt.Errorf("topology key %s is a label that a node may not set", key)
		}
	}
	return nil
}

func (d *Drivers) entries() (entries, <-chan struct{}) {
	d.mu.Lock()
	defer d.mu.Unlock()
	want := entries{}
	for name, instances := range d.instances {
		if want[name] = nil; len(instances) > 0 {
			want[name] = new(instances[len(instances)-1].entry)
		}
	}
	return want, d.changed
}

// KeepCSINode keeps the CSINode object, and the Node's annotation of driver IDs, in line with the drivers.
func (d *Drivers) KeepCSINode(ctx context.Context, client *kube.Client) {
	var written entries
	var writtenFor types.UID
	for failures := 0; ctx.Err() == nil; {
		nodeChanged := d.node.Changed()
		want, driversChanged := d.entries()
		if uid := d.node.Current().UID; uid != "" && (uid != writtenFor || !maps.EqualFunc(want, written, sameEntry)) {
			if err := d.write(ctx, client, uid, want); err != nil {
				if failures++; failures%10 == 0 {
					slog.Warn("Cannot write the CSINode object", "error", err)
				}
				sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, firstRetry, lastRetry)))
				continue
			}
			failures, written, writtenFor = 0, want, uid
		}
		select {
		case <-ctx.Done():
		case <-nodeChanged:
		case <-driversChanged:
		}
	}
}

func sameEntry(a, b *storagev1.CSINodeDriver) bool { return equality.Semantic.DeepEqual(a, b) }

var errAgain = errors.New("the CSINode object needs another write")

func (d *Drivers) write(ctx context.Context, client *kube.Client, node types.UID, want entries) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	const resource = "csinodes"
	api, have := client.Storage(), &storagev1.CSINode{}
	request := api.Put().Name(d.nodeName)
	switch err := api.Get().Resource(resource).Name(d.nodeName).Do(ctx).Into(have); {
	case apierrors.IsNotFound(err):
		have, request = &storagev1.CSINode{}, api.Post()
		have.Name = d.nodeName
		have.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: d.nodeName, UID: node}}
	case err != nil:
		return err
	case !slices.ContainsFunc(have.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.UID == node }):
		// It is an earlier Node's, and the garbage collector is about to take it.
		return errors.Join(api.Delete().Resource(resource).Name(d.nodeName).Do(ctx).Error(), errAgain)
	}

	next := have.DeepCopy()
	metav1.SetMetaDataAnnotation(&next.ObjectMeta, v1.MigratedPluginsAnnotationKey, migratedKinds)
	var complete bool
	if next.Spec.Drivers, complete = merge(have.Spec.Drivers, want); !equality.Semantic.DeepEqual(have, next) {
		if err := request.Resource(resource).Body(next).Do(ctx).Error(); err != nil {
			return err
		}
	}
	if !complete {
		return errAgain
	}
	d.node.SetMetadata(nil, map[string]string{nodeIDAnnotation: nodeIDs(next.Spec.Drivers)})
	return nil
}

// merge returns the next list to write. An entry's ID and keys cannot be changed, only dropped and added later.
func merge(have []storagev1.CSINodeDriver, want entries) (next []storagev1.CSINodeDriver, complete bool) {
	complete, missing := true, maps.Clone(want)
	for _, old := range have {
		entry, met := want[old.Name]
		delete(missing, old.Name)
		switch {
		case !met:
			next = append(next, old)
		case entry == nil:
		case entry.NodeID == old.NodeID && slices.Equal(entry.TopologyKeys, old.TopologyKeys):
			next = append(next, *entry)
		default:
			complete = false
		}
	}
	for _, name := range slices.Sorted(maps.Keys(missing)) {
		if want[name] != nil {
			next = append(next, *want[name])
		}
	}
	return next, complete
}

func nodeIDs(drivers []storagev1.CSINodeDriver) string {
	if len(drivers) == 0 {
		return ""
	}
	ids := map[string]string{}
	for _, driver := range drivers {
		ids[driver.Name] = driver.NodeID
	}
	text, _ := json.Marshal(ids) //nolint:errchkjson // strings always encode
	return string(text)
}
