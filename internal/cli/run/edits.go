package run

import (
	"context"
	"path/filepath"
	"slices"
	"time"

	"cleat/internal/base/dirwatch"
	"cleat/internal/staticpod/workload"
)

const (
	// Saving takes several steps. The files are read once they have been still for settleTime, or at the latest after settleLimit.
	settleTime, settleLimit = 100 * time.Millisecond, 2 * time.Second
	// rereadPeriod is for the changes that the kernel does not report: those behind a link, or on a network file system.
	rereadPeriod = 5 * time.Second
)

// edit is what the manifests now ask for, or why they cannot be applied. With neither, they are again as last applied.
type edit struct {
	set *workload.Set
	err error
}

// follow tells of each edit until the context ends.
func (m *manifests) follow(ctx context.Context, tell func(edit)) {
	watched := slices.DeleteFunc(slices.Clone(m.sources), func(s source) bool { return s.IsStream })
	if len(watched) == 0 {
		return
	}
	watcher, _ := dirwatch.New() // without it there is still the period
	defer watcher.Close()
	for refusal := ""; ctx.Err() == nil; settle(ctx, watcher, watched) {
		for _, s := range watched {
			watcher.Add(s.folder())
		}
		switch set, err := m.read(); {
		case err != nil && err.Error() != refusal:
			refusal = err.Error()
			tell(edit{err: err})
		case err == nil && (set != nil || refusal != ""):
			refusal = ""
			tell(edit{set: set})
		}
	}
}

// settle returns when it is time to read again, or the context ends.
func settle(ctx context.Context, watcher dirwatch.Watcher, sources []source) {
	due := time.NewTimer(rereadPeriod)
	defer due.Stop()
	for latest := (time.Time{}); ; {
		change, changed := watcher.Next(ctx, due.C)
		if !changed {
			return
		}
		path := filepath.Clean(change.Path)
		if change.Overflow || slices.ContainsFunc(sources, func(s source) bool {
			return s.Name == path || s.IsFolder && s.Name == filepath.Dir(path) && isManifest(filepath.Base(path))
		}) {
			if latest.IsZero() {
				latest = time.Now().Add(settleLimit)
			}
			due.Reset(min(settleTime, time.Until(latest)))
		}
	}
}
