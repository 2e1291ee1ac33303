package config

import (
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/kubelet/config/v1beta1"
)

var update = flag.Bool("update", false, "rewrite the tables in docs/configuration.md")

func TestEveryFieldHasARow(t *testing.T) {
	var walk func(prefix string, structure reflect.Type)
	walk = func(prefix string, structure reflect.Type) {
		for field := range structure.Fields() {
			path := strings.Trim(prefix+"."+jsonName(field), ".")
			switch {
			case field.Name == "TypeMeta" || slices.ContainsFunc(settings, func(s setting) bool { return s.inFile() && s.field == path }):
			case field.Type.Kind() == reflect.Struct:
				walk(path, field.Type)
			default:
				t.Errorf("%s is neither honoured, warned of nor refused", path)
			}
		}
	}
	walk("", reflect.TypeFor[v1beta1.KubeletConfiguration]())
}

func TestEveryDefaultParses(t *testing.T) {
	for _, s := range settings {
		if s.field != "" && s.initial != "" {
			if err := parse(s.in(&Config{}), []string{s.initial}); err != nil {
				t.Errorf("%s: %v", s.field, err)
			}
		}
	}
}

// The compiler cannot tell that a setting is ignored, but nothing can honour a field that nothing names.
func TestWhatIsHonouredIsRead(t *testing.T) {
	var source strings.Builder
	err := filepath.WalkDir("../..", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (path == "../../test" || path == "../../.git") {
			return fs.SkipDir
		}
		inConfig := filepath.Base(filepath.Dir(path)) == "config"
		if err != nil || filepath.Ext(path) != ".go" || strings.HasSuffix(path, "_test.go") || inConfig && entry.Name() != "load.go" {
			return err
		}
		content, err := os.ReadFile(path)
		source.Write(content)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	selectors := map[string]bool{"file": true, "dropindir": true, "featuregates": true} // this package's own business
	for _, selector := range regexp.MustCompile(`\.[A-Z]\w*`).FindAllString(source.String(), -1) {
		selectors[strings.ToLower(selector[1:])] = true
	}
	selectors["resolvconf"] = selectors["resolverconfig"]
	for _, s := range settings {
		if name := s.field[strings.LastIndex(s.field, ".")+1:]; s.support == honoured && !selectors[strings.ToLower(name)] {
			t.Errorf("nothing reads %s", s.field)
		}
	}
	asked := map[string]bool{"RotateKubeletServerCertificate": true, "CPUManagerPolicyBetaOptions": true} // by this package
	for _, gates := range gateOf {
		asked[gates[len(gates)-1]] = true
	}
	for _, match := range regexp.MustCompile(`(?:\.Gate|\.isOff|\bgated)\("(\w+)"`).FindAllStringSubmatch(source.String(), -1) {
		asked[match[1]] = true
		if group, known := gateGroupOf(match[1]); !known || group.support != honoured {
			t.Errorf("the gate %s is read, but not listed as honoured", match[1])
		}
	}
	for _, group := range gateGroups {
		for name := range strings.FieldsSeq(group.names) {
			if group.support == honoured && !asked[name] {
				t.Errorf("nothing reads the gate %s", name)
			}
		}
	}
}

func TestEveryGateOfAStageIsKnown(t *testing.T) {
	for stage, members := range stages {
		for name := range strings.FieldsSeq(members) {
			if _, known := gateGroupOf(name); !known {
				t.Errorf("%s sets %s, which is in no group", stage, name)
			}
		}
	}
}

func TestReferencePageIsCurrent(t *testing.T) {
	const page, marker = "../../docs/configuration.md", "<!-- The rest is written by: go test ./internal/config -update -->\n"
	content, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	prose, tables, _ := strings.Cut(string(content), marker)
	if *update {
		write(t, page, prose+marker+reference())
	} else if tables != reference() {
		t.Errorf("%s is out of date: run go test ./internal/config -update", page)
	}
}

func reference() string {
	var page strings.Builder
	for level, title := range []string{"Honoured", "Accepted with a warning", "Refused"} {
		fmt.Fprintf(&page, "\n## %s\n\n", title)
		var notes []string
		names := map[string][]string{}
		for _, s := range settings {
			name, note := "--"+s.flag, ": "+s.note
			if s.inFile() {
				name = s.field
			}
			if s.support == honoured {
				note = ""
			}
			if int(s.support) == level {
				if names[note] = append(names[note], "`"+name+"`"); len(names[note]) == 1 {
					notes = append(notes, note)
				}
			}
		}
		for _, note := range notes {
			fmt.Fprintf(&page, "- %s%s.\n", strings.Join(names[note], ", "), note)
		}
	}
	page.WriteString("\n## Feature gates\n\nA gate at its default is always accepted. One that is not listed here does not bear on a Linux node, and gets a warning.\n" +
		"`AllAlpha` and `AllBeta` set each gate of that stage in Kubernetes 1.37 that is not set by name, with the outcome below.\n\n" +
		"| Default | Set the other way | Gates |\n|---|---|---|\n")
	for _, group := range gateGroups {
		fmt.Fprintf(&page, "| `%t` | %s: %s | %s |\n", group.initial, []string{"Honoured", "Warned of", "Refused"}[group.support], group.note,
			strings.Join(strings.Fields(group.names), ", "))
	}
	return page.String()
}
