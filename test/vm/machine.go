// Package vm tests cleat on what nearly every node is, and a box cannot be: a machine of its own, booted by systemd,
// with cgroup v2, that can be shut down. QEMU runs inside a box, so the machine reaches that box and nothing else.
package vm

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"cleat/test/cluster"
)

const (
	shellAddress = "127.0.0.1:2323"
	// slowest allows for emulation on a busy machine.
	slowest = 8 * time.Minute
)

//go:embed payload
var payload embed.FS

// Machine is a running virtual machine.
type Machine struct{ box *cluster.Node }

// Boot starts the machine that rootfs.sh built in $CLEAT_VM, with /payload holding the folder of that name, the
// programs, and the given files. Writes to its disk last until the test ends. The box's port 10250 is the machine's.
func Boot(t *testing.T, box *cluster.Node, files map[string]string) *Machine {
	t.Helper()
	dir := filepath.Join(box.Dir, "payload")
	fill(t, dir, files)
	console, err := os.Create(filepath.Join(box.Dir, "console.log"))
	cluster.Must(t, err)
	// The cleanup that reads the machine's journal needs it still running, which the test's context would not allow.
	ctx, powerOff := context.WithCancel(context.WithoutCancel(t.Context()))
	qemu := box.Command(ctx, filepath.Join(cluster.Repository(), "test/vm/boot"), os.Getenv("CLEAT_VM"), dir, box.IP)
	qemu.Stdout, qemu.Stderr = console, console
	cluster.Must(t, qemu.Start())
	m := &Machine{box}
	t.Cleanup(func() {
		if t.Failed() {
			journal, _ := m.try("journalctl --no-pager -o short-precise", 30*time.Second)
			cluster.Must(t, os.WriteFile(filepath.Join(box.Dir, "journal.log"), []byte(journal), 0o644))
		}
		powerOff()
		_, _ = qemu.Wait(), console.Close()
	})
	m.WaitBoot(t, "")
	return m
}

func fill(t *testing.T, dir string, files map[string]string) {
	t.Helper()
	fixed, err := fs.Sub(payload, "payload")
	cluster.Must(t, err)
	cluster.Must(t, os.CopyFS(dir, fixed))
	run := func(argv ...string) {
		if out, err := exec.CommandContext(t.Context(), argv[0], argv[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%v: %v\n%s", argv, err, out)
		}
	}
	run("install", "-D", cluster.Cleat(), dir+"/bin/cleat")
	run("install", cluster.Tool("containerd"), cluster.Tool("containerd-shim-runc-v2"), cluster.Tool("ctr"), dir+"/bin")
	for name, source := range files {
		run("cp", "-rL", source, filepath.Join(dir, name))
	}
}

// WaitBoot waits until the machine has finished a boot other than the given one, and returns that boot's ID.
func (m *Machine) WaitBoot(t *testing.T, before string) string {
	t.Helper()
	for deadline := time.Now().Add(slowest); time.Now().Before(deadline); time.Sleep(time.Second) {
		id, err := m.try("systemctl is-active -q multi-user.target; cat /proc/sys/kernel/random/boot_id", 5*time.Second)
		if err == nil && id != before {
			return id
		}
	}
	t.Fatalf("the machine did not boot:\n%s", m.box.Log("console"))
	return ""
}

// Run runs a script as root, stopping at its first failure, and returns all its output, trimmed.
func (m *Machine) Run(t *testing.T, script string) string {
	t.Helper()
	out, err := m.try(script, slowest)
	cluster.Must(t, err)
	return out
}

func (m *Machine) try(script string, patience time.Duration) (string, error) {
	const passed = "[passed]"
	conn, err := m.box.Dial(context.Background(), "tcp", shellAddress)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := fmt.Fprintf(conn, "set -e; { %s\n} </dev/null; echo '%s'; exit\n", script, passed); err != nil {
		return "", err
	}
	reply, err := io.ReadAll(conn)
	out, ok := strings.CutSuffix(strings.TrimSpace(string(reply)), passed)
	if !ok {
		return out, errors.Join(fmt.Errorf("%s: failed:\n%s", script, out), err)
	}
	return strings.TrimSpace(out), nil
}
