package dirwatch

import (
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestAMissingFolderIsWatchedFromAbove(t *testing.T) {
	w, err := New()
	if err != nil {
		t.Fatal(err)
	}
	defer w.Close()
	dir := filepath.Join(t.TempDir(), "manifests")
	file := filepath.Join(dir, "pod")
	for _, step := range []struct {
		do   func() error
		want Change
	}{
		{func() error { return os.Mkdir(dir, 0o700) }, Change{Path: dir}},
		{func() error { return os.Symlink("elsewhere", file) }, Change{Path: file}},
		{func() error { return os.Remove(file) }, Change{Path: file, Removed: true}},
	} {
		w.MoveTo(dir)
		if err := step.do(); err != nil {
			t.Fatal(err)
		}
		if got, _ := w.Next(t.Context(), time.After(time.Minute)); got != step.want {
			t.Fatalf("got %+v, want %+v", got, step.want)
		}
	}
}

func TestWithoutTheKernelOnlyTheTimerFires(t *testing.T) {
	var w Watcher
	defer w.Close()
	w.MoveTo(t.TempDir())
	if w.Add(t.TempDir()) {
		t.Error("it claims to watch")
	}
	if got, changed := w.Next(t.Context(), time.After(0)); changed {
		t.Errorf("got %+v", got)
	}
}
