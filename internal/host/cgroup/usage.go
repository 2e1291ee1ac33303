package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"
	"strings"
	"time"
)

// Memory is a group's use of memory in bytes, with that of the groups below it.
type Memory struct {
	Usage int64
	// WorkingSet leaves out the file pages that the kernel would drop first.
	WorkingSet              int64
	RSS, Cache, Mapped      int64
	PageFaults, MajorFaults int64 // counts
}

// Memory reads the group's use of memory.
func (g Group) Memory() (Memory, error) {
	text, err := g.read("memory.stat")
	if err != nil {
		return Memory{}, err
	}
	stat := counters(text)
	m := Memory{
		RSS: stat.get(g.pick("total_rss", "anon")), Cache: stat.get(g.pick("total_cache", "file")),
		Mapped:     stat.get(g.pick("total_mapped_file", "file_mapped")),
		PageFaults: stat.get(g.pick("total_pgfault", "pgfault")), MajorFaults: stat.get(g.pick("total_pgmajfault", "pgmajfault")),
	}
	m.Usage, err = g.number(g.pick("memory.usage_in_bytes", "memory.current"))
	if g.path == "/" && errors.Is(err, fs.ErrNotExist) { // v2 has no such file in a machine's root; v1 has this sum there
		m.Usage, err = m.RSS+m.Cache, nil
	}
	m.WorkingSet = max(0, m.Usage-stat.get(g.pick("total_inactive_file", "inactive_file")))
	return m, err
}

// MemoryLimit is the group's own limit, or zero.
func (g Group) MemoryLimit() int64 { return g.setting(g.pick("memory.limit_in_bytes", "memory.max")) }

// Swap reads how many of the group's bytes are swapped out.
func (g Group) Swap() (int64, error) {
	if g.h.v2 {
		return g.number("memory.swap.current")
	}
	text, err := g.read("memory.stat")
	return counters(text).get("total_swap"), err
}

// OOMKills counts the group's processes that the kernel killed for lack of memory.
func (g Group) OOMKills() (int64, error) {
	text, err := g.read(g.pick("memory.oom_control", "memory.events"))
	return counters(text).get("oom_kill"), err
}

// SwapLimit is how many bytes the group may have swapped out, if it has a limit. Only v2 sets one.
func (g Group) SwapLimit() (int64, bool) {
	if !g.h.v2 {
		return 0, false
	}
	text, _ := g.read("memory.swap.max")
	limit, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	return limit, err == nil
}

// CPU reads the time that the group has run for.
func (g Group) CPU() (time.Duration, error) {
	if !g.h.v2 {
		nanoseconds, err := g.number("cpuacct.usage")
		return time.Duration(nanoseconds), err
	}
	text, err := g.read("cpu.stat")
	return time.Duration(counters(text).get("usage_usec")) * time.Microsecond, err
}

// Throttling is how a CPU quota has held a group back. Periods is zero without a quota.
type Throttling struct {
	Periods, ThrottledPeriods int64
	Time                      time.Duration
}

// Throttling reads the effect of the group's CPU quota.
func (g Group) Throttling() (Throttling, error) {
	text, err := g.read("cpu.stat")
	stat := counters(text)
	t := Throttling{Periods: stat.get("nr_periods"), ThrottledPeriods: stat.get("nr_throttled"), Time: time.Duration(stat.get("throttled_time"))}
	if g.h.v2 {
		t.Time = time.Duration(stat.get("throttled_usec")) * time.Microsecond
	}
	return t, err
}

// Tasks counts the group's processes and threads, each of which takes a process ID.
func (g Group) Tasks() (int64, error) { return g.number("pids.current") }

// IO is what a group has asked of one block device.
type IO struct{ Reads, Writes, ReadBytes, WriteBytes int64 }

// IO reads the group's block traffic, by device number as in 8:0.
func (g Group) IO() (map[string]IO, error) {
	if g.h.v2 {
		text, err := g.read("io.stat")
		return parseIO(text), err
	}
	calls, err := g.read("blkio.throttle.io_serviced_recursive")
	if err != nil {
		return nil, err
	}
	bytes, err := g.read("blkio.throttle.io_service_bytes_recursive")
	devices := map[string]IO{}
	for line := range strings.Lines(calls) {
		if device, _, ok := strings.Cut(line, " Read "); ok {
			devices[device] = IO{
				Reads: counters(calls).get(device + " Read"), Writes: counters(calls).get(device + " Write"),
				ReadBytes: counters(bytes).get(device + " Read"), WriteBytes: counters(bytes).get(device + " Write"),
			}
		}
	}
	return devices, err
}

var pairsToLines = strings.NewReplacer(" ", "\n", "=", " ")

func parseIO(text string) map[string]IO {
	devices := map[string]IO{}
	for line := range strings.Lines(text) {
		if device, rest, ok := strings.Cut(line, " "); ok {
			stat := counters(pairsToLines.Replace(rest))
			devices[device] = IO{Reads: stat.get("rios"), Writes: stat.get("wios"), ReadBytes: stat.get("rbytes"), WriteBytes: stat.get("wbytes")}
		}
	}
	return devices
}

// Stall is the time that tasks have waited for a resource: as a percentage of the last seconds, and in all.
type Stall struct {
	Avg10, Avg60, Avg300 float64
	Microseconds         uint64
}

// Pressure reads how long some, and all, of the group's tasks have waited for cpu, memory or io. Only v2 has it.
func (g Group) Pressure(resource string) (some, full Stall, err error) {
	if !g.h.v2 {
		return some, full, errors.ErrUnsupported
	}
	text, err := g.read(resource + ".pressure")
	for line := range strings.Lines(text) {
		kind, figures, _ := strings.Cut(strings.TrimSpace(line), " ")
		s, err := parseStall(figures)
		if err != nil {
			return some, full, fmt.Errorf("%s: %w", g.file(resource+".pressure"), err)
		}
		if kind == "some" {
			some = s
		} else {
			full = s
		}
	}
	return some, full, err
}

// parseStall takes a tenth of the time of fmt.Sscanf, which a scrape would call twelve times for each pod.
func parseStall(figures string) (s Stall, err error) {
	for figures != "" && err == nil {
		var figure string
		figure, figures, _ = strings.Cut(figures, " ")
		switch name, value, _ := strings.Cut(figure, "="); name {
		case "avg10":
			s.Avg10, err = strconv.ParseFloat(value, 64)
		case "avg60":
			s.Avg60, err = strconv.ParseFloat(value, 64)
		case "avg300":
			s.Avg300, err = strconv.ParseFloat(value, 64)
		case "total":
			s.Microseconds, err = strconv.ParseUint(value, 10, 64)
		}
	}
	return s, err
}

// counters is a file with a key and a number on each line.
type counters string

// get returns zero for a key that this kernel lacks.
func (c counters) get(key string) int64 {
	rest, found := strings.CutPrefix(string(c), key+" ")
	if !found {
		_, rest, _ = strings.Cut(string(c), "\n"+key+" ")
	}
	if rest, _, _ = strings.Cut(rest, "\n"); rest == "" {
		return 0
	}
	number, _ := strconv.ParseInt(strings.TrimSpace(rest), 10, 64)
	return number
}
