package stats

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/prometheus/procfs"

	"cleat/internal/host/cgroup"
	"cleat/internal/pod/podspec"
)

// containerMetrics is /metrics/cadvisor: cAdvisor's names and labels, for the node, all pods together, and each pod
// and container. As there, only a container's own series have a container, and only those and a sandbox's have an image.
func (r *reporter) containerMetrics(ctx context.Context, page *samples) {
	r.addMachine(page)
	devices := deviceNames{}
	labels := func(g cgroup.Group, namespace, pod, container, image, id string) row {
		return page.row("id", g.Path(), "namespace", namespace, "pod", pod, "container", container, "image", image, "name", id).now()
	}
	root := r.cgroups.Group("/")
	node := labels(root, "", "", "", "", "")
	counted := r.addGroup(node, root, devices)
	addNetwork(node, nodeInterfaces())
	r.addFileSystems(ctx, node, counted)
	seen := map[string]bool{root.Path(): true} // the agent and the runtime may share a group
	for _, system := range r.systemGroups() {
		if g := system.group; !seen[g.Path()] {
			seen[g.Path()] = true
			r.addGroup(labels(g, "", "", "", "", ""), g, devices)
		}
	}
	containers := map[string]row{}
	for _, s := range r.measuredPods() {
		pod := s.pod
		if s.group != nil {
			r.addGroup(labels(*s.group, pod.Namespace, pod.Name, "", "", ""), *s.group, devices)
		}
		if s.sandbox != nil {
			id := s.view.Runtime.Sandboxes[0].ID
			addNetwork(labels(*s.sandbox, pod.Namespace, pod.Name, "", r.sandboxImage(ctx, id), id), s.interfaces())
		}
		for _, c := range s.containers {
			image := c.Image
			if spec, _ := podspec.Container(pod, c.Name); image == "" && spec != nil {
				image = spec.Image
			}
			own := labels(c.group, pod.Namespace, pod.Name, c.Name, image, c.ID)
			group, done := c.group.Glance()
			r.addGroup(own, group, devices)
			own.add(containerStart, unixSeconds(c.StartedAt))
			own.add(gauge("container_creation_time_seconds", "When the container was created, in seconds since the Unix epoch."), unixSeconds(c.CreatedAt))
			addDetails(own, group)
			done()
			containers[c.ID] = own
		}
	}
	r.addLayers(ctx, containers)
}

// addGroup returns the numbers of the block devices on which the group has traffic.
func (r *reporter) addGroup(to row, g cgroup.Group, devices deviceNames) (counted []string) {
	g, done := g.Glance()
	defer done()
	addCPU(to, g)
	addMemory(to, g)
	if tasks, err := g.Tasks(); err == nil {
		to.count(gauge("container_threads", "Processes and threads."), tasks)
	}
	traffic, _ := g.IO() // the controller may be absent
	for number, io := range traffic {
		device := to.with("device", devices.of(number))
		counted = append(counted, number)
		device.count(diskReads, io.Reads)
		device.count(diskWrites, io.Writes)
		device.count(counter("container_fs_reads_bytes_total", "Bytes read from a block device."), io.ReadBytes)
		device.count(counter("container_fs_writes_bytes_total", "Bytes written to a block device."), io.WriteBytes)
		major, minor, _ := strings.Cut(number, ":")
		usage := counter("container_blkio_device_usage_total", "Bytes read from, or written to, a block device.")
		device.with("major", major, "minor", minor, "operation", "Read").count(usage, io.ReadBytes)
		device.with("major", major, "minor", minor, "operation", "Write").count(usage, io.WriteBytes)
	}
	if r.options.NoPSI {
		return counted
	}
	for _, resource := range []string{"cpu", "memory", "io"} {
		if some, full, err := g.Pressure(resource); err == nil {
			prefix := "container_pressure_" + resource
			to.add(counter(prefix+"_waiting_seconds_total", "Time in which some tasks waited for the resource."), float64(some.Microseconds)/1e6)
			to.add(counter(prefix+"_stalled_seconds_total", "Time in which all tasks waited for the resource."), float64(full.Microseconds)/1e6)
		}
	}
	return counted
}

func addCPU(to row, g cgroup.Group) {
	if cpu, err := g.CPU(); err == nil {
		to.with("cpu", "total").now().add(containerScope.cpu, cpu.Seconds())
		user, system := g.CPUModes()
		to.add(counter("container_cpu_user_seconds_total", "CPU time outside the kernel."), user.Seconds())
		to.add(counter("container_cpu_system_seconds_total", "CPU time in the kernel."), system.Seconds())
	}
	if throttling, err := g.Throttling(); err == nil && throttling.Periods > 0 {
		to.count(counter("container_cpu_cfs_periods_total", "Periods of the CPU quota in which tasks ran."), throttling.Periods)
		to.count(counter("container_cpu_cfs_throttled_periods_total", "Periods in which the CPU quota ran out."), throttling.ThrottledPeriods)
		to.add(counter("container_cpu_cfs_throttled_seconds_total", "Time for which the CPU quota held tasks back."), throttling.Time.Seconds())
	}
}

func addMemory(to row, g cgroup.Group) {
	memory, err := g.Memory()
	if err != nil {
		return
	}
	to.count(containerScope.memory, memory.WorkingSet)
	to.count(gauge("container_memory_usage_bytes", "Memory in use, with all file pages."), memory.Usage)
	to.count(gauge("container_memory_rss", "Bytes of anonymous memory."), memory.RSS)
	to.count(gauge("container_memory_cache", "Bytes of file pages."), memory.Cache)
	to.count(gauge("container_memory_mapped_file", "Bytes of file pages that are mapped."), memory.Mapped)
	for _, scope := range []string{"container", "hierarchy"} {
		faults := counter("container_memory_failures_total", "Page faults.")
		to.with("failure_type", "pgfault", "scope", scope).count(faults, memory.PageFaults)
		to.with("failure_type", "pgmajfault", "scope", scope).count(faults, memory.MajorFaults)
	}
	to.count(gauge("container_spec_memory_limit_bytes", "The memory limit, or 0 if there is none."), g.MemoryLimit())
	if swap, err := g.Swap(); err == nil {
		to.count(gauge("container_memory_swap", "Bytes that are swapped out."), swap)
	}
	if kills, err := g.OOMKills(); err == nil {
		to.count(counter("container_oom_events_total", "Processes killed for lack of memory."), kills)
	}
}

func addNetwork(to row, lines []procfs.NetDevLine) {
	for _, line := range lines {
		own := to.with("interface", line.Name)
		add := func(name, help string, received, sent uint64) {
			own.add(counter("container_network_receive_"+name+"_total", help+" on the way in."), float64(received))
			own.add(counter("container_network_transmit_"+name+"_total", help+" on the way out."), float64(sent))
		}
		add("bytes", "Bytes", line.RxBytes, line.TxBytes)
		add("packets", "Packets", line.RxPackets, line.TxPackets)
		add("packets_dropped", "Packets dropped", line.RxDropped, line.TxDropped)
		add("errors", "Errors", line.RxErrors, line.TxErrors)
	}
}

// deviceNames remembers, for one scrape, which device a number such as 8:0 stands for.
type deviceNames map[string]string

func (d deviceNames) of(number string) string {
	if d[number] == "" {
		d[number] = number
		if target, err := os.Readlink("/sys/dev/block/" + number); err == nil {
			d[number] = "/dev/" + filepath.Base(target)
		}
	}
	return d[number]
}
