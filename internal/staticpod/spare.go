package staticpod

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"strconv"

	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/podspec"
)

// This file decides which pods are left as they are, neither run nor stopped, because nothing is known of their manifests.

// isShelved reports whether a pod's manifest may well be where it was, and this agent was only not told to look there.
func (s *Static) isShelved(name string, r *record) bool {
	if !s.listings[r.Source].absent {
		return false
	}
	if r.Source == podspec.SourceHTTP {
		return s.foundSandboxes.sandboxes[name] != nil
	}
	_, err := os.Lstat(r.Origin)
	return !errors.Is(err, fs.ErrNotExist)
}

func (s *Static) isConfigured(source string) bool {
	if source == podspec.SourceFile {
		return s.folder != nil
	}
	return s.endpoint != nil
}

// spoilsUnrecordedPod is spoilsRunningPod for a pod of which there is only a sandbox.
func spoilsUnrecordedPod(next, stored *record, sandbox *runtimeapi.PodSandbox) error {
	if stored != nil || sandbox == nil {
		return nil
	}
	digest := cmp.Or(sandbox.GetAnnotations()[podspec.ManifestAnnotation], next.Digest)
	if next.UID == uidOf(sandbox) && next.Digest == digest {
		return nil
	}
	return refusedField(next.Origin, next.Manifest)
}

// spare returns the pods to leave alone, the spoilt ones among them, and forgets the unclaimed sandboxes of all others.
func (s *Static) spare(spoilt map[string]bool) map[types.UID]bool {
	spared := map[types.UID]bool{}
	for _, r := range s.shelved {
		spared[r.UID] = true
	}
	for name, sandbox := range s.foundSandboxes.sandboxes {
		if accounted := spared[uidOf(sandbox)] || spoilt[name]; accounted || s.mayHaveManifest(sandbox, s.checkpoint.pods[name]) {
			spared[uidOf(sandbox)] = true
		} else {
			delete(s.foundSandboxes.sandboxes, name)
		}
	}
	return spared
}

// mayHaveManifest reports whether something that was not read could define the sandbox's pod.
func (s *Static) mayHaveManifest(sandbox *runtimeapi.PodSandbox, stored *record) bool {
	switch source := sourceOf(sandbox); {
	case s.listings[source].err != nil:
		return true
	case stored != nil && stored.UID == uidOf(sandbox):
		return false // the record says where its manifest was
	default:
		return !s.isConfigured(source) || len(s.foundSandboxes.suspects[source]) > 0
	}
}

// strayKey names one version of a file.
func strayKey(f *file) string { return f.origin + "\n" + strconv.FormatInt(f.changedAt.UnixNano(), 10) }

// narrowSuspects drops the files that have been read or removed since the start.
func (h foundSandboxes) narrowSuspects(listings map[string]listing, strays map[string]bool) {
	for source, l := range listings {
		if l.err != nil {
			continue
		}
		before, answered := h.suspects[source]
		broken := map[string]bool{}
		for _, f := range l.files {
			if neverRead := !answered || before[f.origin]; f.err != nil && neverRead && !strays[strayKey(f)] {
				broken[f.origin] = true
			}
		}
		h.suspects[source] = broken
	}
}

// findStrays returns the broken files that are known to stand for no pod, such as a README. Without that knowledge
// one of them would spare, at the next start, a pod that was being stopped.
func (s *Static) findStrays() map[string]bool {
	l := s.listings[podspec.SourceFile]
	if l.err != nil || l.absent {
		return s.checkpoint.strays
	}
	inUse := map[string]bool{}
	for _, r := range s.checkpoint.pods {
		inUse[r.Origin] = true
	}
	for _, sandbox := range s.foundSandboxes.sandboxes {
		for origin := range s.foundSandboxes.suspects[sourceOf(sandbox)] {
			inUse[origin] = true
		}
	}
	strays := map[string]bool{}
	for _, f := range l.files {
		if f.err != nil && !inUse[f.origin] {
			strays[strayKey(f)] = true
		}
	}
	return strays
}
