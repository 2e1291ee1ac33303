package run

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func podText(name string) string {
	return "{apiVersion: v1, kind: Pod, metadata: {name: " + name + "}, spec: {containers: [{name: c, image: i}]}}"
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (e edit) String() (text string) {
	switch {
	case e.err != nil:
		return e.err.Error()
	case e.set == nil:
		return "as before"
	}
	for _, pod := range e.set.Pods {
		text += " " + pod.Name
	}
	return "pods:" + text + "."
}

func TestEditsAreTakenWholeOrNotAtAll(t *testing.T) {
	folder, elsewhere := t.TempDir(), t.TempDir()
	write := func(name, text string) func() error {
		return func() error { return os.WriteFile(filepath.Join(folder, name), []byte(text), 0o600) }
	}
	single, pipe := filepath.Join(elsewhere, "single"), filepath.Join(elsewhere, "pipe")
	for name, text := range map[string]string{"a.yaml": podText("a"), "a.yaml~": "{", ".a.yaml": "{", "README.md": "{", "none.yml": "# not enabled"} {
		must(t, write(name, text)())
	}
	must(t, os.WriteFile(single, []byte(podText("single")), 0o600))
	must(t, unix.Mkfifo(pipe, 0o600))
	go func() { _ = os.WriteFile(pipe, []byte(podText("piped")), 0) }()
	sources, err := openSources(t.Context(), []string{folder + "/", single, pipe})
	must(t, err)
	m := newManifests(sources, "/")
	set, err := m.first(nil)
	if got := (edit{set, err}).String(); got != "pods: a single piped." {
		t.Fatal(got)
	}

	edits := make(chan edit, 10)
	var following sync.WaitGroup
	ctx, cancel := context.WithCancel(t.Context())
	defer following.Wait()
	defer cancel()
	following.Go(func() { m.follow(ctx, func(e edit) { edits <- e }) })
	for _, step := range []struct {
		change func() error
		want   string
	}{
		{write("b.json", podText("b")), "pods: a b single piped."},
		{write("a.yaml", ""), "a.yaml: it is empty"},
		{write("a.yaml", "kind: ["), "a.yaml: line 1"},
		{write("a.yaml", "\ufeff# again\r\n---\r\n"+podText("a")+"\r\n"), "as before"},
		{func() error { return os.Remove(filepath.Join(folder, "b.json")) }, "pods: a single piped."},
		{func() error { return os.Remove(single) }, "no such file"},
		{func() error {
			must(t, os.WriteFile(single+".new", []byte(podText("renamed")), 0o600))
			return os.Rename(single+".new", single)
		}, "pods: a renamed piped."},
	} {
		must(t, step.change())
		for got := ""; !strings.Contains(got, step.want); {
			select {
			case e := <-edits:
				if got = e.String(); e.set != nil && !strings.Contains(got, step.want) { // a refusal may come of a write seen half-way
					t.Fatalf("got %q, want %q", got, step.want)
				}
			case <-time.After(time.Minute):
				t.Fatalf("got no %q", step.want)
			}
		}
	}
}

func TestAnInterruptEndsTheWaitForAWriter(t *testing.T) {
	from, to, err := os.Pipe()
	must(t, err)
	defer to.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if code, err := Run(ctx, []string{fmt.Sprintf("/dev/fd/%d", from.Fd())}, Options{}); code != interrupted || err != nil {
		t.Errorf("got %d and %v", code, err)
	}
}
