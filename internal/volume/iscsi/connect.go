package iscsi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"cleat/internal/base/sched"
)

const (
	// diskPatience is for the kernel to show a disk that it has found, and multipathPatience for multipathd to take it.
	diskPatience, multipathPatience = 10 * time.Second, 10 * time.Second
	lookPeriod                      = 100 * time.Millisecond
)

// ErrHeld means that something on the node has the disk mounted, or has built another device on it.
var ErrHeld = errors.New("the disk is still in use")

// Connect logs in at each portal that has no session yet, and returns the disk's device. One portal is enough.
func (l LUN) Connect(ctx context.Context, chap CHAP) (device string, err error) {
	var failures []error
	for _, portal := range l.Portals {
		if err := l.connectAt(ctx, portal, chap); err != nil {
			failures = append(failures, fmt.Errorf("iSCSI target %s at %s: %w", l.Target, portal, err))
		}
	}
	if len(failures) == len(l.Portals) {
		return "", errors.Join(failures...)
	}
	if len(failures) > 0 {
		slog.Warn("An iSCSI disk lacks some of its paths", "volume", l.Volume, "error", errors.Join(failures...))
	}
	if paths := l.paths(ctx); len(l.Portals) > 1 {
		await(ctx, multipathPatience, func() bool { name, _ := multipathOf(paths); return name != "" })
	}
	return l.Device(ctx)
}

func (l LUN) connectAt(ctx context.Context, portal string, chap CHAP) error {
	if len(l.sessions(ctx, portal)) == 0 {
		if l.InitiatorName != "" && !inUse(l.Interface) {
			if err := l.copyInterface(ctx); err != nil {
				return err
			}
		}
		if err := l.logIn(ctx, portal, chap); err != nil {
			return err
		}
	}
	sessions := l.sessions(ctx, portal)
	if len(sessions) == 0 {
		return errors.New("the login left no session")
	}
	if err := sessions[0].scan(l.Number); err != nil {
		return err
	}
	if !await(ctx, diskPatience, func() bool { return len(sessions[0].disks(fmt.Sprint(l.Number))) > 0 }) {
		return fmt.Errorf("it has no disk with LUN %d", l.Number)
	}
	return nil
}

func inUse(iface string) bool {
	return slices.ContainsFunc(glob("/sys/class/iscsi_session/session*"), func(dir string) bool { return attribute(dir, "ifacename") == iface })
}

func await(ctx context.Context, patience time.Duration, happened func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for !happened() {
		if !sched.Sleep(ctx, lookPeriod) {
			return false
		}
	}
	return true
}

// Device is the path of a connected disk: the multipath device, if there is one.
func (l LUN) Device(ctx context.Context) (string, error) {
	paths := l.paths(ctx)
	if len(paths) == 0 {
		return "", fmt.Errorf("LUN %d of iSCSI target %s is not connected", l.Number, l.Target)
	}
	if name, _ := multipathOf(paths); name != "" {
		return filepath.Join("/dev/mapper", name), nil
	}
	return filepath.Join("/dev", paths[0]), nil
}

// Remove takes the disk's devices from the node, unless they are held.
func (l LUN) Remove(ctx context.Context) error {
	paths := l.paths(ctx)
	if name, joined := multipathOf(paths); name != "" {
		if _, err := run(ctx, "multipath", "-f", name); err != nil {
			return fmt.Errorf("%w: multipath: %w", ErrHeld, err)
		}
		paths = slices.Compact(slices.Sorted(slices.Values(append(paths, joined...))))
	}
	if i := slices.IndexFunc(paths, isHeld); i >= 0 {
		return fmt.Errorf("%w, as %s", ErrHeld, paths[i])
	}
	for _, path := range paths {
		if err := os.WriteFile(filepath.Join("/sys/block", path, "device/delete"), []byte("1"), 0); err != nil {
			return err
		}
	}
	return nil
}

// isHeld sees a mount in any namespace. Closing the device also writes out what the node has cached of it.
func isHeld(name string) bool {
	device, err := os.OpenFile(filepath.Join("/dev", name), os.O_RDONLY|os.O_EXCL|unix.O_NONBLOCK, 0)
	if err == nil {
		_ = device.Close()
	}
	return errors.Is(err, unix.EBUSY)
}

// LogOut ends the sessions that nothing else needs. One with a held disk is needed: the node may have booted from it.
// While other volumes have the target, so is one with any disk. Then the volume's own interface goes, if it is unused.
func (l LUN) LogOut(ctx context.Context, targetIsShared bool) error {
	for _, portal := range l.Portals {
		interfaces, needed := []string{l.Interface}, false
		for _, s := range l.sessions(ctx, portal) {
			disks := s.disks("*")
			interfaces = append(interfaces, cmp.Or(attribute(string(s), "ifacename"), l.Interface))
			needed = needed || targetIsShared && len(disks) > 0 || slices.ContainsFunc(disks, isHeld)
		}
		if needed {
			continue
		}
		for _, iface := range slices.Compact(interfaces) {
			if err := nodeRecord(portal, l.Target, iface).logOut(ctx); err != nil {
				return err
			}
		}
	}
	if l.InitiatorName == "" || l.Interface != l.ownInterface() || inUse(l.Interface) {
		return nil
	}
	return ignoring(interfaceRecord(l.Interface).do(ctx, "-o", "delete"), noSession, noRecord)
}
