package devices

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	upstream "k8s.io/kubernetes/pkg/kubelet/cm/dra/state"

	ours "cleat/internal/hardware/checkpoint"
	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
	"cleat/test/cluster"
)

// runDRATests runs Kubernetes' own tests, which bring its test driver. dra.txt names them without their [labels],
// and CLEAT_DRA is a pattern that picks among them.
func runDRATests(t *testing.T, c *cluster.Cluster) {
	if os.Getenv("CLEAT_DRA") == "" {
		t.Skip("each waits 30 s for its driver's ResourceSlices to go: run make test-dra")
	}
	proxy, err := os.ReadFile(cluster.Build(t, "cleat/test/devices/proxy"))
	cluster.Must(t, err)
	c.AddImage(t, "sig-storage/hostpathplugin:v1.17.1", cluster.Image{Files: fstest.MapFS{"hostpathplugin": {Data: proxy, Mode: 0o755}}})

	list, err := os.ReadFile(filepath.Join(cluster.Repository(), "test/devices/dra.txt"))
	cluster.Must(t, err)
	wanted := regexp.MustCompile(os.Getenv("CLEAT_DRA"))
	report := filepath.Join(c.Dir, "report.json")
	argv := []string{"ginkgo", "--no-color", "--silence-skips", "--json-report=" + report, "--timeout=25m"}
	var names []string
	for line := range strings.Lines(string(list)) {
		if name := strings.TrimSpace(line); wanted.MatchString(line) {
			const labels = `( +\[[^]]*\])*`
			names = append(names, name)
			argv = append(argv, `--focus=\[DRA\]`+labels+" +"+strings.ReplaceAll(regexp.QuoteMeta(name), " ", labels+" +")+labels+"$")
		}
	}
	argv = append(argv, "--procs="+strconv.Itoa(min(len(names), 16)), cluster.Tool("e2e.test"), "--", "--provider=skeleton", "--num-nodes=1", "--minStartupPods=-1", "--dump-logs-on-failure=false")
	output, _ := c.Command(t.Context(), argv...).CombinedOutput() // the report tells
	cluster.Must(t, os.WriteFile(filepath.Join(c.Dir, "dra.log"), output, 0o644))

	var suites []struct {
		SpecReports []struct {
			ContainerHierarchyTexts []string
			LeafNodeText, State     string
			Failure                 struct{ Message string }
		}
	}
	content, err := os.ReadFile(report)
	cluster.Must(t, err)
	cluster.Must(t, json.Unmarshal(content, &suites))
	label := regexp.MustCompile(`\[[^]]*\]`)
	for _, spec := range suites[0].SpecReports {
		name := strings.Join(strings.Fields(label.ReplaceAllString(strings.Join(append(spec.ContainerHierarchyTexts, spec.LeafNodeText), " "), "")), " ")
		if i := slices.Index(names, name); i >= 0 {
			if names = slices.Delete(names, i, i+1); spec.State != "passed" {
				t.Errorf("%s: %s: %.600s", name, spec.State, spec.Failure.Message)
			}
		}
	}
	if len(names) > 0 {
		t.Errorf("not in the report: %q", names)
	}
}

func TestUpstreamReadsTheClaimsThatCleatTookOver(t *testing.T) {
	root := t.TempDir()
	theirs, err := upstream.NewCheckpointer(root, "dra_manager_state")
	cluster.Must(t, err)
	checkpoint, err := upstream.NewCheckpoint(upstream.ClaimInfoStateList{{
		ClaimUID: "uid", ClaimName: "claim", Namespace: "default", PodUIDs: sets.New("a", "b"),
		DriverState: map[string]upstream.DriverState{"driver": {Devices: []upstream.Device{{PoolName: "p", DeviceName: "d", CDIDeviceIDs: []string{"v/c=d"}}}}},
	}})
	cluster.Must(t, err)
	cluster.Must(t, theirs.Store(checkpoint))

	files, stored, err := ours.Open(root, root, &placement.Machine{})
	cluster.Must(t, err)
	taken := inventory.New(&placement.Machine{}, stored, time.Now())
	_, err = taken.Release("a")
	cluster.Must(t, err)
	stored, _ = taken.BeginSave()
	cluster.Must(t, files.Save(stored))

	checkpoint, err = theirs.GetOrCreate()
	cluster.Must(t, err)
	claims, err := checkpoint.GetClaimInfoStateList()
	cluster.Must(t, err)
	if len(claims) != 1 || !claims[0].PodUIDs.Equal(sets.New("b")) || claims[0].DriverState["driver"].Devices[0].CDIDeviceIDs[0] != "v/c=d" {
		t.Errorf("got %+v", claims)
	}
}
