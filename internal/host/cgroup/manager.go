package cgroup

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/base/sched"
	"cleat/internal/host/machine"
)

// Options are the settings of the node's cgroups.
type Options struct {
	CgroupRoot                               string
	CgroupsPerQOS, FailCgroupV1              bool
	EnforceNodeAllocatable                   []string
	SystemReservedCgroup, KubeReservedCgroup string
	KubeletCgroups, SystemCgroups            string

	PodPidsLimit      int64
	CPUCFSQuota       bool
	CPUCFSQuotaPeriod time.Duration
	StaticCPUPolicy   bool

	MemoryQoS               bool
	MemoryReservationPolicy v1beta1.MemoryReservationPolicy
	MemoryThrottlingFactor  *float64 // nil for no throttling
}

// Manager owns the kubepods tree.
type Manager struct {
	options Options
	machine *machine.Info
	h       *hierarchy
	units   *units // nil with the cgroupfs driver
	perQOS  bool

	base        Group // cgroupRoot
	classes     map[v1.PodQOSClass]Group
	allPods     []limit // the part of the limits on kubepods that never changes
	qosRequests qosRequests
}

// New builds the tree and sets the node's limits. The driver is cgroupfs or systemd, and must be the runtime's.
func New(ctx context.Context, options Options, info *machine.Info, driver string) (*Manager, error) {
	h, err := discover(mountPoint, Unified())
	if err != nil {
		return nil, fmt.Errorf("finding cgroups: %w", err)
	}
	m := newManager(options, info, h, driver)
	if err := m.check(); err != nil {
		return nil, err
	}
	if err := m.build(ctx); err != nil {
		m.Close()
		return nil, fmt.Errorf("setting up cgroups: %w", err)
	}
	return m, nil
}

func newManager(options Options, info *machine.Info, h *hierarchy, driver string) *Manager {
	m := &Manager{options: options, machine: info, h: h, perQOS: options.CgroupsPerQOS}
	if driver == "systemd" {
		m.units = &units{}
	}
	m.base, m.allPods = m.named(options.CgroupRoot), m.nodeLimits()
	all := m.child(m.base, "kubepods")
	m.classes = map[v1.PodQOSClass]Group{
		v1.PodQOSGuaranteed: all, v1.PodQOSBurstable: m.child(all, "burstable"), v1.PodQOSBestEffort: m.child(all, "besteffort"),
	}
	return m
}

// Close ends the connection to systemd. The tree stays, as pods outlive the agent.
func (m *Manager) Close() {
	if m.units != nil {
		m.units.close()
	}
}

// V2 reports whether the machine runs cgroup v2.
func (m *Manager) V2() bool { return m.h.v2 }

// Group is the cgroup with that path. The root, /, is the node, even if the node is itself a container.
func (m *Manager) Group(name string) Group { return Group{h: m.h, path: path.Join("/", name)} }

// AllPods is the group that holds every pod. There is none without cgroupsPerQOS.
func (m *Manager) AllPods() (Group, bool) { return m.classes[v1.PodQOSGuaranteed], m.perQOS }

// OfProcess is the group that a process is in.
func (m *Manager) OfProcess(pid int) (Group, error) {
	text, err := readFile("/proc/" + strconv.Itoa(pid) + "/cgroup")
	if err != nil {
		return Group{}, err
	}
	for line := range strings.Lines(text) {
		if fields := strings.SplitN(strings.TrimSpace(line), ":", 3); len(fields) == 3 && fields[1] == m.base.pick("memory", "") {
			return m.Group(fields[2]), nil
		}
	}
	return Group{}, fmt.Errorf("process %d is in no memory cgroup", pid)
}

func (m *Manager) child(parent Group, name string) Group {
	if m.units != nil {
		name = sliceName(parent, name)
	}
	return parent.child(name)
}

// named finds a group that the configuration names. Under systemd, /system and /system.slice are the same.
func (m *Manager) named(name string) Group {
	g := m.Group("/")
	for part := range strings.SplitSeq(path.Join("/", name), "/") {
		if strings.HasSuffix(part, ".slice") || strings.HasSuffix(part, ".service") {
			g = g.child(part)
		} else if part != "" {
			g = m.child(g, part)
		}
	}
	return g
}

func (m *Manager) check() error {
	switch {
	case !m.h.v2 && m.options.FailCgroupV1:
		return errors.New("this machine runs cgroup v1: move it to v2, or set failCgroupV1 to false")
	case m.podPIDs() != unlimited && !m.h.has("pids"):
		return errors.New("podPidsLimit: the kernel has no pids cgroup controller")
	}
	for _, controller := range []string{"cpu", "memory"} {
		if m.perQOS && !m.h.has(controller) {
			return fmt.Errorf("%s has no %s controller: enable it on the kernel's command line, or delegate it", m.h.root, controller)
		}
	}
	return nil
}

func (m *Manager) build(ctx context.Context) error {
	if m.placeDaemons(ctx); !m.perQOS {
		return nil
	}
	all := m.classes[v1.PodQOSGuaranteed]
	for _, g := range []Group{all, m.classes[v1.PodQOSBurstable], m.classes[v1.PodQOSBestEffort]} {
		if m.units != nil {
			if err := m.units.set(ctx, g, nil); err != nil {
				return err
			}
		}
		if err := g.open(); err != nil {
			return err
		}
	}
	if err := m.update(ctx, m.classes[v1.PodQOSBestEffort], []limit{sharesFor(0)}); err != nil {
		return err
	}
	m.allowAllCPUs(ctx)
	m.rebalance(ctx)
	return m.enforceReservations(ctx)
}

