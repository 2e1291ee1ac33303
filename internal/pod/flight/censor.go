package flight

import (
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri/termination"
)

// treatment is what becomes of the strings in a field.
type treatment uint8

const (
	// blanked is the default in Kubernetes' types, so that a new field cannot leak. All that is kept is that it was set.
	blanked treatment = iota
	kept
	// prose is for people, and no decision depends on it. See Moment.vetted.
	prose
	// annotations are left out, except for those that cleat reads.
	annotations
)

const (
	blank = "*"
	// notRecorded stands for what a pod's own processes wrote, which can be anything.
	notRecorded = "[not recorded]"
	// longestProse bounds what one message takes of the ring.
	longestProse = 2 << 10
)

var (
	// names are the fields of Kubernetes' types that name something.
	names = strings.Fields(`Name Namespace Image ImageID ContainerID Reason IP PodIP HostIP SecretName ClaimName Reference
		TargetContainerName StrVal Finalizers`)
	proseFields = strings.Fields("Message Words Output Detail Subject RuntimeError NetworkError Unreported")
	// unread are the fields that no plan or explanation depends on, and that are large or likely to hold a secret.
	unread = strings.Fields(`Pod.TypeMeta ObjectMeta.ManagedFields Plan.Pod Event.Message Event.Annotations
		Verdict.Annotations Env EnvFrom Args Command HTTPHeaders SecurityContext Tolerations Affinity TopologySpreadConstraints
		HostAliases DNSConfig`)
	readAnnotations = []string{podspec.SourceAnnotation, podspec.ManifestAnnotation, podspec.DefaultContainerAnnotation}
)

// field is one that is recorded.
type field struct {
	name       string
	index      int
	start, end uintptr // of its bytes in the struct
	treatment
}

var fieldsByType sync.Map // of reflect.Type to []field

func fieldsOf(owner reflect.Type) []field {
	if known, has := fieldsByType.Load(owner); has {
		return known.([]field)
	}
	var fields []field
	foreign := !strings.HasPrefix(owner.PkgPath(), "cleat/")
	for each := range owner.Fields() {
		f := field{name: each.Name, index: each.Index[0], start: each.Offset, end: each.Offset + each.Type.Size()}
		switch full := owner.Name() + "." + f.name; {
		case !each.IsExported(), slices.Contains(unread, full), foreign && slices.Contains(unread, f.name):
			continue
		case full == "ObjectMeta.Annotations":
			f.treatment = annotations
		case foreign && each.Type == reflect.TypeFor[map[string]string]():
			continue
		case slices.Contains(proseFields, f.name):
			f.treatment = prose
		case !foreign || slices.Contains(names, f.name):
			f.treatment = kept
		}
		fields = append(fields, f)
	}
	fieldsByType.Store(owner, fields)
	return fields
}

// vetted is what may be recorded of the prose in one of the owner's fields.
func (m *Moment) vetted(owner reflect.Value, field, text string) string {
	switch owner := owner.Interface().(type) {
	case podspec.Complaint:
		if field == "Output" {
			return notRecorded
		}
	case podspec.Problem:
		if owner.Quote.Output != "" {
			text = podspec.Complaint{Words: owner.Quote.Words, Output: notRecorded}.String()
		}
	case plan.Why:
		if owner.Motive != plan.HasVerdict {
			return text // a name
		}
	case plan.Instance:
		text = m.lastWords(text, owner.Reason, owner.ExitCode, owner.FinishedAt)
	case v1.ContainerStateTerminated:
		text = m.lastWords(text, owner.Reason, owner.ExitCode, owner.FinishedAt.Add(time.Second)) // status has whole seconds
	case v1.PodCondition:
		if owner.Type != v1.PodReady { // others write conditions too
			return blank
		}
	case v1.PodStatus:
	default:
		if !strings.HasPrefix(reflect.TypeOf(owner).PkgPath(), "cleat/") {
			return blank
		}
	}
	text = m.mask.Strict().Apply(m.Pod, text)
	if len(text) > longestProse { // errors end with their cause
		text = strings.ToValidUTF8(text[:longestProse/2]+" ... "+text[len(text)-longestProse/2:], "")
	}
	return text
}

// lastWords keeps only what the runtime or cleat said of an exit. The runtime quotes a command with its variables
// expanded, and the mask may lack the values that an earlier run of the agent gave them.
func (m *Moment) lastWords(text, reason string, code int32, finishedAt time.Time) string {
	maskMayLack := finishedAt.Before(m.SeenAt.Add(time.Second)) && len(podspec.GivenSecrets(m.Pod)) > 0
	if kind := termination.KindOf(reason, code); kind == termination.Lost || kind == termination.NeverStarted && !maskMayLack {
		return text
	}
	return notRecorded
}
