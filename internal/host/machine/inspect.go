package machine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"path"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"
)

type facts struct {
	cpus               cpuset.CPUSet
	memory, swap, pids int64
	hugePages          map[int64]int64
	bootTime           time.Time
	system             v1.NodeSystemInfo
}

// files reads the kernel's small text files. One that is missing reads as empty.
type files struct{ root fs.FS }

func (f files) text(name string) string {
	content, _ := fs.ReadFile(f.root, name)
	return strings.TrimSpace(string(content))
}

// field is the rest of the line that starts with key.
func (f files) field(name, key string) string {
	for line := range strings.Lines(f.text(name)) {
		if rest, ok := strings.CutPrefix(line, key); ok {
			return strings.TrimSpace(rest)
		}
	}
	return ""
}

func (f files) number(name, key string) int64 {
	number, _ := strconv.ParseInt(strings.TrimSuffix(f.field(name, key), " kB"), 10, 64)
	return number
}

// least is the lowest of the limits that the files hold.
func (f files) least(names ...string) int64 {
	limit := int64(math.MaxInt64)
	for _, name := range names {
		if number := f.number(name, ""); number > 0 {
			limit = min(limit, number)
		}
	}
	return limit
}

func inspect(root fs.FS) (facts, error) {
	f := files{root}
	cpus, err := cpuset.Parse(f.text("sys/devices/system/cpu/online"))
	if err != nil || cpus.IsEmpty() {
		return facts{}, errors.New("/sys/devices/system/cpu/online lists no CPU")
	}
	memory := f.number("proc/meminfo", "MemTotal:") << 10
	if memory == 0 {
		return facts{}, errors.New("/proc/meminfo has no MemTotal")
	}
	// A node that is itself a container has only what its cgroup allows. A real root cgroup has no limits.
	return facts{
		cpus:   cpus,
		memory: min(memory, f.least("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")),
		swap:   f.number("proc/meminfo", "SwapTotal:") << 10,
		pids: f.least("proc/sys/kernel/pid_max", "proc/sys/kernel/threads-max",
			"sys/fs/cgroup/pids.max", "sys/fs/cgroup/pids/pids.max"),
		hugePages: f.hugePages(),
		bootTime:  time.Unix(f.number("proc/stat", "btime "), 0),
		system: v1.NodeSystemInfo{
			MachineID:     cmp.Or(f.text("etc/machine-id"), f.text("var/lib/dbus/machine-id")),
			SystemUUID:    cmp.Or(f.text("sys/class/dmi/id/product_uuid"), f.text("etc/machine-id")),
			BootID:        f.text("proc/sys/kernel/random/boot_id"),
			KernelVersion: f.text("proc/sys/kernel/osrelease"),
			OSImage:       cmp.Or(f.osName("etc/os-release"), f.osName("usr/lib/os-release"), "Linux"),
		},
	}, nil
}

func (f files) osName(name string) string { return strings.Trim(f.field(name, "PRETTY_NAME="), `"'`) }

func (f files) hugePages() map[int64]int64 {
	const dir = "sys/kernel/mm/hugepages"
	pools := map[int64]int64{}
	entries, _ := fs.ReadDir(f.root, dir) // absent from a kernel without huge pages
	for _, entry := range entries {
		var kibibytes int64
		if _, err := fmt.Sscanf(entry.Name(), "hugepages-%dkB", &kibibytes); err == nil {
			pools[kibibytes<<10] = f.number(path.Join(dir, entry.Name(), "nr_hugepages"), "") * kibibytes << 10
		}
	}
	return pools
}
