package explain

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"testing"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// constants lists the values of a string type's constants, from its package's source.
func constants[T ~string](t *testing.T, folder string) (values []T) {
	t.Helper()
	names, err := filepath.Glob(folder + "/*.go")
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range names {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			spec, _ := node.(*ast.ValueSpec)
			if spec == nil || len(spec.Values) == 0 {
				continue
			}
			kind, _ := spec.Type.(*ast.Ident)
			if literal, ok := spec.Values[0].(*ast.BasicLit); ok && kind.String() == reflect.TypeFor[T]().Name() {
				value, _ := strconv.Unquote(literal.Value)
				values = append(values, T(value))
			}
		}
	}
	if len(values) == 0 {
		t.Fatalf("%s has no constants of type %v", folder, reflect.TypeFor[T]())
	}
	return values
}

func TestEveryCauseStepAndWaitHasItsWords(t *testing.T) {
	for _, cause := range constants[podspec.Cause](t, "../podspec") {
		if causes[cause].diagnosis == "" || causes[cause].advice == "" {
			t.Errorf("the cause %s has no diagnosis, or no advice", cause)
		}
	}
	for _, kind := range constants[plan.Kind](t, "../plan") {
		if stepVerbs[kind].do == "" || stepVerbs[kind].doing == "" {
			t.Errorf("the step %s has no verbs", kind)
		}
	}
	s := newSubject(ready(), Options{Now: now})
	for _, cause := range constants[plan.Cause](t, "../plan") {
		if s.aboutWait(plan.Wait{Cause: cause}) == s.aboutWait(plan.Wait{Cause: "Unheard"}) {
			t.Errorf("the wait %s has no words of its own", cause)
		}
	}
}

// reword replaces every sentence in a snapshot, and returns those that were there.
func reword(view *podview.Pod, text string) (before []string) {
	var walk func(value reflect.Value, field string)
	walk = func(value reflect.Value, field string) {
		switch value.Kind() {
		case reflect.Pointer:
			walk(value.Elem(), field)
		case reflect.Slice:
			for i := range value.Len() {
				walk(value.Index(i), field)
			}
		case reflect.Struct:
			for i := range value.NumField() {
				if field := value.Type().Field(i); field.IsExported() {
					walk(value.Field(i), field.Name)
				}
			}
		case reflect.String:
			if value.String() != "" && slices.Contains([]string{"Message", "Detail", "Words", "Output", "Subject", "Unreported"}, field) {
				before = append(before, value.String())
				value.SetString(text)
			}
		default:
		}
	}
	walk(reflect.ValueOf(view), "")
	return before
}

// diagnosis is an explanation without the parts that quote messages.
func diagnosis(view *podview.Pod) Pod {
	explanation := OfPod(view, Options{Now: now})
	explanation.Timeline = nil
	for i := range explanation.Findings {
		explanation.Findings[i].Cause = ""
	}
	for i := range explanation.Incidents {
		explanation.Incidents[i].Cause = ""
	}
	return explanation
}

// Each story is told in words that mean nothing, and in those of every other story.
func TestRewordingChangesNoDiagnosis(t *testing.T) {
	texts := []string{"lorem ipsum"}
	for _, c := range stories() {
		texts = append(texts, reword(c.view, "")...)
	}
	for _, text := range texts {
		reworded := stories()
		for i, c := range stories() {
			reword(reworded[i].view, text)
			if got, want := diagnosis(reworded[i].view), diagnosis(c.view); !reflect.DeepEqual(got, want) {
				t.Errorf("with the words %q:\n got %+v\nwant %+v", text, got.Findings, want.Findings)
			}
		}
	}
}
