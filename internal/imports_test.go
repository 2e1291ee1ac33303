// Package internal holds only the tests of how the packages below it may depend on each other.
package internal

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// layers lists the folders of internal/, top first. A package may import only its own layer and those below.
// docs/architecture.md explains them.
var layers = []string{
	"embedded check inspect sim",
	"agent",
	"server node source evict shutdown offline handover fleet ledger",
	"worker",
	"report launch volume device dra hardware image probe logs stats certs",
	"cri kube cgroup plugin machine host hostfacts userns manifest",
	"config document store metrics sched version",
	pureLayer,
}

const pureLayer = "explain plan podview crispec admit placement podspec layout"

// forbidden gives, for each prefix that the agent must not link, the reason.
var forbidden = map[string]string{
	"k8s.io/kubernetes":                "cleat is not a port of the kubelet",
	"k8s.io/client-go/kubernetes":      "the clientset, any typed client and their scheme link every API group",
	"k8s.io/client-go/informers":       "informers link the clientset",
	"k8s.io/apiserver":                 "it links the clientset and CEL",
	"k8s.io/cri-client":                "it links OpenTelemetry's exporters",
	"github.com/google/cadvisor":       "statistics are read from cgroups on request",
	"github.com/containerd/containerd": "cleat speaks only CRI",
	"testing":                          "test helpers stay out of the binary",
}

func goList(t *testing.T, args ...string) []string {
	t.Helper()
	out, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
	if err != nil {
		t.Fatalf("go list %v: %v", args, err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func under(path, prefix string) bool { return path == prefix || strings.HasPrefix(path, prefix+"/") }

func layerOf(path string) int {
	return slices.IndexFunc(layers, func(layer string) bool {
		return slices.ContainsFunc(strings.Fields(layer), func(folder string) bool { return under(path, "cleat/internal/"+folder) })
	})
}

func TestImportsPointDown(t *testing.T) {
	impure := []string{"os", "io/fs", "net/http", "syscall", "log", "context", "math/rand", "golang.org/x/sys", "k8s.io/client-go"}
	for _, line := range goList(t, "-f", `{{if .GoFiles}}{{.ImportPath}} {{join .Imports " "}}{{end}}`, "./...") {
		imports := strings.Fields(line)
		path, layer := imports[0], layerOf(imports[0])
		if layer < 0 {
			t.Errorf("%s has no layer: give it one here and in docs/architecture.md", path)
			continue
		}
		for _, imported := range imports[1:] {
			if under(imported, "cleat/internal") && layerOf(imported) < layer && layerOf(imported) >= 0 {
				t.Errorf("%s imports %s, which is above it: declare an interface instead", path, imported)
			}
			if layers[layer] == pureLayer && !strings.HasSuffix(path, "test") &&
				slices.ContainsFunc(impure, func(prefix string) bool { return under(imported, prefix) }) {
				t.Errorf("%s must be pure, but imports %s", path, imported)
			}
		}
	}
}

func TestAgentLinksNothingForbidden(t *testing.T) {
	for _, path := range goList(t, "-deps", "../cmd/cleat") {
		for prefix, why := range forbidden {
			if under(path, prefix) {
				t.Errorf("the agent links %s: %s", path, why)
			}
		}
	}
}
