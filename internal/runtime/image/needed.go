package image

import (
	"context"
	"encoding/json"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri"
)

// needed gives the IDs and names of the images that a container uses or mounts, or that a live pod may yet start.
func (c *Collector) needed(ctx context.Context) (sets.Set[string], error) {
	needed := sets.New[string]()
	addName := func(given string) {
		if n, err := parseName(given); err == nil {
			needed.Insert(n.full, given)
		}
	}
	for _, view := range c.pods.All() {
		if !view.Active && !view.Provisional {
			continue
		}
		for _, marks := range view.Marks {
			needed.Insert(slices.Collect(maps.Values(marks.Images))...)
		}
		for container := range podspec.Containers(view.Pod) {
			addName(container.Image)
		}
		for _, volume := range view.Pod.Spec.Volumes {
			if volume.Image != nil {
				addName(volume.Image.Reference)
			}
		}
	}
	sandbox, err := c.sandboxImage(ctx)
	if err != nil {
		return nil, err
	}
	addName(sandbox)
	return needed, c.addContainers(ctx, needed)
}

func (c *Collector) addContainers(ctx context.Context, needed sets.Set[string]) error {
	list, err := c.runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
	if err != nil {
		return err
	}
	for _, container := range list.GetContainers() {
		needed.Insert(container.GetImageId(), container.GetImageRef(), container.GetImage().GetImage())
		view := c.pods.ByUID(types.UID(container.GetLabels()[kubelettypes.KubernetesPodUIDLabel]))
		if view != nil && !slices.ContainsFunc(view.Pod.Spec.Volumes, func(volume v1.Volume) bool { return volume.Image != nil }) {
			continue
		}
		reply, err := c.runtime.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: container.GetId()})
		if err != nil && cri.FaultOf(err) != cri.NotFound {
			return err
		}
		for _, mount := range reply.GetStatus().GetMounts() {
			needed.Insert(mount.GetImage().GetImage())
		}
	}
	return nil
}

// sandboxImage finds the image that older releases of containerd need but do not pin. It is empty for other runtimes.
func (c *Collector) sandboxImage(ctx context.Context) (string, error) {
	reply, err := c.runtime.Status(ctx, &runtimeapi.StatusRequest{Verbose: true})
	var settings struct {
		SandboxImage string `json:"sandboxImage"`
	}
	_ = json.Unmarshal([]byte(reply.GetInfo()["config"]), &settings) // the field is free-form
	return settings.SandboxImage, err
}
