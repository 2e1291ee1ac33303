package recorder

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/paths"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/flight"
	"cleat/internal/pod/plan"
)

// Folder holds a ring. Any program may read it, while the agent writes it or not.
type Folder string

// FolderOf is an agent's.
func FolderOf(layout paths.Layout) Folder { return Folder(filepath.Join(layout.State(), "recording")) }

func (f Folder) path(n name) string { return filepath.Join(string(f), n.String()) }

// Check says why the folder cannot be read, if it cannot.
func (f Folder) Check() error {
	dir, err := os.Open(string(f))
	if err != nil {
		return err
	}
	return dir.Close()
}

// list is oldest first, and empty if the folder cannot be read.
func (f Folder) list() (names []name) {
	entries, _ := os.ReadDir(string(f))
	for _, entry := range entries {
		if n, ours := parseName(entry.Name()); ours && entry.Type().IsRegular() {
			names = append(names, n)
		}
	}
	slices.SortFunc(names, func(a, b name) int { return cmp.Compare(a.serial, b.serial) })
	return names
}

// content is empty for a file that the ring has dropped since it was listed.
func (f Folder) content(n name) ([]byte, error) {
	content, err := os.ReadFile(f.path(n))
	if errors.Is(err, fs.ErrNotExist) && n.kind == ofPod {
		n.kind = ofFailedPod
		content, err = os.ReadFile(f.path(n))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return content, err
}

func (f Folder) read(names []name, visit func(flight.Entry)) (problems error) {
	for _, n := range names {
		content, err := f.content(n)
		if err == nil {
			err = flight.Read(content, visit)
		}
		if err != nil {
			problems = errors.Join(problems, fmt.Errorf("%s: %w", f.path(n), err))
		}
	}
	return problems
}

// pods reads each pod that has a chapter which is wanted, latest first. The error is about what it had to pass over.
func (f Folder) pods(wanted func(name) bool) (pasts []explain.Past, problems error) {
	var uids []string
	chapters := map[string][]name{}
	for _, n := range f.list() {
		if n.kind == ofPod || n.kind == ofFailedPod {
			if chapters[n.uid] == nil {
				uids = append(uids, n.uid)
			}
			chapters[n.uid] = append(chapters[n.uid], n)
		}
	}
	for _, uid := range slices.Backward(uids) {
		if !slices.ContainsFunc(chapters[uid], wanted) {
			continue
		}
		var past flight.Past
		if problems = errors.Join(problems, f.read(chapters[uid], past.Add)); past.Last != nil {
			pasts = append(pasts, past.Past)
		}
	}
	return pasts, problems
}

// Pods reads every pod, latest first.
func (f Folder) Pods() ([]explain.Past, error) { return f.pods(func(name) bool { return true }) }

// Named reads the pods that may have one of the names, latest first, as far as it can.
func (f Folder) Named(names ...string) []explain.Past {
	parts := make([]string, len(names))
	for i, each := range names {
		parts[i] = podPart(each)
	}
	pasts, _ := f.pods(func(n name) bool { return slices.Contains(parts, n.pod) })
	return pasts
}

// Node reads the node's own events.
func (f Folder) Node() (past flight.NodePast, problems error) {
	problems = f.read(slices.DeleteFunc(f.list(), func(n name) bool { return n.kind != ofNode }), past.Add)
	return past, problems
}

// Timeline tells what has happened on the node since then.
func (f Folder) Timeline(since, now time.Time) (explain.NodeTimeline, error) {
	node, nodeErr := f.Node()
	pods, podsErr := f.pods(func(n name) bool {
		info, err := os.Stat(f.path(n))
		return n.kind == ofFailedPod && err == nil && !info.ModTime().Before(since)
	})
	return explain.TimelineOf(node.Name, node.Events, pods, since, now), errors.Join(nodeErr, podsErr)
}

// Tails returns the paths of what is kept of a container's logs, by attempt.
func (f Folder) Tails(pod *v1.Pod, container string) map[int32]string {
	tails, wanted := map[int32]string{}, tailName(pod, &plan.Instance{Name: container})
	for _, n := range f.list() {
		if n.kind == ofLog && n.uid == wanted.uid && n.container == wanted.container {
			tails[n.attempt] = f.path(n)
		}
	}
	return tails
}

// Each visits the chapters, oldest first, and the tails of logs if asked.
func (f Folder) Each(withLogs bool, visit func(name string, isLog bool, content []byte) error) error {
	for _, n := range f.list() {
		if n.kind == ofLog && !withLogs {
			continue
		}
		content, err := f.content(n)
		if err == nil && len(content) > 0 {
			err = visit(n.String(), n.kind == ofLog, content)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
