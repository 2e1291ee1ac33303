// Package handover lets cleat and the upstream kubelet take turns on one node. Nearly all that they share is in the
// runtime and in pods' folders; what is left is to never run at once, and upstream's record of pods' resources.
package handover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/store"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// Upstream's checkpoints of what it has promised each container, and of what it has told the runtime.
const (
	allocatedFile = "allocated_pods_state"
	actuatedFile  = "actuated_pods_state"
)

// Options say where the other agent would be.
type Options struct {
	Root string
	// These are of the kubelet API.
	EnableServer bool
	Address      string
	Port         int32
}

// Take fails if another agent runs here. Otherwise it removes the checkpoints that are about to go stale, so that
// even after a crash upstream finds none, which it can cope with, rather than wrong ones, which restart containers.
func Take(ctx context.Context, options Options) error {
	if options.EnableServer {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(options.Address, strconv.Itoa(int(options.Port))))
		if errors.Is(err, syscall.EADDRINUSE) {
			return fmt.Errorf("port %d is taken, so a kubelet or another cleat probably runs here: stop it first", options.Port)
		} else if err == nil {
			_ = listener.Close()
		}
	}
	for _, name := range []string{allocatedFile, actuatedFile} {
		if err := os.Remove(filepath.Join(options.Root, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

type podResources struct {
	ContainerResources map[string]v1.ResourceRequirements
	PodLevelResources  *v1.ResourceRequirements
}

// Leave writes the checkpoints, once the agent has stopped acting. Without them a 1.34 kubelet takes every container
// to be in need of a resize, and any kubelet takes a resize that is still waiting for room to be granted.
func Leave(root string, pods podview.Lister) error {
	allocated, actuated := map[types.UID]podResources{}, map[types.UID]podResources{}
	for _, view := range pods.All() {
		pod := view.Pod
		// Static pods are never resized. A pod without a version is only a sketch made from the runtime's labels.
		if view.Active && !podspec.IsStatic(pod) && pod.ResourceVersion != "" {
			allocated[pod.UID], actuated[pod.UID] = resourcesOf(pod, false), resourcesOf(pod, resizing(pod))
		}
	}
	if len(allocated) == 0 {
		return nil
	}
	return errors.Join(
		writeCheckpoint(filepath.Join(root, allocatedFile), allocated),
		writeCheckpoint(filepath.Join(root, actuatedFile), actuated))
}

func resizing(pod *v1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.PodResizeInProgress })
}

// resourcesOf gives what the node allocated or, with fromStatus, what is in force.
func resourcesOf(pod *v1.Pod, fromStatus bool) podResources {
	entry := podResources{ContainerResources: map[string]v1.ResourceRequirements{}, PodLevelResources: pod.Spec.Resources}
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Ephemeral {
			entry.ContainerResources[c.Name] = c.Resources
		}
	}
	if !fromStatus {
		return entry
	}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if status.Resources != nil {
			entry.ContainerResources[status.Name] = *status.Resources
		}
	}
	if pod.Spec.Resources != nil && pod.Status.Resources != nil {
		entry.PodLevelResources = pod.Status.Resources
	}
	return entry
}

func writeCheckpoint(path string, entries map[types.UID]podResources) error {
	data, err := json.Marshal(map[string]map[types.UID]podResources{"entries": entries})
	if err != nil {
		return err
	}
	sum := fnv.New32a()
	_, _ = fmt.Fprintf(sum, "(string)%s", data)
	content, err := json.Marshal(struct {
		Data     string `json:"data"`
		Checksum uint32 `json:"checksum"`
	}{string(data), sum.Sum32()})
	if err != nil {
		return err
	}
	return store.WriteFile(path, content, 0o600)
}
