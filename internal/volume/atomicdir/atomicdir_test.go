package atomicdir

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	mt "cleat/internal/volume/mounttest"
)

func filesOf(content map[string]string) Files {
	files := Files{}
	for path, data := range content {
		files[path] = File{Data: []byte(data), Mode: 0o644}
	}
	return files
}

func TestAnySequenceOfVersions(t *testing.T) {
	paths := []string{"a", "b", ".hidden", "d/a", "d/b", "d/e/f"}
	version := rapid.MapOf(rapid.SampledFrom(paths), rapid.SampledFrom([]string{"", "x"}))
	parent := t.TempDir()
	rapid.Check(t, func(rt *rapid.T) {
		dir, err := os.MkdirTemp(parent, "")
		mt.Must(t, err)
		var before map[string]string
		for i, content := range rapid.SliceOfN(version, 1, 4).Draw(rt, "versions") {
			old, _ := os.Readlink(filepath.Join(dir, dataLink))
			mt.Must(t, Write(t.Context(), dir, filesOf(content), nil))
			current, _ := os.Readlink(filepath.Join(dir, dataLink))
			if unchanged := i > 0 && maps.Equal(before, content); unchanged != (old == current) {
				rt.Fatalf("unchanged is %t, but the version went from %q to %q", unchanged, old, current)
			}
			want := map[string]bool{dataLink: true, current: true}
			for _, path := range paths {
				data, wanted := content[path]
				if got, err := os.ReadFile(filepath.Join(dir, path)); wanted != (err == nil) || string(got) != data {
					rt.Fatalf("%s: %q, %v", path, got, err)
				}
				if top, _, _ := strings.Cut(path, "/"); wanted {
					want[top] = true
				}
			}
			if entries, _ := os.ReadDir(dir); len(entries) != len(want) {
				rt.Fatalf("the folder has %v, want %v", entries, want)
			}
			before = content
		}
	})
}

func TestWriteFinishesWhatACrashLeft(t *testing.T) {
	dir, files := t.TempDir(), filesOf(map[string]string{"key": "value"})
	const version = "..2026_01_02_03_04_05.123"
	mt.Write(t, filepath.Join(dir, version, "key"), "value")
	mt.Write(t, dir+"/..2026_01_02_03_04_04.99/half", "")
	mt.Must(t, os.Mkdir(dir+"/mount-point", 0o755))
	for link, target := range map[string]string{dataLink: version, nextLink: "..gone", "old": "..data/old"} {
		mt.Must(t, os.Symlink(target, filepath.Join(dir, link)))
	}
	mt.Must(t, Write(t.Context(), dir, files, nil))
	mt.Holds(t, dir+"/key", "value")
	names, _ := filepath.Glob(dir + "/*")
	if want := []string{dir + "/" + version, dir + "/..data", dir + "/key", dir + "/mount-point"}; !slices.Equal(names, want) {
		t.Errorf("got %v, want %v", names, want)
	}
}

func TestFailedWriteKeepsTheOldVersion(t *testing.T) {
	dir := t.TempDir()
	mt.Must(t, Write(t.Context(), dir, filesOf(map[string]string{"a": "old"}), nil))
	if err := Write(t.Context(), dir, filesOf(map[string]string{"a": "file", "a/b": "below a file"}), nil); err == nil {
		t.Fatal("no error")
	}
	mt.Holds(t, dir+"/a", "old")
	if entries, _ := os.ReadDir(dir); len(entries) != 3 {
		t.Errorf("left behind: %v", entries)
	}
}

func TestPlantedLinksLeadNowhere(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	mt.Write(t, outside+"/key", "precious")
	for _, name := range []string{dataLink, nextLink, "..2026_01_01_00_00_00.1"} {
		mt.Must(t, os.Symlink(outside, filepath.Join(dir, name)))
	}
	mt.Must(t, Write(t.Context(), dir, filesOf(map[string]string{"key": "new"}), nil))
	mt.Holds(t, dir+"/key", "new")
	mt.Holds(t, outside+"/key", "precious")
}

func FuzzAddKeepsPathsInside(f *testing.F) {
	for _, path := range []string{"a/b", "./a", "", ".", "/etc/passwd", "../a", "a/../b", "..data", "./..data/a", "a\x00", strings.Repeat("a", 256)} {
		f.Add(path)
	}
	f.Fuzz(func(t *testing.T, path string) {
		files := Files{}
		if files.Add(path, File{Data: []byte("x"), Mode: 0o644}) != nil || len(path) > 1000 {
			return
		}
		dir := t.TempDir()
		mt.Must(t, Write(t.Context(), dir, files, nil))
		if !filepath.IsLocal(path) || strings.HasPrefix(filepath.Clean(path), "..") {
			t.Fatalf("%q was accepted", path)
		}
		mt.Holds(t, filepath.Join(dir, path), "x")
	})
}
