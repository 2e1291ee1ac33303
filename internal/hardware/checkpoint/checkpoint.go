// Package checkpoint keeps who holds which device, CPU, memory and claim in the upstream kubelet's own files and formats.
// With one record for both agents, a swap in either direction cannot hand anything out twice.
package checkpoint

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/store"
	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
)

func edit(s *inventory.Checkpoint, uid types.UID, name string, change func(*inventory.Container)) {
	if s.Pods[uid] == nil {
		s.Pods[uid] = inventory.Pod{}
	}
	container := s.Pods[uid][name]
	change(&container)
	s.Pods[uid][name] = container
}

const deviceFileName = "kubelet_internal_checkpoint"

// Files is a hardware.Store.
type Files struct {
	machine                       *placement.Machine
	devices, cpus, memory, claims file
}

// Open reads the files. What was assigned under a policy that is no longer configured is dropped.
func Open(root, deviceDir string, machine *placement.Machine) (*Files, inventory.Checkpoint, error) {
	f := &Files{
		machine: machine,
		devices: file{path: filepath.Join(deviceDir, deviceFileName)},
		cpus:    file{path: filepath.Join(root, "cpu_manager_state")},
		claims:  file{path: filepath.Join(root, "dra_manager_state")},
		memory:  file{path: filepath.Join(root, "memory_manager_state")},
	}
	state := inventory.Checkpoint{Pods: map[types.UID]inventory.Pod{}}
	err := errors.Join(f.readDevices(&state), f.readCPUs(&state), f.readMemory(&state), f.readClaims(&state))
	return f, state, err
}

// NeverUsed reports whether no agent has run on this machine, or its folders have been wiped since. The checkpoint
// alone cannot tell, since it is not written on a node without plugins. Ask before any socket is opened.
func NeverUsed(root, deviceDir string) bool {
	absent := func(path ...string) bool {
		_, err := os.Stat(filepath.Join(path...))
		return errors.Is(err, fs.ErrNotExist)
	}
	return absent(deviceDir, deviceFileName) && (absent(deviceDir) || absent(root, "pod-resources"))
}

// Save returns once the state is on disk. It writes only the files that change.
func (f *Files) Save(state inventory.Checkpoint) error {
	return errors.Join(f.writeDevices(state), f.writeCPUs(state), f.writeMemory(state), f.writeClaims(state))
}

type file struct {
	path    string
	content []byte // nil if there is no file
}

// read leaves the value empty if the file is absent or damaged.
func read[T any](f *file) (value T, err error) {
	if f.content, err = os.ReadFile(f.path); errors.Is(err, fs.ErrNotExist) {
		return value, nil
	} else if err != nil {
		return value, err
	}
	if err := json.Unmarshal(f.content, &value); err != nil {
		return *new(T), f.setAside(err)
	}
	return value, nil
}

func (f *file) setAside(damage error) error {
	slog.Warn("Set a damaged checkpoint aside", "file", f.path, "err", damage)
	f.content = nil
	return store.SetAside(f.path)
}

func write[T any](f *file, value T) error {
	content, err := json.Marshal(value)
	if err != nil || bytes.Equal(content, f.content) {
		return err
	}
	if err = os.MkdirAll(filepath.Dir(f.path), 0o750); err == nil {
		err = store.WriteFile(f.path, content, 0o600)
	}
	if err == nil {
		f.content = content
	}
	return err
}

func (f *file) remove() error {
	f.content = nil
	return os.Remove(f.path)
}
