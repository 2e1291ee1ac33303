// Package mounttest lets tests mount things without touching the machine's mounts.
package mounttest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const insideVariable = "CLEAT_TEST_IN_MOUNT_NAMESPACE"

// Isolate runs the test binary again in a private mount namespace, and exits with its result. It returns in that
// second process, or at once without root. Call it first in TestMain.
func Isolate() {
	if os.Getenv(insideVariable) != "" || os.Geteuid() != 0 {
		return
	}
	child := exec.Command("/proc/self/exe", os.Args[1:]...)
	child.Env = append(os.Environ(), insideVariable+"=1")
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
	err := child.Run()
	if _, ran := errors.AsType[*exec.ExitError](err); err != nil && !ran {
		fmt.Fprintln(os.Stderr, "cannot make a mount namespace:", err)
	}
	os.Exit(child.ProcessState.ExitCode())
}

// Dir returns a folder on a shared mount of its own, as a node's folders are. It goes, with every mount
// below it, when the test ends.
func Dir(t testing.TB) string {
	t.Helper()
	if os.Getenv(insideVariable) == "" {
		t.Skip("mounting needs root")
	}
	dir := t.TempDir()
	Must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755"))
	t.Cleanup(func() { Must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	Must(t, unix.Mount("", dir, "", unix.MS_SHARED, ""))
	return dir
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Write makes a file and the folders above it.
func Write(t testing.TB, path, content string) {
	t.Helper()
	Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	Must(t, os.WriteFile(path, []byte(content), 0o644))
}

// Holds checks a file's content.
func Holds(t testing.TB, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

// Owned checks a file's permission bits, user and group, following links.
func Owned(t testing.TB, path string, mode, uid, gid uint32) {
	t.Helper()
	var stat unix.Stat_t
	Must(t, unix.Stat(path, &stat))
	if got := stat.Mode & 0o7777; got != mode || stat.Uid != uid || stat.Gid != gid {
		t.Errorf("%s is %04o %d:%d, want %04o %d:%d", path, got, stat.Uid, stat.Gid, mode, uid, gid)
	}
}

// Bind mounts source, with the mounts below it, on a new folder.
func Bind(t testing.TB, source, target string) {
	t.Helper()
	Must(t, os.MkdirAll(target, 0o755))
	Must(t, unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, ""))
}

// Mounts lists the mount points at and below dir.
func Mounts(t testing.TB, dir string) []string {
	t.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	Must(t, err)
	var points []string
	for _, mount := range mounts {
		points = append(points, mount.Mountpoint)
	}
	return points
}

// LoopDevice returns a blank block device. The kernel removes it once nothing has it open, however the test ends.
func LoopDevice(t testing.TB) (device, file string) {
	t.Helper()
	file = filepath.Join(t.TempDir(), "disk")
	Must(t, os.WriteFile(file, nil, 0o600))
	Must(t, os.Truncate(file, 16<<20))
	out, err := exec.Command("losetup", "--find", "--show", file).Output()
	if err != nil {
		t.Skipf("this machine has no loop devices: %v", err)
	}
	device = strings.TrimSpace(string(out))
	held, err := os.Open(device)
	Must(t, err)
	t.Cleanup(func() { _ = held.Close() })
	Must(t, exec.Command("losetup", "--detach", device).Run())
	return device, file
}
