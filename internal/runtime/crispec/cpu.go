package crispec

import "math"

// The kernel's bounds on CPU shares, and its smallest quota in microseconds.
const (
	minShares = 2
	maxShares = 262144
	minQuota  = 1000
)

// DefaultCPUPeriod is the period of CPU quotas, in microseconds, unless another is configured.
const DefaultCPUPeriod = 100_000

// CPUShares is the cgroup v1 weight of a CPU request.
func CPUShares(milliCPU int64) int64 {
	return min(max(min(milliCPU, maxShares)*1024/1000, minShares), maxShares)
}

// CPUQuota is the time that a CPU limit allows in each period, both in microseconds. It is 0 for no limit.
func CPUQuota(milliCPU, period int64) int64 {
	if milliCPU <= 0 || period <= 0 {
		return 0
	}
	return max(min(milliCPU, math.MaxInt64/period)*period/1000, minQuota)
}
