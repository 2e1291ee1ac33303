// Package paths names the files that an agent keeps on a node. They are the upstream kubelet's, because
// plugins and log shippers depend on them and because either agent can take over from the other.
package paths

import (
	"path/filepath"
	"strconv"

	"k8s.io/apimachinery/pkg/types"
)

// Layout holds the folders that every other path hangs from.
type Layout struct {
	Root          string // --root-dir
	PodLogs       string // podLogsDir
	ContainerLogs string // the links that log shippers read
}

// State is the folder of cleat's own records, which the upstream kubelet never reads.
func (l Layout) State() string { return filepath.Join(l.Root, "cleat") }

// Setup is the file that says how the agent was last started.
func (l Layout) Setup() string { return filepath.Join(l.State(), "setup.json") }

// Plugins is where drivers keep their sockets, and where shared volumes are staged.
func (l Layout) Plugins() string { return filepath.Join(l.Root, "plugins") }

// PluginRegistry is where plugins announce themselves.
func (l Layout) PluginRegistry() string { return filepath.Join(l.Root, "plugins_registry") }

// Pods is the parent of every pod's folder.
func (l Layout) Pods() string { return filepath.Join(l.Root, "pods") }

// Pod is the folder of one pod's volumes and files.
func (l Layout) Pod(uid types.UID) string { return filepath.Join(l.Pods(), string(uid)) }

// HostsFile is the pod's /etc/hosts.
func (l Layout) HostsFile(uid types.UID) string { return filepath.Join(l.Pod(uid), "etc-hosts") }

// Container is the folder of a container's termination logs.
func (l Layout) Container(uid types.UID, container string) string {
	return filepath.Join(l.Pod(uid), "containers", container)
}

// Volume is where a volume of the given kind, such as "empty-dir", lives.
func (l Layout) Volume(uid types.UID, kind, name string) string {
	return filepath.Join(l.Pod(uid), "volumes", "kubernetes.io~"+kind, name)
}

// longestName is what file systems allow for one element of a path.
const longestName = 255

// PodLog is the folder of a pod's logs. A name that would not fit is cut; the UID keeps the folder apart.
func (l Layout) PodLog(namespace, name string, uid types.UID) string {
	room := max(longestName-len(namespace)-len(uid)-len("__"), 0)
	return filepath.Join(l.PodLogs, namespace+"_"+name[:min(len(name), room)]+"_"+string(uid))
}

// LogFile is the log of one instance, relative to PodLog.
func LogFile(container string, attempt int32) string {
	return filepath.Join(container, strconv.Itoa(int(attempt))+".log")
}
