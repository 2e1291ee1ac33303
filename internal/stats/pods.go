package stats

import (
	"context"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/procfs"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/evict/pressure"
	"cleat/internal/host/cgroup"
	"cleat/internal/host/machine"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podview"
)

// measuredPod is a pod that runs, with the cgroups in which to measure it.
type measuredPod struct {
	pod        *v1.Pod
	view       *podview.Pod
	group      *cgroup.Group // nil without cgroupsPerQOS
	sandbox    *cgroup.Group
	containers []container
	guests     []*plan.Instance // those that the host cannot measure
}

type container struct {
	*plan.Instance
	group cgroup.Group
}

// measuredPods lists the pods that have a sandbox. Series are told apart by names alone,
// so a pod that is ending gives way to its successor.
func (r *reporter) measuredPods() (measuredPods []measuredPod) {
	for _, view := range r.Pods.All() {
		pod, sandboxes := view.Pod, view.Runtime.Sandboxes
		if named := r.Pods.ByName(pod.Namespace, pod.Name); named == nil || named.Pod.UID != pod.UID || len(sandboxes) == 0 || !sandboxes[0].Ready {
			continue
		}
		s := measuredPod{pod: pod, view: view}
		if g, ok := r.cgroups.Pod(pod); ok {
			s.group = &g
		}
		if g, ok := r.cgroups.Container(pod, sandboxes[0].ID); ok {
			s.sandbox = &g
		}
		for i := range view.Runtime.Instances {
			if instance := &view.Runtime.Instances[i]; instance.State == plan.Running && view.Runtime.Newest(instance.Name) == instance {
				if g, ok := r.cgroups.Container(pod, instance.ID); ok && hasRunIn(g) {
					s.containers = append(s.containers, container{instance, g})
				} else {
					s.guests = append(s.guests, instance)
				}
			}
		}
		measuredPods = append(measuredPods, s)
	}
	return measuredPods
}

// interfaces reads the pod's network counters through one of its processes. A pod on the host's network has none of its own.
func (s measuredPod) interfaces() []procfs.NetDevLine {
	if s.pod.Spec.HostNetwork {
		return nil
	}
	var pids []int
	if s.sandbox != nil {
		pids, _ = s.sandbox.ContainerProcesses()
	}
	if len(pids) == 0 && len(s.containers) > 0 { // a runtime need not keep a process in the sandbox
		pids, _ = s.containers[0].group.ContainerProcesses()
	}
	if len(pids) == 0 {
		return nil
	}
	return interfacesOf(pids[0])
}

var openProc = sync.OnceValues(procfs.NewDefaultFS)

func processOf(pid int) (procfs.Proc, error) {
	proc, err := openProc()
	if err != nil {
		return procfs.Proc{}, err
	}
	return proc.Proc(pid)
}

func nodeInterfaces() []procfs.NetDevLine { return interfacesOf(os.Getpid()) }

// interfacesOf leaves out loopback, and the node's ends of pods' cables, which would count their traffic again.
func interfacesOf(pid int) (lines []procfs.NetDevLine) {
	process, err := processOf(pid)
	if err != nil {
		return nil
	}
	all, _ := process.NetDev() // the process may just have ended
	for name, line := range all {
		if name != "lo" && !strings.HasPrefix(name, "veth") {
			lines = append(lines, line)
		}
	}
	slices.SortFunc(lines, func(a, b procfs.NetDevLine) int { return strings.Compare(a.Name, b.Name) })
	return lines
}

type volumeKey struct {
	pod  types.UID
	name string
}

// measuredVolume is a volume with a file system of its own.
type measuredVolume struct {
	Volume
	pod  *podview.Pod
	disk *measurement[machine.Disk]
}

// measureVolumes begins all measurements at once, so that one that hangs uses up nobody else's time.
// A negative volumeStatsAggPeriod turns them off.
func (r *reporter) measureVolumes(pod *podview.Pod, claimsOnly bool) (volumes []measuredVolume) {
	for _, volume := range r.Volumes(pod.Pod.UID) {
		if volume.Measure != nil && r.volumes.lifetime >= 0 && (volume.Claim != "" || !claimsOnly) {
			volumes = append(volumes, measuredVolume{volume, pod, r.volumes.start(volumeKey{pod.Pod.UID, volume.Name}, volume.Measure)})
		}
	}
	return volumes
}

// measureStorage scans a pod's files, unless that was done lately.
func (r *reporter) measureStorage(pod *podview.Pod) *measurement[pressure.Storage] {
	return r.storage.start(pod.Pod.UID, func(ctx context.Context) (pressure.Storage, error) {
		r.scans <- struct{}{}
		defer func() { <-r.scans }()
		return r.Storage(ctx, pod), ctx.Err()
	})
}
