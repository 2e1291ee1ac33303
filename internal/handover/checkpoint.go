package handover

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/store"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// Upstream's checkpoints of what it has promised each container, and of what it has told the runtime.
const (
	allocatedFile = "allocated_pods_state"
	actuatedFile  = "actuated_pods_state"
)

type envelope struct {
	Data     string `json:"data"` // a payload
	Checksum uint32 `json:"checksum"`
}

type payload struct {
	Entries entries `json:"entries"`
}

type entries map[types.UID]podResources

// podResources is replaced, never changed.
type podResources struct {
	ContainerResources map[string]v1.ResourceRequirements
	PodLevelResources  *v1.ResourceRequirements
}

func resourcesOf(pod *v1.Pod) podResources {
	entry := podResources{ContainerResources: map[string]v1.ResourceRequirements{}, PodLevelResources: pod.Spec.Resources}
	for c, role := range podspec.Containers(pod) {
		if role != podspec.Ephemeral {
			entry.ContainerResources[c.Name] = c.Resources
		}
	}
	return entry
}

// with takes the amounts from an allocation, which does not know of claims.
func (r podResources) with(allocation *plan.Allocation) podResources {
	next := podResources{ContainerResources: map[string]v1.ResourceRequirements{}, PodLevelResources: allocation.Pod}
	for name, resources := range r.ContainerResources {
		resources.Requests, resources.Limits = allocation.Containers[name].Requests, allocation.Containers[name].Limits
		next.ContainerResources[name] = resources
	}
	return next
}

func (r podResources) equal(other podResources) bool {
	same := func(a, b v1.ResourceRequirements) bool {
		sameAmounts := maps.EqualFunc(a.Requests, b.Requests, resource.Quantity.Equal) && maps.EqualFunc(a.Limits, b.Limits, resource.Quantity.Equal)
		return sameAmounts && slices.Equal(a.Claims, b.Claims)
	}
	if !maps.EqualFunc(r.ContainerResources, other.ContainerResources, same) {
		return false
	}
	if r.PodLevelResources == nil || other.PodLevelResources == nil {
		return r.PodLevelResources == other.PodLevelResources
	}
	return same(*r.PodLevelResources, *other.PodLevelResources)
}

func checksum(data string) uint32 {
	sum := fnv.New32a()
	_, _ = fmt.Fprintf(sum, "(string)%s", data)
	return sum.Sum32()
}

// readCheckpoint sets a damaged file aside, since upstream would refuse to start with it.
func readCheckpoint(path string) entries {
	var outer envelope
	var inner payload
	content, err := store.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(content, &outer)
	}
	if err == nil && outer.Checksum != checksum(outer.Data) {
		err = errors.New("checksum does not match")
	}
	if err == nil {
		err = json.Unmarshal([]byte(outer.Data), &inner)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		slog.Warn("Set a damaged checkpoint aside; pods' status stands in for it", "file", path, "err", errors.Join(err, store.SetAside(path)))
	}
	if err != nil || inner.Entries == nil {
		return entries{}
	}
	return inner.Entries
}

// writeCheckpoint leaves no file if it fails: upstream copes with none, but an outdated one undoes resizes.
func writeCheckpoint(path string, all entries) error {
	data, err := json.Marshal(payload{all})
	if err != nil {
		return err
	}
	content, err := json.Marshal(envelope{string(data), checksum(string(data))})
	if err == nil {
		err = store.WriteFile(path, content, 0o600)
	}
	if err != nil {
		_ = os.Remove(path)
	}
	return err
}
