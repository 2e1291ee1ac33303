package staticpod

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/internal/staticpod/manifest"
)

// listing is what a source holds or, with err set, that this is not known.
type listing struct {
	origin string
	files  []*file
	err    error
}

// file is one file, or a URL's answer.
type file struct {
	origin    string
	pods      []definition
	err       error
	changedAt time.Time // zero if not known
}

type definition struct {
	pod    *v1.Pod // never changed
	digest string
}

func newFile(origin, nodeName string, documents [][]byte, err error) *file {
	if err != nil {
		return &file{origin: origin, err: err}
	}
	pods, err := manifest.Pods(documents, nodeName)
	if err != nil {
		return &file{origin: origin, err: fmt.Errorf("%s: %w", origin, err)}
	}
	f := &file{origin: origin}
	for _, pod := range pods {
		f.pods = append(f.pods, definition{pod, manifest.Digest(pod)})
	}
	return f
}

// pick is a definition of a pod, with where it is from.
type pick struct {
	source string
	file   *file
	definition
}

type choice struct {
	picks    map[string]pick // by the pod's full name
	backups  map[string]bool
	refusals []Refusal
}

// choose decides which definition of each pod is in effect, given those that were and the files known as backups.
func choose(listings map[string]listing, current map[string]*record, backups map[string]bool) choice {
	c := choice{picks: map[string]pick{}, backups: map[string]bool{}}
	var rivals []pick
	for _, source := range sources {
		rivals = append(rivals, c.gather(source, listings[source], current, backups)...)
	}
	isIncumbent := func(p pick) bool {
		r := current[podspec.FullName(p.pod)]
		return r != nil && r.Origin == p.file.origin
	}
	slices.SortStableFunc(rivals, func(a, b pick) int {
		return cmp.Or(
			podspec.TrueFirst(a.source == podspec.SourceFile, b.source == podspec.SourceFile),
			podspec.TrueFirst(!hasBackupSuffix(a.file.origin), !hasBackupSuffix(b.file.origin)),
			podspec.TrueFirst(isIncumbent(a), isIncumbent(b)),
			cmp.Compare(len(a.file.origin), len(b.file.origin))) // a copy's name is the longer
	})
	pinned := map[types.UID]string{}
	for _, rival := range rivals {
		name, origin, uid := podspec.FullName(rival.pod), rival.file.origin, rival.pod.UID
		if winner, taken := c.picks[name]; taken {
			c.refuse(origin, fmt.Errorf("%s: metadata.name: pod %s is already defined by %s", origin, name, winner.file.origin), name)
		} else if holder, taken := pinned[uid]; taken && uid != "" {
			c.refuse(origin, fmt.Errorf("%s: metadata.uid: pod %s already has it", origin, holder))
		} else {
			c.picks[name], pinned[uid] = rival, name
		}
	}
	return c
}

// gather returns a source's definitions. Where a file is broken, its last good ones stand in.
func (c *choice) gather(source string, l listing, current map[string]*record, backups map[string]bool) (picks []pick) {
	keep := func(origin string, err error, owns func(*record) bool) {
		var names []string
		for _, name := range slices.Sorted(maps.Keys(current)) {
			if r := current[name]; r.Source == source && owns(r) {
				picks, names = append(picks, r.pick()), append(names, name)
			}
		}
		if !errors.Is(err, errNotAsked) {
			c.refuse(origin, err, names...)
		}
	}
	if l.err != nil {
		keep(l.origin, l.err, func(*record) bool { return true })
		if source == podspec.SourceFile {
			maps.Copy(c.backups, backups)
		}
		return picks
	}
	originals := findOriginals(l.files)
	for _, f := range l.files {
		if originals[f.origin] != "" || backups[f.origin] {
			c.backups[f.origin] = true
			c.refusals = append(c.refusals, Refusal{Origin: f.origin, Harmless: true,
				Message: f.origin + ": ignored as a backup copy; to run it, rename it"})
		} else if err := cmp.Or(f.err, spoilsRunningPod(f, current)); err != nil {
			keep(f.origin, err, func(r *record) bool { return r.Origin == f.origin || originals[r.Origin] == f.origin })
		} else {
			for _, defined := range f.pods {
				picks = append(picks, pick{source, f, defined})
			}
		}
	}
	return picks
}

// spoilsRunningPod catches an edit that would stop a pod for one that is sure to be rejected.
// A first version is let through, so that its mirror shows the rejection, or so that it is adopted if it runs.
func spoilsRunningPod(f *file, current map[string]*record) error {
	for _, defined := range f.pods {
		if r := current[podspec.FullName(defined.pod)]; r != nil && r.meaning != defined.digest {
			if err := refusedField(f.origin, defined.pod); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *choice) refuse(origin string, err error, running ...string) {
	c.refusals = append(c.refusals, Refusal{Origin: origin, Message: err.Error(), Pods: running})
}

func hasManifestSuffix(path string) bool {
	return slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(path))
}

func hasBackupSuffix(path string) bool {
	return strings.HasSuffix(path, "~") || strings.HasSuffix(path, "#") ||
		slices.Contains([]string{".bak", ".backup", ".bk", ".old", ".orig", ".save", ".tmp"}, strings.ToLower(filepath.Ext(path)))
}

// findOriginals maps each file that is named as a copy of another, such as web.yaml.bak, web.yaml-2024 or
// #web.yaml#, to that other.
func findOriginals(files []*file) map[string]string {
	present, originals := map[string]bool{}, map[string]string{}
	for _, f := range files {
		present[f.origin] = true
	}
	for _, f := range files {
		dir, name := filepath.Split(f.origin)
		if hasManifestSuffix(name) {
			continue
		}
		name = strings.TrimPrefix(name, "#")
		for end := 1; end < len(name) && originals[f.origin] == ""; end++ {
			stem, suffix := dir+name[:end], name[end:]
			isPlainBackup := hasBackupSuffix(suffix) && (len(suffix) == 1 || suffix == filepath.Ext(suffix))
			for _, original := range []string{stem, stem + ".yaml", stem + ".yml", stem + ".json"} {
				if present[original] && (isPlainBackup || original == stem && hasManifestSuffix(stem)) {
					originals[f.origin] = original
					break
				}
			}
		}
	}
	return originals
}