// allowAllCPUs replaces the list of an earlier agent, which may have seen fewer CPUs. It also has systemd keep the
// cpuset controller on. It is a call of its own, because systemd before 244 refuses it.
func (m *Manager) allowAllCPUs(ctx context.Context) {
	if !m.h.v2 || !m.h.has("cpuset") || m.options.StaticCPUPolicy {
		return
	}
	if err := m.update(ctx, m.classes[v1.PodQOSGuaranteed], []limit{{control: allowedCPUs, cpus: m.machine.CPUs.String()}}); err != nil {
		slog.Warn("Could not set the CPUs of all pods", "error", err)
	}
}

// update changes a group that exists.
func (m *Manager) update(ctx context.Context, g Group, limits []limit) error {
	if m.units != nil {
		if err := m.units.set(ctx, g, limits); err != nil {
			return err
		}
	}
	return g.set(limits, false)
}

// bounds turns a list of resources into limits. CPU is only ever a weight here, so idle CPU is not wasted.
func (m *Manager) bounds(list v1.ResourceList) (limits []limit) {
	if cpu, ok := list[v1.ResourceCPU]; ok {
		limits = append(limits, sharesFor(cpu.MilliValue()))
	}
	if memory, ok := list[v1.ResourceMemory]; ok {
		limits = append(limits, limit{control: memoryMax, value: orUnlimited(memory.Value())})
	}
	if pids, ok := list[machine.PIDs]; ok && m.h.has("pids") {
		limits = append(limits, limit{control: pidsMax, value: orUnlimited(pids.Value())})
	}
	return limits
}

// nodeLimits bounds all pods together.
func (m *Manager) nodeLimits() []limit {
	list := m.machine.ForPods
	if !slices.Contains(m.options.EnforceNodeAllocatable, "pods") {
		list = m.machine.Capacity.DeepCopy()
		list[machine.PIDs] = resource.Quantity{} // zero, which lifts an earlier run's limit
	}
	return append(m.bounds(list), m.hugePageLimits(list)...)
}

func (m *Manager) hugePageLimits(list v1.ResourceList) (limits []limit) {
	if m.h.has("hugetlb") {
		for size := range m.machine.HugePages {
			quantity := list[machine.HugePageResource(size)]
			limits = append(limits, limit{control: hugePagesMax, value: quantity.Value(), unit: size})
		}
	}
	return limits
}

func (m *Manager) enforceReservations(ctx context.Context) error {
	for _, key := range m.options.EnforceNodeAllocatable {
		kind, cpuOnly := strings.CutSuffix(key, "-compressible")
		var name string
		var reserved v1.ResourceList
		switch kind {
		case "system-reserved":
			name, reserved = m.options.SystemReservedCgroup, m.machine.SystemReserved
		case "kube-reserved":
			name, reserved = m.options.KubeReservedCgroup, m.machine.KubeReserved
		default:
			continue
		}
		g, limits := m.named(name), m.bounds(reserved)
		if g.path == "/" || !g.Exists() {
			return fmt.Errorf("enforceNodeAllocatable has %s, but its cgroup %q does not exist", key, name)
		}
		if cpuOnly {
			limits = slices.DeleteFunc(limits, func(l limit) bool { return l.control != cpuShares })
		} else if m.memoryQOS() {
			limits = append(limits, limit{control: memoryMin, value: reserved.Memory().Value()})
		}
		if err := m.update(ctx, g, limits); err != nil {
			return fmt.Errorf("enforcing %s: %w", key, err)
		}
	}
	return nil
}

// placeDaemons honours kubeletCgroups and systemCgroups, which are for machines where no init system does this.
// A failure is no reason to leave the node without an agent.
func (m *Manager) placeDaemons(ctx context.Context) {
	if name := m.options.KubeletCgroups; name != "" {
		if err := m.Group(name).adopt([]int{os.Getpid()}); err != nil {
			slog.Warn("Could not move the agent into kubeletCgroups", "error", err)
		}
	}
	if m.options.SystemCgroups == "" {
		return
	}
	if err := m.emptyRoot(); err != nil {
		slog.Warn("Could not move the system's processes into systemCgroups", "error", err)
	}
	go func() {
		for sched.Sleep(ctx, time.Minute) { // init stays in the root, so what it starts later begins there
			if err := m.emptyRoot(); err != nil {
				slog.Debug("Could not move the system's processes into systemCgroups", "error", err)
			}
		}
	}()
}

func (m *Manager) emptyRoot() error {
	pids, err := m.Group("/").Processes()
	if err != nil {
		return err
	}
	return m.Group(m.options.SystemCgroups).adopt(slices.DeleteFunc(pids, staysInRoot))
}

// staysInRoot is true of init, and of kernel threads, which run no program.
func staysInRoot(pid int) bool {
	_, err := os.Readlink("/proc/" + strconv.Itoa(pid) + "/exe")
	return pid == 1 || err != nil
}
