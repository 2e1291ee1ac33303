// Package redact takes the values of a pod's Secrets out of text. A runtime, the kernel and the pod itself can all
// quote one, in words that nobody can foresee, so it looks for the values. It is pure.
package redact

import (
	"encoding/base64"
	"net/url"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

// Hidden stands where a value was.
const Hidden = "[secret]"

const (
	// shortest is the least that is masked. To mask "root" or "true" would garble messages, and so give it away.
	shortest = 6
	// piece is how much of a longer value counts as a quotation, since messages cut values and split them up.
	piece = 16
	// longestEncoded bounds the values that are also looked for in their encodings.
	longestEncoded = 4 << 10
	// versionsKept bounds the versions that are remembered of one Secret.
	versionsKept = 8
)

// Mask knows the Secrets that one pod was given. It never changes, and the zero value hides nothing.
type Mask struct {
	// secrets is oldest first. A container keeps the value that it started with when its Secret changes.
	secrets []*v1.Secret
	// strict also hides tokens, and the literals of the pod's spec.
	strict bool
}

// With returns a mask that also knows this version of a Secret, which may be nil.
func (m Mask) With(secret *v1.Secret) Mask {
	if secret == nil {
		return m
	}
	var versions []int
	for i, known := range m.secrets {
		if known.Name != secret.Name {
			continue
		}
		if known.UID == secret.UID && known.ResourceVersion == secret.ResourceVersion {
			return m
		}
		versions = append(versions, i)
	}
	secrets := append(slices.Clone(m.secrets), secret)
	if len(versions) == versionsKept {
		secrets = slices.Delete(secrets, versions[1], versions[1]+1) // the first is what most containers started with
	}
	return Mask{secrets, m.strict}
}

// Apply returns a text about the pod without the values.
func (m Mask) Apply(pod *v1.Pod, text string) string {
	if len(m.secrets) == 0 && !m.strict || len(text) < shortest {
		return text
	}
	s := search{text: text, names: namesOf(pod), hidden: make([]bool, len(text))}
	if m.strict {
		s.hideLiterals(pod)
	}
	for _, secret := range m.secrets {
		for _, value := range secret.Data {
			for _, form := range formsOf(string(value)) {
				s.hide(form)
			}
		}
	}
	return s.result()
}

// namesOf lists what any message about the pod may say, whatever a Secret holds: "postgres" is an image and a user.
func namesOf(pod *v1.Pod) []string {
	names := []string{pod.Namespace, pod.Name}
	for c := range podspec.Containers(pod) {
		names = append(names, c.Name, c.Image)
	}
	for i := range pod.Spec.Volumes {
		names = append(names, pod.Spec.Volumes[i].Name)
	}
	return names
}

// formsOf lists the ways in which a value turns up in messages.
func formsOf(value string) []string {
	trimmed := strings.TrimSpace(value)
	if len(trimmed) < shortest {
		return nil
	}
	if len(value) > longestEncoded {
		return []string{trimmed}
	}
	return slices.Compact([]string{
		trimmed, escaped(trimmed), escaped(escaped(trimmed)), // a runtime quotes the error that quotes an argument
		url.PathEscape(trimmed), url.QueryEscape(trimmed), base64.RawStdEncoding.EncodeToString([]byte(value)),
	})
}

func escaped(text string) string {
	quoted := strconv.Quote(text)
	return quoted[1 : len(quoted)-1]
}

// search marks the bytes of one text that have to go.
type search struct {
	text   string
	names  []string
	hidden []bool
	pieces map[string][]int // where each piece of the text begins
}

func (s *search) hide(form string) {
	if len(form) < piece {
		for at := 0; ; at++ {
			found := strings.Index(s.text[at:], form)
			if found < 0 {
				return
			}
			at += found
			s.mark(at, len(form))
		}
	}
	if s.pieces == nil {
		s.pieces = map[string][]int{}
		for at := 0; at+piece <= len(s.text); at++ {
			s.pieces[s.text[at:at+piece]] = append(s.pieces[s.text[at:at+piece]], at)
		}
	}
	for i := 0; i+piece <= len(form); i++ {
		if places := s.pieces[form[i:i+piece]]; places != nil {
			for _, at := range places {
				s.mark(at, piece)
			}
			delete(s.pieces, form[i:i+piece]) // or a repetitive value and text would take their product in time
		}
	}
}

func (s *search) mark(at, length int) {
	found := s.text[at : at+length]
	if slices.ContainsFunc(s.names, func(name string) bool { return strings.Contains(name, found) }) {
		return
	}
	for i := range length {
		s.hidden[at+i] = true
	}
}

func (s *search) result() string {
	if !slices.Contains(s.hidden, true) {
		return s.text
	}
	var out strings.Builder
	for i, hidden := range s.hidden {
		if !hidden {
			out.WriteByte(s.text[i])
		} else if i == 0 || !s.hidden[i-1] {
			out.WriteString(Hidden)
		}
	}
	return strings.ToValidUTF8(out.String(), "") // a piece may end inside a character
}
