package explain

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// AnyNamespace stands for a namespace that the asker left out.
const AnyNamespace = "_"

// Find explains the pod that a person means, among those that are present, those that have just left, and those in the
// recording. A static pod may be named without its node. The error says what may have been meant.
func Find(present, ended []*podview.Pod, node, namespace, name string, options Options) (Pod, error) {
	named := func(view *podview.Pod) bool {
		return nameOf(view.Pod) == name || podspec.IsStatic(view.Pod) && view.Pod.Name == name+"-"+node
	}
	var recorded []*podview.Pod
	pasts := map[types.UID]Past{}
	if options.Recorded != nil {
		for _, past := range options.Recorded(name, name+"-"+node) {
			recorded, pasts[past.Last.Pod.UID] = append(recorded, past.Last), past
		}
	}
	for _, views := range [][]*podview.Pod{present, ended, recorded} {
		found := slices.DeleteFunc(slices.Clone(views), func(view *podview.Pod) bool {
			return !named(view) || namespace != AnyNamespace && view.Pod.Namespace != namespace
		})
		if len(found) == 0 {
			continue
		}
		// Of several, take the default namespace's, the exact name's, and the one that is not ending or else the latest.
		isRecorded := func(view *podview.Pod) bool { return pasts[view.Pod.UID].Last == view }
		best := slices.MinFunc(found, func(a, b *podview.Pod) int {
			return cmp.Or(podspec.TrueFirst(a.Pod.Namespace == metav1.NamespaceDefault, b.Pod.Namespace == metav1.NamespaceDefault),
				podspec.TrueFirst(a.Pod.Name == name, b.Pod.Name == name), podspec.TrueFirst(!a.Ending || isRecorded(a), !b.Ending || isRecorded(b)))
		})
		if best.Pod.Namespace != metav1.NamespaceDefault &&
			slices.ContainsFunc(found, func(view *podview.Pod) bool { return view.Pod.Namespace != best.Pod.Namespace }) {
			return Pod{}, fmt.Errorf("more than one namespace has a pod %q on node %s%s", name, node, suggest(found, name))
		}
		// A manifest that is broken now matters more than the pod that it once made.
		if _, refused := refusalFor(options.Refusals, name, node); refused && (!best.GoneAt.IsZero() || isRecorded(best)) {
			break
		}
		if isRecorded(best) {
			return pasts[best.Pod.UID].Explain(options), nil
		}
		s := newSubject(best, options)
		s.recalling(pasts[best.Pod.UID])
		return s.explanation(), nil
	}
	if refusal, refused := refusalFor(options.Refusals, name, node); refused {
		return OfRefusal(strings.Replace(namespace, AnyNamespace, metav1.NamespaceDefault, 1), name, refusal, options.Now), nil
	}
	hints := []string{suggest(slices.Concat(present, ended), name)}
	for _, refusal := range options.Refusals {
		hints = append(hints, "A manifest was refused: "+Line(refusal.Message, maxSentence))
	}
	return Pod{}, fmt.Errorf("node %s has no pod %q%s", node, strings.TrimPrefix(namespace+"/", AnyNamespace+"/")+name, strings.Join(hints, "\n"))
}

// refusalFor goes by the file's name, since a broken manifest may not tell its pod's.
func refusalFor(refusals []Refusal, name, node string) (Refusal, bool) {
	for _, refusal := range refusals {
		file := path.Base(refusal.Origin)
		if stem := strings.TrimSuffix(file, path.Ext(file)); name == file || name == stem || name == stem+"-"+node {
			return refusal, true
		}
	}
	return Refusal{}, false
}

const maxSuggestions = 5

func suggest(views []*podview.Pod, typed string) string {
	distance := func(view *podview.Pod) int { return mistakes(strings.ToLower(typed), view.Pod.Name) }
	views = slices.DeleteFunc(slices.Clone(views), func(view *podview.Pod) bool {
		// A few letters are nearly in the middle of any name, so those are compared only with how it begins.
		name := view.Pod.Name
		if len(typed) < 6 && !strings.Contains(name, typed) {
			name = name[:min(len(name), len(typed))]
		}
		return mistakes(strings.ToLower(typed), name) > min(2, len(typed)/3)
	})
	slices.SortStableFunc(views, func(a, b *podview.Pod) int {
		return cmp.Or(cmp.Compare(distance(a), distance(b)), cmp.Compare(len(a.Pod.Name), len(b.Pod.Name)))
	})
	var names []string
	for _, view := range views {
		if name := Line(podspec.FullName(view.Pod), maxSentence); len(names) < maxSuggestions && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	if names == nil {
		return ""
	}
	return "\nDid you mean:\n  " + strings.Join(names, "\n  ")
}

// mistakes is the fewest edits that turn what was typed into some part of a name. Most names end in a random suffix.
func mistakes(typed, name string) int {
	if len(typed) > 2*len(name) {
		return len(typed)
	}
	older, previous := make([]int, len(name)+1), make([]int, len(name)+1)
	for i := range len(typed) {
		current := append(make([]int, 0, len(name)+1), i+1)
		for j := range len(name) {
			edits := min(previous[j], previous[j+1], current[j]) + 1
			if typed[i] == name[j] {
				edits = previous[j]
			} else if i > 0 && j > 0 && typed[i] == name[j-1] && typed[i-1] == name[j] {
				edits = min(edits, older[j-1]+1)
			}
			current = append(current, edits)
		}
		older, previous = previous, current
	}
	return slices.Min(previous)
}
