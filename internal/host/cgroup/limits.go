package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"

	"cleat/internal/runtime/crispec"
)

// control is something that can be set on a group.
type control uint8

const (
	cpuShares control = iota
	cpuQuota          // microseconds in each period, whose length is the limit's unit
	memoryMax
	memoryMin // this and the next two exist on v2 only
	memoryLow
	memoryHigh
	pidsMax
	hugePagesMax // bytes, of pages whose size is the limit's unit
	allowedCPUs  // on v2 only
)

const (
	unlimited = -1
	minShares = 2
	maxShares = 262144
)

type limit struct {
	control control
	value   int64
	unit    int64
	cpus    string // a list such as 0-3, for allowedCPUs
}

func orUnlimited(value int64) int64 {
	if value <= 0 {
		return unlimited
	}
	return value
}

func sharesFor(milliCPU int64) limit {
	return limit{control: cpuShares, value: crispec.CPUShares(milliCPU)}
}

// weight is the v2 form of a number of shares.
func weight(shares int64) int64 { return 1 + (shares-minShares)*9999/(maxShares-minShares) }

// set writes the limits. A fresh group is unlimited already.
func (g Group) set(limits []limit, fresh bool) error {
	var errs []error
	for _, l := range limits {
		if !fresh || l.value != unlimited {
			errs = append(errs, g.setOne(l))
		}
	}
	return errors.Join(errs...)
}

func (g Group) setOne(l limit) error { return g.spell(l, g.write) }

// spell passes to write each file that a limit is in, with its content.
func (g Group) spell(l limit, write func(file, value string) error) error {
	value := strconv.FormatInt(l.value, 10)
	if l.value == unlimited && (g.h.v2 || l.control == pidsMax) {
		value = "max"
	}
	switch l.control {
	case cpuShares:
		return write(g.pick("cpu.shares", "cpu.weight"), g.pick(value, strconv.FormatInt(weight(l.value), 10)))
	case cpuQuota:
		period := strconv.FormatInt(l.unit, 10)
		if g.h.v2 {
			return write("cpu.max", value+" "+period)
		}
		// v1 checks each write against the group's children, so a new period may be accepted only after the quota.
		if write("cpu.cfs_period_us", period) == nil {
			return write("cpu.cfs_quota_us", value)
		}
		return errors.Join(write("cpu.cfs_quota_us", value), write("cpu.cfs_period_us", period))
	case memoryMax:
		return write(g.pick("memory.limit_in_bytes", "memory.max"), value)
	case memoryMin:
		return write("memory.min", value)
	case memoryLow:
		return write("memory.low", value)
	case memoryHigh:
		return write("memory.high", value)
	case pidsMax:
		return write("pids.max", value)
	case hugePagesMax:
		return g.limitHugePages("hugetlb."+pageSizeName(l.unit), value, write)
	case allowedCPUs:
		return write("cpuset.cpus", l.cpus)
	}
	return nil
}

// limitHugePages also bounds the pages that are reserved, as Linux can since 5.7. A mapping then fails, where
// otherwise its first use would kill the process.
func (g Group) limitHugePages(prefix, value string, write func(file, value string) error) error {
	suffix := g.pick(".limit_in_bytes", ".max")
	if err := write(prefix+".rsvd"+suffix, value); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return write(prefix+suffix, value)
}

func pageSizeName(size int64) string {
	switch {
	case size >= 1<<30:
		return fmt.Sprintf("%dGB", size>>30)
	case size >= 1<<20:
		return fmt.Sprintf("%dMB", size>>20)
	}
	return fmt.Sprintf("%dKB", size>>10)
}
