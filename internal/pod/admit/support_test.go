package admit

import (
	"flag"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

var update = flag.Bool("update", false, "rewrite the table in docs/pods.md")

func TestEveryFieldOfPodSpecHasOneRule(t *testing.T) {
	reached := map[*rule]map[string]bool{}
	var walk func(reflect.Type, string)
	walk = func(owner reflect.Type, path string) {
		for owner.Kind() == reflect.Pointer || owner.Kind() == reflect.Slice {
			owner = owner.Elem()
		}
		if !isPodPart(owner) {
			return
		}
		for field := range owner.Fields() {
			name, rule := ruleFor(owner, field)
			switch {
			case name == "":
				walk(field.Type, path)
				continue
			case rule == nil:
				t.Errorf("%s.%s, of %s, is neither honoured, the control plane's nor refused", path, name, owner.Name())
				continue
			case rule.status == honoured:
				walk(field.Type, path+"."+name)
			}
			if reached[rule] == nil {
				reached[rule] = map[string]bool{}
			}
			reached[rule][name] = true
		}
	}
	walk(reflect.TypeFor[v1.PodSpec](), "spec")
	for i, rule := range support {
		for name := range strings.FieldsSeq(rule.fields) {
			if !reached[&support[i]][name] {
				t.Errorf("the rule for %s.%s is never used", rule.owner, name)
			}
		}
	}
}

func TestTheDocsShowTheTable(t *testing.T) {
	const path, marker = "../../../docs/pods.md", "<!-- The rest is generated: go test ./internal/pod/admit -update -->\n"
	var tables strings.Builder
	for _, section := range []struct {
		status  status
		heading string
	}{{refused, "Refused"}, {controlPlane, "Left to the control plane"}, {honoured, "Honoured, with a condition"}} {
		fmt.Fprintf(&tables, "\n### %s\n\n", section.heading)
		var notes []string
		fields := map[string][]string{}
		for _, rule := range support {
			if rule.status != section.status || rule.status == honoured && rule.note == "" {
				continue
			}
			for _, value := range rule.accepts {
				rule.note += "; `" + value + "` is accepted"
			}
			if fields[rule.note] == nil {
				notes = append(notes, rule.note)
			}
			fields[rule.note] = append(fields[rule.note], "`"+rule.owner+"."+strings.ReplaceAll(rule.fields, " ", "`, `")+"`")
		}
		for _, note := range notes {
			fmt.Fprintf(&tables, "- %s.\n", strings.TrimSuffix(strings.Join(fields[note], "; ")+": "+note, ": "))
		}
	}
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	prose, shown, _ := strings.Cut(string(page), marker)
	switch {
	case *update:
		if err := os.WriteFile(path, []byte(prose+marker+tables.String()), 0o600); err != nil {
			t.Fatal(err)
		}
	case shown != tables.String():
		t.Error("docs/pods.md is out of date: run go test ./internal/pod/admit -update")
	}
}
