// Package internal holds only the tests of how the packages below it may depend on each other.
package internal

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// layers lists the folders of internal/, top first. A package may import its own layer, those below, and any pure
// package. docs/architecture.md explains them.
var layers = []string{
	"cli",
	"agent",
	"node server evict stats staticpod handover services shadow",
	"pod",
	"runtime",
	"volume hardware",
	"kube host plugin config",
	"base",
}

// pure lists the packages that only decide. They import nothing of cleat's but each other.
var pure = []string{
	"base/amount",
	"base/paths",
	"base/retry",
	"evict/pressure",
	"hardware/inventory",
	"hardware/placement",
	"pod/admit",
	"pod/explain",
	"pod/flight",
	"pod/plan",
	"pod/podspec",
	"pod/podview",
	"pod/redact",
	"pod/vitals",
	"runtime/cri/termination",
	"runtime/crispec",
	"services/routing",
	"shadow/judge",
	"volume/staging",
}

// impure lists what does I/O, runs beside its caller, or gives another answer each time.
var impure = []string{
	"os", "io/fs", "net/http", "syscall", "log", "context", "math/rand", "crypto/rand", "golang.org/x/sys",
	"k8s.io/client-go", "k8s.io/utils/clock",
}

// clock matches the functions that read the time or wait for it.
var clock = regexp.MustCompile(`^(time\.(Now|Since|Until|After|AfterFunc|Sleep|Tick|NewTimer|NewTicker)|metav1\.Now(Micro)?)$`)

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

func isPure(path string) bool {
	return slices.Contains(pure, strings.TrimPrefix(path, "cleat/internal/"))
}

func TestImportsPointDown(t *testing.T) {
	for _, line := range goList(t, "-f", `{{if .GoFiles}}{{.ImportPath}} {{join .Imports " "}}{{end}}`, "./...") {
		imports := strings.Fields(line)
		path, layer := imports[0], layerOf(imports[0])
		if layer < 0 {
			t.Errorf("%s has no layer: give it one here and in docs/architecture.md", path)
			continue
		}
		for _, imported := range imports[1:] {
			ours := under(imported, "cleat/internal")
			switch {
			case isPure(imported):
			case isPure(path) && (ours || slices.ContainsFunc(impure, func(prefix string) bool { return under(imported, prefix) })):
				t.Errorf("%s must be pure, but imports %s", path, imported)
			case ours && layerOf(imported) < layer:
				t.Errorf("%s imports %s, which is above it: declare an interface instead", path, imported)
			}
		}
	}
}

// A part that took the whole configuration would hide which settings it obeys, and could ask which mode it is in.
func TestOnlyAgentAndCommandsImportTheConfig(t *testing.T) {
	for _, line := range goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}} {{join .TestImports " "}}`, "./...") {
		imports := strings.Fields(line)
		path := imports[0]
		buildsParts := under(path, "cleat/internal/agent") || under(path, "cleat/internal/cli")
		if !buildsParts && slices.Contains(imports[1:], "cleat/internal/config") {
			t.Errorf("%s imports the config: declare the options that it needs, and fill them in agent/options.go", path)
		}
	}
}

func TestPurePackagesReadNoClockAndStartNoGoroutine(t *testing.T) {
	for _, folder := range pure {
		for _, name := range goList(t, "-f", `{{join .GoFiles "\n"}}`, "./"+folder) {
			positions := token.NewFileSet()
			file, err := parser.ParseFile(positions, filepath.Join(folder, name), nil, parser.SkipObjectResolution)
			if err != nil {
				t.Fatal(err)
			}
			for node := range ast.Preorder(file) {
				switch node := node.(type) {
				case *ast.GoStmt:
					t.Errorf("%s starts a goroutine", positions.Position(node.Pos()))
				case *ast.SelectorExpr:
					if function := types.ExprString(node); clock.MatchString(function) {
						t.Errorf("%s uses %s: take the time as an argument", positions.Position(node.Pos()), function)
					}
				}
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
