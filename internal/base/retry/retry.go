// Package retry holds the one formula for how long to wait after a failure. It is pure.
package retry

import "time"

// Delay is how long to wait after so many failures in a row: first, doubling up to most.
func Delay(failures int, first, most time.Duration) time.Duration {
	for ; failures > 1 && first < most; failures-- {
		first *= 2
	}
	return min(first, most)
}

// Jitter turns a random number from 0 up to 1 into between half of d and one and a half times d,
// so that nodes do not act in step.
func Jitter(d time.Duration, random float64) time.Duration {
	return d/2 + time.Duration(random*float64(d))
}
