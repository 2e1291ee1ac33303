// Package hostfacts reads what admission must know of the machine, so that package admit can stay pure.
package hostfacts

import (
	"bytes"
	"os"

	"golang.org/x/sys/unix"

	"cleat/internal/config"
	"cleat/internal/pod/admit"
)

// Read never fails: what cannot be read is taken to be absent.
func Read(cfg *config.Config) admit.Host {
	host := admit.Host{
		UnsafeSysctls: cfg.AllowedUnsafeSysctls,
		StaticCPU:     cfg.CPUManagerPolicy == "static",
		StaticMemory:  cfg.MemoryManagerPolicy == "Static",
		AppArmor:      appArmorEnabled(),
	}
	var name unix.Utsname
	if unix.Uname(&name) == nil {
		host.Kernel = unix.ByteSliceToString(name.Release[:])
	}
	var memory unix.Sysinfo_t
	if cfg.MemorySwap.SwapBehavior == "LimitedSwap" && unix.Sysinfo(&memory) == nil {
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
