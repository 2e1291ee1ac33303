package checkpoint

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"cleat/internal/hardware/placement"
)

func TestPinnedCPUsOutliveAnAgentWithoutThePolicyAndTheLossOfTheirFile(t *testing.T) {
	root := t.TempDir()
	path, content := filepath.Join(root, "cpu_manager_state"), []byte(`{"policyName":"static"}`)
	// A checkpoint that cannot be read does not keep the others from being.
	if err := errors.Join(os.WriteFile(path, content, 0o600), os.Mkdir(filepath.Join(root, deviceFileName), 0o700)); err != nil {
		t.Fatal(err)
	}
	if _, _, err := Open(root, root, &placement.Machine{}); err != nil {
		t.Fatal(err)
	}
	if _, err := os.Stat(path); err == nil {
		t.Error("upstream would refuse to start on the file of a policy that is off")
	}
	machine := &placement.Machine{}
	machine.StaticCPU = true
	files, _, err := Open(root, root, machine)
	if err = errors.Join(err, os.Remove(path)); err != nil {
		t.Fatal(err)
	}
	ended, end := context.WithCancel(t.Context())
	end()
	files.Keep(ended) // it mends once
	if got, err := os.ReadFile(path); !bytes.Equal(got, content) {
		t.Errorf("got %s, %v", got, err)
	}
}
