package store

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// open expects the records, and that many problems.
func open(t *testing.T, dir string, version int, want map[string]string, problems int) *Table[string] {
	t.Helper()
	table, got, found := Open[string](dir, version)
	if len(found) != problems || !maps.Equal(got, want) {
		t.Fatalf("got %v with %v; want %v with %d problems", got, found, want, problems)
	}
	return table
}

func TestKeysStayInTheFolder(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "table")
	table := open(t, dir, 1, nil, 0)
	want := map[string]string{"plain": "a", "../up": "<b>", "..": "c", "a b/%2F.tmp": "d"}
	for key, value := range want {
		must(t, table.Put(key, value))
	}
	must(t, table.Put("gone", "x"), table.Delete("gone"), table.Delete("never there"))
	open(t, dir, 1, want, 0)
	if info, err := os.Stat(table.path("plain")); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("a record must be root's alone: %v, %v", info, err)
	}
}

func TestDamageCostsOnlyItsRecord(t *testing.T) {
	table := open(t, t.TempDir(), 1, nil, 0)
	must(t, table.Put("good", "kept"), table.Put("bad", "value"))
	path, rest := table.path("bad"), map[string]string{"good": "kept"}
	whole, err := os.ReadFile(path)
	must(t, err)
	flipped := append([]byte(nil), whole...)
	flipped[len(flipped)-4] ^= 1
	contents := [][]byte{flipped}
	for n := range whole {
		contents = append(contents, whole[:n])
	}
	for _, content := range contents {
		must(t, os.WriteFile(path, content, 0o600))
		open(t, table.dir, 1, rest, 1)
		if aside, err := os.ReadFile(path + damagedSuffix); err != nil || string(aside) != string(content) {
			t.Fatalf("%q was not set aside: %v", content, err)
		}
	}
	for _, replace := range []func() error{
		func() error { return os.MkdirAll(filepath.Join(path, "full"), 0o700) },
		func() error { return unix.Mkfifo(path, 0o600) },
		func() error { return os.Symlink(path, path) },
		func() error { return os.Symlink("/dev/zero", path) },
	} {
		must(t, replace())
		open(t, table.dir, 1, rest, 1)
		open(t, table.dir, 1, rest, 0)
	}
}

func TestANewerRecordIsNeitherReadNorLost(t *testing.T) {
	dir := t.TempDir()
	newer := open(t, dir, 2, nil, 0)
	must(t, newer.Put("untouched", "new"), newer.Put("rewritten", "new"), newer.Put("deleted", "new"))
	open(t, dir, 1, nil, 3)
	older := open(t, dir, 1, nil, 0)
	must(t, older.Put("rewritten", "old"), older.Delete("deleted"))
	open(t, dir, 2, map[string]string{"untouched": "new", "rewritten": "old"}, 0)
	_, err := os.Stat(filepath.Join(dir, "rewritten.json.v2"))
	must(t, err)
}

func TestWhatIsLostWhileRunningComesBackWhole(t *testing.T) {
	for name, lose := range map[string]func(state, record string) error{
		"a record is removed":     func(_, record string) error { return os.Remove(record) },
		"a record is overwritten": func(_, record string) error { return os.WriteFile(record, nil, 0o600) },
		"a record is a folder":    func(_, record string) error { return errors.Join(os.Remove(record), os.Mkdir(record, 0o700)) },
		"the state is removed":    func(state, _ string) error { return os.RemoveAll(state) },
		"the state is moved":      func(state, _ string) error { return os.Rename(state, filepath.Join(t.TempDir(), "away")) },
		"the state is a file":     func(state, _ string) error { return errors.Join(os.RemoveAll(state), os.WriteFile(state, nil, 0o600)) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			state := filepath.Join(t.TempDir(), "state")
			dir := filepath.Join(state, "table")
			must(t, open(t, dir, 1, nil, 0).Put("loaded", "a"))
			table := open(t, dir, 1, map[string]string{"loaded": "a"}, 0)
			must(t, table.Put("put", "b"), table.Put("deleted", "c"), table.Delete("deleted"), lose(state, table.path("loaded")))
			must(t, table.Put("later", "d")) // it does not wait for the mending
			var keeping sync.WaitGroup
			keeping.Go(func() { table.Keep(t.Context()) })
			t.Cleanup(keeping.Wait)
			for round := range 2 { // the second loss only the kernel can tell of
				if round > 0 {
					must(t, lose(state, table.path("loaded")))
				}
				must(t, wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, pollLimit, true, func(context.Context) (bool, error) {
					return !slices.ContainsFunc([]string{"loaded", "put", "later"}, func(key string) bool {
						_, lost := table.lost(key)
						return lost
					}), nil
				}))
				open(t, dir, 1, map[string]string{"loaded": "a", "put": "b", "later": "d"}, 0)
			}
		})
	}
}

// pollLimit is under the period at which a folder that is not watched would be mended.
const pollLimit = 9 * time.Second
