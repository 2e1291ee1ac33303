package store

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"testing"
)

func open(t *testing.T, dir string, version int) *Table[string] {
	t.Helper()
	table, err := Open[string](dir, version)
	if err != nil {
		t.Fatal(err)
	}
	return table
}

func TestKeysStayInTheFolder(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "table")
	table := open(t, dir, 1)
	want := map[string]string{"plain": "a", "../up": "<b>", "..": "c", "a b/%2F.tmp": "d"}
	for key, value := range want {
		if err := table.Put(key, value); err != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(table.Put("gone", "x"), table.Delete("gone"), table.Delete("never there")); err != nil {
		t.Fatal(err)
	}
	got, damaged, err := open(t, dir, 1).Load()
	if err != nil || len(damaged) > 0 || !maps.Equal(got, want) {
		t.Errorf("got %v, damaged %v, error %v; want %v", got, damaged, err, want)
	}
	if info, err := os.Stat(table.path("plain")); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("a record must be root's alone: %v, %v", info, err)
	}
}

func TestDamageCostsOnlyItsRecord(t *testing.T) {
	table := open(t, t.TempDir(), 1)
	if err := errors.Join(table.Put("good", "kept"), table.Put("bad", "value")); err != nil {
		t.Fatal(err)
	}
	whole, err := os.ReadFile(table.path("bad"))
	if err != nil {
		t.Fatal(err)
	}
	flipped := append([]byte(nil), whole...)
	flipped[len(flipped)-4] ^= 1
	contents := [][]byte{flipped}
	for n := range whole {
		contents = append(contents, whole[:n])
	}
	for _, content := range contents {
		if err := os.WriteFile(table.path("bad"), content, 0o600); err != nil {
			t.Fatal(err)
		}
		got, damaged, err := table.Load()
		if err != nil || len(damaged) != 1 || !maps.Equal(got, map[string]string{"good": "kept"}) {
			t.Fatalf("%q: got %v, damaged %v, error %v", content, got, damaged, err)
		}
		if aside, err := os.ReadFile(table.path("bad") + damagedSuffix); err != nil || string(aside) != string(content) {
			t.Fatalf("%q was not set aside: %v", content, err)
		}
	}
}

func TestNewerFormatIsRefusedAndKept(t *testing.T) {
	dir := t.TempDir()
	if err := open(t, dir, 2).Put("key", "value"); err != nil {
		t.Fatal(err)
	}
	if _, _, err := open(t, dir, 1).Load(); !errors.Is(err, ErrNewer) {
		t.Errorf("got %v, want ErrNewer", err)
	}
	if got, _, err := open(t, dir, 2).Load(); err != nil || got["key"] != "value" {
		t.Errorf("the newer release finds %v, %v", got, err)
	}
}
