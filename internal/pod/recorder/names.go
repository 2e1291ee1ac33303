package recorder

import (
	"fmt"
	"net/url"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
)

// kind is what a file holds, and how its name ends.
type kind string

const (
	ofPod       kind = ".rec"
	ofFailedPod kind = ".failed.rec" // a chapter with an incident
	ofNode      kind = ".node.rec"
	ofLog       kind = ".log"
)

// name is that of a file in the ring: SERIAL_NAMESPACE_POD_UID, for a log _CONTAINER_ATTEMPT, and the kind.
// The parts are escaped and may be cut, so only the content tells them for sure.
type name struct {
	serial              uint64 // the order of the files, whatever the clock says
	namespace, pod, uid string
	container           string
	attempt             int32
	kind                kind
}

// part keeps the longest name within what file systems allow.
func part(text string, longest int) string {
	text = strings.ReplaceAll(url.PathEscape(text), "_", "%5F")
	return text[:min(len(text), longest)]
}

func podPart(name string) string { return part(name, 80) }

func podName(pod *v1.Pod) name {
	return name{namespace: part(pod.Namespace, 30), pod: podPart(pod.Name), uid: part(string(pod.UID), 40), kind: ofPod}
}

func tailName(pod *v1.Pod, instance *plan.Instance) name {
	n := podName(pod)
	n.container, n.attempt, n.kind = part(instance.Name, 63), instance.Attempt, ofLog
	return n
}

func (n name) String() string {
	switch n.kind {
	case ofNode:
		return fmt.Sprintf("%08d%s", n.serial, n.kind)
	case ofLog:
		return fmt.Sprintf("%08d_%s_%s_%s_%s_%d%s", n.serial, n.namespace, n.pod, n.uid, n.container, n.attempt, n.kind)
	default:
		return fmt.Sprintf("%08d_%s_%s_%s%s", n.serial, n.namespace, n.pod, n.uid, n.kind)
	}
}

// parseName is false for a file that somebody else has put there.
func parseName(file string) (n name, ok bool) {
	for _, kind := range []kind{ofFailedPod, ofNode, ofPod, ofLog} {
		if stem, has := strings.CutSuffix(file, string(kind)); has {
			parts := append(strings.Split(stem, "_"), make([]string, 5)...)
			serial, _ := strconv.ParseUint(parts[0], 10, 63)
			attempt, _ := strconv.ParseInt(parts[5], 10, 32)
			n = name{serial, parts[1], parts[2], parts[3], parts[4], int32(attempt), kind}
			return n, n.String() == file
		}
	}
	return n, false
}
