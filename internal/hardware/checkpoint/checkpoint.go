// Package checkpoint keeps who holds which device, CPU, memory and claim in the upstream kubelet's own files and formats.
// With one record for both agents, a swap in either direction cannot hand anything out twice.
package checkpoint

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/dirwatch"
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
	// writing keeps Keep from bringing back what Save has just replaced.
	writing sync.Mutex
}

// Open reads the files. What was assigned under a policy that is not configured is shelved.
func Open(root, deviceDir string, machine *placement.Machine) (*Files, inventory.Checkpoint, error) {
	f := &Files{
		machine: machine,
		devices: file{path: filepath.Join(deviceDir, deviceFileName)},
		cpus:    file{path: filepath.Join(root, "cpu_manager_state")},
		claims:  file{path: filepath.Join(root, "dra_manager_state")},
		memory:  file{path: filepath.Join(root, "memory_manager_state")},
	}
	state := inventory.Checkpoint{Pods: map[types.UID]inventory.Pod{}}
	f.readDevices(&state)
	f.readClaims(&state)
	err := errors.Join(f.readCPUs(&state), f.readMemory(&state))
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
	f.writing.Lock()
	defer f.writing.Unlock()
	return errors.Join(f.writeDevices(state), f.writeCPUs(state), f.writeMemory(state), f.writeClaims(state))
}

// Keep writes again each file that is removed or overwritten, until the context ends.
func (f *Files) Keep(ctx context.Context) {
	var keepers sync.WaitGroup
	for _, one := range []*file{&f.devices, &f.cpus, &f.memory, &f.claims} {
		keepers.Go(func() {
			dirwatch.Keep(ctx, filepath.Dir(one.path), func() error {
				f.writing.Lock()
				defer f.writing.Unlock()
				if found, _ := store.ReadFile(one.path); one.content == nil || bytes.Equal(found, one.content) {
					return nil
				}
				return one.replace(one.content)
			})
		})
	}
	keepers.Wait()
}

type file struct {
	path    string
	content []byte // nil if there is no file
}

// read leaves the value empty if the file is absent or damaged.
func read[T any](f *file) (value T) {
	var err error
	if f.content, err = store.ReadFile(f.path); err == nil {
		err = json.Unmarshal(f.content, &value)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		f.setAside(err)
		return *new(T)
	}
	return value
}

func (f *file) setAside(damage error) {
	slog.Warn("Set a damaged checkpoint aside", "file", f.path, "err", errors.Join(damage, store.SetAside(f.path)))
	f.content = nil
}

func write[T any](f *file, value T) error {
	content, err := json.Marshal(value)
	if err != nil || bytes.Equal(content, f.content) {
		return err
	}
	return f.replace(content)
}

func (f *file) replace(content []byte) error {
	err := store.MakeDir(filepath.Dir(f.path), 0o750)
	if err == nil {
		err = store.WriteFile(f.path, content, 0o600)
	}
	if err == nil {
		f.content = content
	}
	return err
}
