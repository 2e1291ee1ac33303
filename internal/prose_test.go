package internal

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	// searching matches the functions that look inside a text.
	searching = regexp.MustCompile(`^(strings\.(Contains|Has|Cut|Index|LastIndex|Split|Fields|Replace|TrimPrefix|TrimSuffix|EqualFold)|regexp\.Match|fmt\.Sscan)|\.(Match|Find)\w*String`)
	// prose matches an expression that ends in a message or a reason.
	prose = regexp.MustCompile(`(^|\.)(?i:message|reason|why|detail|words|error)(\(\)|\.String\(\))?\)*$`)
	// interpreters read what other programs say, each for one kind of program.
	interpreters = []string{"runtime/cri", "base/yamlfile"}
)

func TestNoCodeLooksInsideAMessage(t *testing.T) {
	for _, name := range goList(t, "-f", `{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}`, "./...", "../cmd/...") {
		if name == "" || slices.ContainsFunc(interpreters, func(folder string) bool { return strings.HasSuffix(filepath.Dir(name), folder) }) {
			continue
		}
		positions := token.NewFileSet()
		file, err := parser.ParseFile(positions, name, nil, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			call, ok := node.(*ast.CallExpr)
			if !ok || len(call.Args) == 0 || !searching.MatchString(types.ExprString(call.Fun)) {
				continue
			}
			if text := types.ExprString(call.Args[0]); prose.MatchString(text) {
				t.Errorf("%s looks inside %s: give that a typed field instead", positions.Position(call.Pos()), text)
			}
		}
	}
}
