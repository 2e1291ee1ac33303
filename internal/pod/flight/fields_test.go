package flight

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"pgregory.net/rapid"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

var rewrite = flag.Bool("rewrite", false, "write this build's answers into testdata")

func golden(t *testing.T, file, got string) {
	t.Helper()
	if *rewrite {
		if err := os.WriteFile(file, []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	want, _ := os.ReadFile(file)
	if diff := cmp.Diff(string(want), got); diff != "" {
		t.Errorf("%s (-want +got); if the change is right, run with -rewrite:\n%s", file, diff)
	}
}

// The list is the format, and all that a recording can quote. A line may be added. To rename or remove one, or to
// renumber a constant, makes stored recordings unreadable.
func TestFieldsAreAsListed(t *testing.T) {
	var lines []string
	met := map[reflect.Type]bool{}
	var walk func(reflect.Type)
	walk = func(owner reflect.Type) {
		if met[owner] || leaves[owner] != nil {
			return
		}
		met[owner] = true
		ours := strings.HasPrefix(owner.PkgPath(), "cleat/")
		switch owner.Kind() {
		case reflect.Map:
			if owner.Key().Kind() != reflect.String && leaves[owner.Key()] == nil {
				t.Errorf("the keys of %s cannot be written", owner)
			}
			fallthrough
		case reflect.Pointer, reflect.Slice:
			walk(owner.Elem())
		case reflect.Array, reflect.Func, reflect.Chan:
			t.Errorf("%s cannot be written", owner)
		case reflect.Struct:
			for field := range owner.Fields() {
				if !field.IsExported() && owner != reflect.TypeFor[Moment]() {
					t.Errorf("%s.%s would be lost", owner, field.Name)
				}
			}
			for _, f := range fieldsOf(owner) {
				if kind := owner.Field(f.index).Type; ours || f.treatment != blanked {
					lines = append(lines, fmt.Sprintln(owner.Name()+"."+f.name, kind, map[treatment]string{prose: "(vetted)", annotations: "(cleat's own)"}[f.treatment]))
				}
				walk(owner.Field(f.index).Type)
			}
		default:
		}
	}
	for _, root := range append([]reflect.Type{reflect.TypeFor[Moment]()}, variants...) {
		walk(root)
	}
	slices.Sort(lines)
	numbers := fmt.Sprintf("State %d\nStage %d\nHoldupKind %d\nVolumePhase %d\nContact %d\nRole %d\n",
		[]plan.State{plan.Created, plan.Running, plan.Exited, plan.Unknown}, []plan.Stage{plan.Alive, plan.Ending, plan.Released, plan.Cleared, plan.Gone},
		[]plan.HoldupKind{plan.BehindOlderSelf, plan.BehindLeavingPods, plan.NodeUnfit, plan.ResizeDeferred, plan.ResizeInfeasible},
		[]plan.VolumePhase{plan.VolumeReady, plan.VolumeWaiting, plan.VolumeFailed}, []plan.Contact{plan.NoAnswerYet, plan.ServerAway, plan.ServerAnswers},
		[]podspec.Role{podspec.Main, podspec.Init, podspec.Sidecar, podspec.Ephemeral})
	golden(t, "testdata/fields.txt", strings.ReplaceAll(strings.Join(lines, ""), " \n", "\n")+numbers)
}

// fill sets all that can be set. Each plain string gets its field's name behind the mark.
func fill(value reflect.Value, field string, skip func() bool) {
	switch kind := value.Kind(); {
	case !value.CanSet(), leaves[value.Type()] != nil, skip():
	case kind == reflect.Pointer:
		value.Set(reflect.New(value.Type().Elem()))
		fill(value.Elem(), field, skip)
	case kind == reflect.Slice:
		value.Set(reflect.MakeSlice(value.Type(), 2, 2))
		fill(value.Index(0), field, skip)
	case kind == reflect.Map:
		key, element := reflect.New(value.Type().Key()).Elem(), reflect.New(value.Type().Elem()).Elem()
		fill(key, field, skip)
		first := true // a nil in a map counts as no entry
		fill(element, field, func() bool { defer func() { first = false }(); return !first && skip() })
		value.Set(reflect.MakeMap(value.Type()))
		value.SetMapIndex(key, element)
	case kind == reflect.Struct:
		for each, inner := range value.Fields() {
			fill(inner, each.Name, skip)
		}
	case value.Type() == reflect.TypeFor[string]():
		value.SetString("MARK:" + field + ":")
	case value.CanInt():
		value.SetInt(1)
	case kind == reflect.Bool:
		value.SetBool(true)
	}
}

func TestOnlyNamesAreRecordedOfAPod(t *testing.T) {
	moment := &Moment{Pod: &v1.Pod{}}
	fill(reflect.ValueOf(moment.Pod).Elem(), "", func() bool { return false })
	parts := strings.Split(string(new(Scribe).Append(nil, moment)), "MARK:")
	for _, rest := range parts[1:] {
		if field, _, _ := strings.Cut(rest, ":"); !slices.Contains(names, field) {
			t.Errorf("the text in %s is recorded", field)
		}
	}
	if len(parts) < 10 {
		t.Errorf("even the names are missing: %s", parts)
	}
}

func TestWhatIsReadIsWhatWasWritten(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		var scribe Scribe
		var written []*Moment
		content := AppendHeader(nil, Header{})
		for i := range rapid.IntRange(1, 4).Draw(t, "moments") {
			moment := &Moment{}
			fill(reflect.ValueOf(moment).Elem(), "", func() bool { return random.IntN(3) == 0 })
			moment.Pod = &v1.Pod{Spec: v1.PodSpec{ActiveDeadlineSeconds: new(int64(i))}}
			content, written = scribe.Append(content, moment), append(written, moment)
		}
		err := Read(content, func(entry Entry) {
			var d differ
			if d.diff(reflect.ValueOf(entry.Moment), reflect.ValueOf(written[0]), place{}) {
				t.Errorf("this was lost: %s", d.out)
			}
			written = written[1:]
		})
		if err != nil || len(written) > 0 {
			t.Errorf("%d moments are missing: %v", len(written), err)
		}
	})
}
