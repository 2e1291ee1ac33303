package iscsi

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// session is a login's folder in /sys.
type session string

// attribute is empty if it cannot be read, as while its session ends.
func attribute(path ...string) string {
	content, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(content))
}

func glob(pattern ...string) []string {
	matches, _ := filepath.Glob(filepath.Join(pattern...))
	return matches
}

// sessions finds the logins to the disk's target at a portal, whichever volume made them.
func (l LUN) sessions(ctx context.Context, portal string) (found []session) {
	host, port, _ := net.SplitHostPort(portal)
	addresses, _ := net.DefaultResolver.LookupHost(ctx, host)
	addresses = append(addresses, host)
	for _, dir := range glob("/sys/class/iscsi_session/session*") {
		if attribute(dir, "targetname") != l.Target || l.InitiatorName != "" && attribute(dir, "initiatorname") != l.InitiatorName {
			continue
		}
		reaches := func(connection string) bool {
			// A target may have sent the initiator on to another address.
			return slices.ContainsFunc([]string{"", "persistent_"}, func(kind string) bool {
				return attribute(connection, kind+"port") == port && slices.ContainsFunc(addresses, sameHost(attribute(connection, kind+"address")))
			})
		}
		if slices.ContainsFunc(glob(dir, "device/connection*/iscsi_connection/*"), reaches) {
			found = append(found, session(dir))
		}
	}
	return found
}

func sameHost(a string) func(string) bool {
	return func(b string) bool { return a == b || net.ParseIP(a) != nil && net.ParseIP(a).Equal(net.ParseIP(b)) }
}

// scan returns once the kernel has asked the target for that one disk.
func (s session) scan(number int32) error {
	device, err := filepath.EvalSymlinks(filepath.Join(string(s), "device"))
	if err != nil {
		return err
	}
	host := filepath.Base(filepath.Dir(device))
	return os.WriteFile(filepath.Join("/sys/class/scsi_host", host, "scan"), fmt.Appendf(nil, "0 0 %d", number), 0)
}

// disks names the session's block devices, such as sdb, whose LUN matches the pattern.
func (s session) disks(pattern string) (names []string) {
	for _, dir := range glob(string(s), "device/target*", "*:*:*:"+pattern, "block/*") {
		names = append(names, filepath.Base(dir))
	}
	return names
}

// paths names the block devices that lead to the disk, one for each login.
func (l LUN) paths(ctx context.Context) (names []string) {
	for _, portal := range l.Portals {
		for _, s := range l.sessions(ctx, portal) {
			names = append(names, s.disks(fmt.Sprint(l.Number))...)
		}
	}
	return names
}

// multipathOf names the device in /dev/mapper that joins these paths, if there is one, and all that it joins.
func multipathOf(paths []string) (name string, joined []string) {
	for _, path := range paths {
		for _, holder := range glob("/sys/block", path, "holders/dm-*") {
			if !strings.HasPrefix(attribute(holder, "dm/uuid"), "mpath-") {
				continue
			}
			for _, slave := range glob(holder, "slaves/*") {
				joined = append(joined, filepath.Base(slave))
			}
			return attribute(holder, "dm/name"), joined
		}
	}
	return "", nil
}
