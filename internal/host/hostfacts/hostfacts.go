// Package hostfacts reads what admission must know of the machine, so that package admit can stay pure.
package hostfacts

import (
	"bytes"
	"os"

	"golang.org/x/sys/unix"

	"cleat/internal/pod/admit"
)

// Options are the settings that bear on admission.
type Options struct {
	AllowedUnsafeSysctls                []string
	StaticCPUPolicy, StaticMemoryPolicy bool
	GatesOff                            []string
	LimitedSwap                         bool
}

// Read never fails: what cannot be read is taken to be absent.
func Read(options Options) admit.Host {
	host := admit.Host{
		UnsafeSysctls: options.AllowedUnsafeSysctls,
		StaticCPU:     options.StaticCPUPolicy,
		StaticMemory:  options.StaticMemoryPolicy,
		GatesOff:      options.GatesOff,
		AppArmor:      appArmorEnabled(),
	}
	var name unix.Utsname
	if unix.Uname(&name) == nil {
		host.Kernel = unix.ByteSliceToString(name.Release[:])
	}
	var memory unix.Sysinfo_t
	if options.LimitedSwap && unix.Sysinfo(&memory) == nil {
		host.Swap = memory.Totalswap > 0
	}
	return host
}

// appArmorEnabled asks what runtimes ask: the kernel enforces it, and its control folder is within reach.
func appArmorEnabled() bool {
	if _, err := os.Stat("/sys/kernel/security/apparmor"); err != nil {
		return false
	}
	enabled, err := os.ReadFile("/sys/module/apparmor/parameters/enabled")
	return err == nil && bytes.HasPrefix(enabled, []byte("Y"))
}
