package handover

import (
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"cleat/internal/pod/podview"
)

type pods struct {
	podview.Lister
	all []*podview.Pod
}

func (p pods) All() []*podview.Pod { return p.all }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestCheckpointsExistOnlyWhileCleatDoesNotRun(t *testing.T) {
	options := Options{Root: t.TempDir(), EnableServer: true}
	var resized, sketch v1.Pod
	must(t, yaml.Unmarshal([]byte(`
metadata: {uid: u, resourceVersion: "1"}
spec: {containers: [{name: c, resources: {limits: {cpu: 2}}}]}
status: {conditions: [{type: PodResizeInProgress}], containerStatuses: [{name: c, resources: {limits: {cpu: 1}}}]}`), &resized))
	must(t, Leave(options.Root, pods{all: []*podview.Pod{{Pod: &resized, Active: true}, {Pod: &sketch, Active: true}}}))
	for file, cpu := range map[string]string{allocatedFile: "2", actuatedFile: "1"} {
		content, err := os.ReadFile(filepath.Join(options.Root, file))
		must(t, err)
		var checkpoint struct{ Data string }
		must(t, json.Unmarshal(content, &checkpoint))
		if want := `{"entries":{"u":{"ContainerResources":{"c":{"limits":{"cpu":"` + cpu + `"}}},"PodLevelResources":null}}}`; checkpoint.Data != want {
			t.Errorf("%s holds %s", file, checkpoint.Data)
		}
	}

	other, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	options.Address, options.Port = "127.0.0.1", int32(other.Addr().(*net.TCPAddr).Port)
	err = Take(t.Context(), options)
	if left, _ := os.ReadDir(options.Root); err == nil || !strings.Contains(err.Error(), "stop it first") || len(left) != 2 {
		t.Errorf("beside another agent: got %v, and left %v", err, left)
	}
	must(t, other.Close())
	must(t, Take(t.Context(), options))
	if left, _ := os.ReadDir(options.Root); len(left) != 0 {
		t.Errorf("left %v", left)
	}
}
