package stats

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/host/cgroup"
	"cleat/internal/host/machine"
)

// The series of /metrics/cadvisor that only containers have. For the groups above them they would say little, and
// double the cost of a scrape.

func addDetails(to row, g cgroup.Group) {
	to.count(gauge("container_last_seen", "When the container was last seen, in seconds since the Unix epoch."), time.Now().Unix())
	cpu := g.CPUSettings()
	to.count(gauge("container_spec_cpu_shares", "The CPU weight, in the shares of cgroup v1."), cpu.Shares)
	to.count(gauge("container_spec_cpu_period", "The period of the CPU quota, in microseconds."), cpu.Period)
	if cpu.Quota > 0 {
		to.count(gauge("container_spec_cpu_quota", "CPU time for each period, in microseconds."), cpu.Quota)
	}
	memory := g.MemoryDetails()
	to.count(gauge("container_memory_max_usage_bytes", "The most memory that was ever in use."), memory.Peak)
	to.count(counter("container_memory_failcnt", "Times that use reached the memory limit."), memory.AtLimit)
	to.count(counter("container_memory_events_max_total", "Times that use reached the memory limit."), memory.AtLimit)
	to.count(counter("container_memory_events_high_total", "Times that use above memory.high was throttled."), memory.OverHigh)
	to.count(gauge("container_memory_kernel_usage", "Bytes of the kernel's memory."), memory.Kernel)
	to.count(gauge("container_memory_total_active_file_bytes", "File pages in recent use."), memory.ActiveFile)
	to.count(gauge("container_memory_total_inactive_file_bytes", "File pages that the kernel would drop first."), memory.InactiveFile)
	to.count(gauge("container_memory_file_dirty_bytes", "File pages that are yet to be written."), memory.Dirty)
	to.count(gauge("container_memory_file_writeback_bytes", "File pages that are being written."), memory.Writeback)
	to.count(counter("container_memory_pgscan_total", "Pages that reclaim has looked at."), memory.Scanned)
	to.count(counter("container_memory_pgsteal_total", "Pages that reclaim has taken."), memory.Stolen)
	to.count(counter("container_memory_workingset_refault_anon_total", "Anonymous pages that were needed again."), memory.AnonRefaults)
	to.count(counter("container_memory_workingset_refault_file_total", "File pages that were needed again."), memory.FileRefaults)
	to.count(gauge("container_spec_memory_reservation_limit_bytes", "Memory that is protected from reclaim."), memory.Reservation)
	to.count(gauge("container_spec_memory_swap_limit_bytes", "The swap limit, or 0 if there is none."), memory.SwapLimit)
	to.count(gauge("container_threads_max", "The limit of processes and threads, or 0 if there is none."), g.TaskLimit())
	if pids, err := g.ContainerProcesses(); err == nil {
		addProcesses(to, pids)
	}
}

// addProcesses passes over a process that has just ended.
func addProcesses(to row, pids []int) {
	var files, sockets int64
	for i, pid := range pids {
		process, err := processOf(pid)
		if err != nil {
			continue
		}
		targets, _ := process.FileDescriptorTargets()
		for _, target := range targets {
			if files++; strings.HasPrefix(target, "socket:") {
				sockets++
			}
		}
		if i > 0 {
			continue
		}
		if limit, err := openFilesLimit(pid); err == nil {
			to.with("ulimit", "max_open_files").count(gauge("container_ulimits_soft", "Soft limits of the first process."), limit)
		}
	}
	to.count(gauge("container_processes", "Processes, without their threads."), int64(len(pids)))
	to.count(gauge("container_file_descriptors", "Open files of all processes."), files)
	to.count(gauge("container_sockets", "Open sockets of all processes."), sockets)
}

// openFilesLimit reads one line, where procfs would put sixteen through a regular expression.
func openFilesLimit(pid int) (int64, error) {
	limits, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/limits")
	if err != nil {
		return 0, err
	}
	_, columns, _ := strings.Cut(string(limits), "Max open files")
	soft, _, _ := strings.Cut(strings.TrimSpace(columns), " ")
	return strconv.ParseInt(soft, 10, 64)
}

// writableLayers is the runtime's last measure of all containers.
type writableLayers struct {
	device   string
	capacity int64
	used     map[string]int64 // by container ID
}

func (r *reporter) measureLayers(ctx context.Context) (writableLayers, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	reply, err := r.runtime.ListContainerStats(ctx, &runtimeapi.ListContainerStatsRequest{})
	if err != nil {
		return writableLayers{}, err
	}
	layers := writableLayers{used: map[string]int64{}}
	for _, container := range reply.GetStats() {
		layers.used[container.GetAttributes().GetId()] = int64(container.GetWritableLayer().GetUsedBytes().GetValue())
	}
	dirs := r.runtimeDirs.Load()
	var stat unix.Stat_t
	if dirs == nil || unix.Stat(dirs.layers, &stat) != nil {
		return layers, ErrUnknown
	}
	disk, err := machine.StatDisk(dirs.layers)
	layers.device, layers.capacity = deviceNames{}.of(fmt.Sprintf("%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev))), disk.Capacity
	return layers, err
}

// addLayers takes the rows of containers, by their IDs.
func (r *reporter) addLayers(ctx context.Context, containers map[string]row) {
	if len(containers) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	layers, ok := r.allLayers.start(struct{}{}, r.measureLayers).await(ctx)
	for id, own := range containers {
		if used, measured := layers.used[id]; ok && measured {
			disk := own.with("device", layers.device)
			disk.count(diskUsage, used)
			disk.count(diskLimit, layers.capacity)
		}
	}
}
