// Package checkpoint keeps who holds which device, CPU and memory in the upstream kubelet's own files and formats.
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
	"cleat/internal/hardware/placement"
)

// Pod holds a pod's share, by container.
type Pod map[string]Container

// Container is what a container holds.
type Container struct {
	placement.Grant
	// Answers holds each plugin's ContainerAllocateResponse, encoded, by resource.
	Answers map[string][]byte
}

// State is all that the files hold.
type State struct {
	Pods map[types.UID]Pod
	// Offered lists each plugin's healthy devices, by resource.
	Offered map[string][]string
}

func (s *State) edit(uid types.UID, name string, change func(*Container)) {
	if s.Pods[uid] == nil {
		s.Pods[uid] = Pod{}
	}
	container := s.Pods[uid][name]
	change(&container)
	s.Pods[uid][name] = container
}

// Files is not safe for concurrent use.
type Files struct {
	machine               *placement.Machine
	devices, cpus, memory file
}

// Open reads the files. What was assigned under a policy that is no longer configured is dropped.
func Open(root, deviceDir string, machine *placement.Machine) (*Files, State, error) {
	f := &Files{
		machine: machine,
		devices: file{path: filepath.Join(deviceDir, "kubelet_internal_checkpoint")},
		cpus:    file{path: filepath.Join(root, "cpu_manager_state")},
		memory:  file{path: filepath.Join(root, "memory_manager_state")},
	}
	state := State{Pods: map[types.UID]Pod{}}
	err := errors.Join(f.readDevices(&state), f.readCPUs(&state), f.readMemory(&state))
	return f, state, err
}

// Save returns once the state is on disk. It writes only the files that change.
func (f *Files) Save(state State) error {
	return errors.Join(f.writeDevices(state), f.writeCPUs(state), f.writeMemory(state))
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
		slog.Warn("Set a damaged checkpoint aside", "file", f.path, "err", err)
		f.content = nil
		return *new(T), store.SetAside(f.path)
	}
	return value, nil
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
