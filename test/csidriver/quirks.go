package csidriver

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Quirk makes Folders behave as some real driver does.
type Quirk func(*Folders)

// SecretsStore is secrets-store-csi-driver with rotation on. It takes a target folder under two minutes old for
// one that it has just filled, and leaves the folder behind when its provider fails.
func SecretsStore(providerUp *atomic.Bool) Quirk {
	return func(f *Folders) {
		f.beforePublish = func(r *csi.NodePublishVolumeRequest) (done bool, err error) {
			target := f.cluster.Path(r.TargetPath)
			if info, err := os.Stat(target); err == nil && time.Since(info.ModTime()) < 2*time.Minute {
				return true, nil
			}
			if err := os.MkdirAll(target, 0o750); err != nil || providerUp.Load() {
				return false, err
			}
			return false, status.Error(codes.Unknown, "the provider does not answer")
		}
	}
}

// AzureDisk is azuredisk-csi-driver on a node without a zone: it reports its topology key with an empty value.
func AzureDisk(key string) Quirk {
	return func(f *Folders) { f.topology = &csi.Topology{Segments: map[string]string{key: ""}} }
}

// MetaFuse is meta-fuse-csi-plugin, which cannot publish before one of the pod's emptyDirs exists. It needs podInfoOnMount.
func MetaFuse(emptyDir string) Quirk {
	return func(f *Folders) {
		f.beforePublish = func(r *csi.NodePublishVolumeRequest) (done bool, err error) {
			pod := r.VolumeContext["csi.storage.k8s.io/pod.uid"]
			if _, err := os.Stat(f.cluster.Path(filepath.Join("/var/lib/kubelet/pods", pod, "volumes/kubernetes.io~empty-dir", emptyDir))); err != nil {
				return false, status.Errorf(codes.Internal, "the pod has no emptyDir %s", emptyDir)
			}
			return false, nil
		}
	}
}

// PersistentDisk is the GCE PD driver, which refuses to unstage for as long as a device is busy.
func PersistentDisk(busy *atomic.Bool) Quirk {
	return func(f *Folders) {
		f.beforeUnstage = func() error {
			if busy.Load() {
				return status.Error(codes.Internal, "the device is still in use")
			}
			return nil
		}
	}
}
