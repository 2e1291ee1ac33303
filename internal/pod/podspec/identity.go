package podspec

import (
	"encoding/json"
	"fmt"
	"hash/fnv"
	"strconv"

	v1 "k8s.io/api/core/v1"
)

// Annotations by which an agent recognises a container in the runtime. All but cleat's own are shared with upstream.
const (
	ContainerHashAnnotation     = "io.kubernetes.container.hash"
	RestartCountAnnotation      = "io.kubernetes.container.restartCount"
	TerminationPathAnnotation   = "io.kubernetes.container.terminationMessagePath"
	TerminationPolicyAnnotation = "io.kubernetes.container.terminationMessagePolicy"
	PreStopAnnotation           = "io.kubernetes.container.preStopHandler"
	PortsAnnotation             = "io.kubernetes.container.ports"
	GraceAnnotation             = "io.kubernetes.pod.terminationGracePeriod"
	// StreakAnnotation counts the restarts in quick succession that led to an instance. Its back-off follows from that.
	StreakAnnotation = "cleat/streak"
	// ResourcesAnnotation holds, as JSON, the resources that an instance was created with.
	ResourcesAnnotation = "cleat/resources"
)

// ContainerHash tells whether an instance matches its spec. It must equal the upstream kubelet's,
// or swapping agents would restart every container.
func ContainerHash(c *v1.Container) string {
	identity, _ := json.Marshal(struct { //nolint:errchkjson // two strings always encode
		Image string `json:"image"`
		Name  string `json:"name"`
	}{c.Image, c.Name})
	sum := fnv.New32a()
	_, _ = fmt.Fprint(sum, "([]uint8)", identity)
	return strconv.FormatUint(uint64(sum.Sum32()), 16)
}

// DefaultContainerAnnotation names the container that is meant when a command names none.
const DefaultContainerAnnotation = "kubectl.kubernetes.io/default-container"
