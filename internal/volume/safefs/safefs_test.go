package safefs

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	mt "cleat/internal/volume/mounttest"
)

func TestMain(m *testing.M) {
	mt.Isolate()
	os.Exit(m.Run())
}

// scene makes a volume with a file, and a secret beside it.
func scene(t *testing.T) (volume, outside string) {
	dir := mt.Dir(t)
	mt.Write(t, dir+"/volume/folder/file", "ours")
	mt.Write(t, dir+"/outside/file", "secret")
	return dir + "/volume", dir + "/outside"
}

func TestLinksAreFollowedOnlyWithinTheVolume(t *testing.T) {
	volume, outside := scene(t)
	for name, test := range map[string]struct {
		target string
		want   error
	}{
		"relative":         {"folder", nil},
		"absolute":         {volume + "/folder", nil},
		"up":               {"../outside", ErrEscapes},
		"absolute-outside": {outside, ErrEscapes},
		"absolute-missing": {outside + "/absent", ErrEscapes},
		"proc":             {"/proc/self/root" + outside, ErrEscapes},
		"loop":             {"loop", unix.ELOOP},
		"dangling":         {"absent", fs.ErrNotExist},
	} {
		t.Run(name, func(t *testing.T) {
			mt.Must(t, os.Symlink(test.target, filepath.Join(volume, name)))
			content, err := ReadFile(volume, name+"/file", 100)
			if !errors.Is(err, test.want) || err == nil && string(content) != "ours" {
				t.Errorf("read %q, %v; want error %v", content, err, test.want)
			}
			made, err := OpenOrMake(volume, name+"/new/"+name, 0o777)
			if !errors.Is(err, test.want) {
				t.Errorf("making a folder: %v, want %v", err, test.want)
			} else if err == nil {
				made.Close()
			}
		})
	}
	if entries, _ := os.ReadDir(outside); len(entries) != 1 {
		t.Errorf("something was made outside the volume: %v", entries)
	}
}

func TestAUsersLinkInAStickyFolderIsFollowed(t *testing.T) {
	if setting, _ := os.ReadFile("/proc/sys/fs/protected_symlinks"); string(setting) != "1\n" {
		t.Skip("this kernel protects no links")
	}
	volume, outside := scene(t)
	mt.Must(t, unix.Chmod(volume, 0o1777))
	for name, target := range map[string]string{"ours": "folder/file", "secret": outside + "/file"} {
		link := filepath.Join(volume, name)
		mt.Must(t, errors.Join(os.Symlink(target, link), os.Lchown(link, 5, 5)))
		if content, err := ReadFile(volume, name, 100); (err == nil) != (name == "ours") {
			t.Errorf("%s: read %q, %v", name, content, err)
		}
	}
}

func TestReadFileRefusesPipesAndLargeFiles(t *testing.T) {
	volume, _ := scene(t)
	mt.Must(t, unix.Mkfifo(volume+"/pipe", 0o644))
	for path, want := range map[string]string{"pipe": "not a regular file", "folder": "not a regular file", "folder/file": "larger than 3"} {
		if _, err := ReadFile(volume, path, 3); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want %q", path, err, want)
		}
	}
}

func TestBindNeverShowsWhatASwappedLinkPointsTo(t *testing.T) {
	volume, outside := scene(t)
	mt.Must(t, os.Symlink(outside, volume+"/link"))
	ctx, stop := context.WithCancel(t.Context())
	var swapper sync.WaitGroup
	defer swapper.Wait()
	defer stop()
	swapper.Go(func() {
		for ctx.Err() == nil {
			_ = unix.Renameat2(unix.AT_FDCWD, volume+"/folder", unix.AT_FDCWD, volume+"/link", unix.RENAME_EXCHANGE)
		}
	})
	target := filepath.Dir(volume) + "/target"
	for bound := 0; bound < 50; {
		found, err := Open(volume, "folder")
		if err != nil {
			continue
		}
		mt.Must(t, found.Bind(target))
		found.Close()
		mt.Holds(t, target+"/file", "ours")
		mt.Must(t, Release(target))
		bound++
	}
}

func TestBindKeepsItsMountAndReplacesAStaleOne(t *testing.T) {
	volume, _ := scene(t)
	target := filepath.Dir(volume) + "/target"
	for range 2 {
		mt.Must(t, Bind(volume+"/folder", target))
	}
	mt.Must(t, Bind(volume+"/folder/file", target))
	mt.Holds(t, target, "ours")
	if mounts := mt.Mounts(t, target); len(mounts) != 1 {
		t.Errorf("mounts: %v", mounts)
	}
}

func TestBindReplacesAStaleMountThatIsStillOpen(t *testing.T) {
	volume, _ := scene(t)
	target := filepath.Dir(volume) + "/target"
	mt.Must(t, Bind(volume+"/folder/file", target))
	held, err := os.Open(target)
	mt.Must(t, err)
	defer held.Close()
	mt.Must(t, os.Remove(volume+"/folder/file"))
	mt.Write(t, volume+"/folder/file", "new")
	mt.Must(t, Bind(volume+"/folder/file", target))
	mt.Holds(t, target, "new")
}

func TestBindTakesPipesAndSockets(t *testing.T) {
	volume, _ := scene(t)
	for name, kind := range map[string]uint32{"pipe": unix.S_IFIFO, "socket": unix.S_IFSOCK} {
		mt.Must(t, unix.Mknod(filepath.Join(volume, name), kind|0o644, 0))
		found, err := OpenOrMake(volume, name, 0o755)
		mt.Must(t, err)
		target := filepath.Join(filepath.Dir(volume), name)
		mt.Must(t, found.Bind(target))
		found.Close()
		var stat unix.Stat_t
		if err := unix.Stat(target, &stat); err != nil || stat.Mode&unix.S_IFMT != kind {
			t.Errorf("the %s has mode %o: %v", name, stat.Mode, err)
		}
	}
}

func TestUnmountLeavesTheMountsBelowTheSource(t *testing.T) {
	volume, outside := scene(t)
	target := filepath.Dir(volume) + "/target"
	mt.Must(t, Bind(volume, target))
	mt.Bind(t, outside, volume+"/disk") // propagates to the target
	mt.Holds(t, target+"/disk/file", "secret")

	mt.Must(t, Release(target))
	mt.Holds(t, volume+"/disk/file", "secret")
}

func TestRemoveAllStopsAtMountsAndFollowsNoLink(t *testing.T) {
	volume, outside := scene(t)
	mt.Must(t, os.Symlink(outside, volume+"/link"))
	mt.Bind(t, outside, volume+"/a/mount") // of the same file system, so its device number gives nothing away
	mt.Must(t, Bind(outside+"/file", volume+"/b/mount"))
	for _, path := range []string{volume, volume + "/a/mount", volume + "/b"} {
		if err := RemoveAll(t.Context(), path); !errors.Is(err, ErrMounted) {
			t.Errorf("removing %s: %v", path, err)
		}
	}
	mt.Must(t, UnmountTree(volume))
	mt.Must(t, RemoveAll(t.Context(), volume))
	mt.Must(t, RemoveAll(t.Context(), volume+"/gone/already"))
	mt.Holds(t, outside+"/file", "secret")
	if _, err := os.Lstat(volume); err == nil {
		t.Error("the volume is still there")
	}
}

func TestRemoveAllCopesWithAnyDepth(t *testing.T) {
	volume, _ := scene(t)
	fd, err := openTrusted(volume)
	for i := 0; i < 3*groupDepth && err == nil; i++ {
		mt.Must(t, unix.Mkdirat(fd, "d", 0o755))
		parent := fd
		fd, err = openChild(parent, "d", unix.O_PATH)
		closeFD(parent)
	}
	mt.Must(t, err)
	closeFD(fd)
	if err := SetGroup(t.Context(), volume, 7); err == nil || HasGroup(volume, 7) {
		t.Errorf("SetGroup did not refuse the depth: %v", err)
	}
	mt.Must(t, RemoveAll(t.Context(), volume))
}

func TestSetGroupStaysInTheVolume(t *testing.T) {
	volume, outside := scene(t)
	mt.Must(t, os.Symlink(outside+"/file", volume+"/link"))
	mt.Bind(t, outside, volume+"/mount")
	mt.Write(t, volume+"/program", "")
	mt.Must(t, unix.Chmod(volume+"/program", 0o4700))

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if err := SetGroup(cancelled, volume, 7); err == nil || HasGroup(volume, 7) {
		t.Errorf("an interrupted run looks complete: %v", err)
	}
	mt.Must(t, SetGroup(t.Context(), volume, 7))
	if !HasGroup(volume, 7) || HasGroup(volume, 8) {
		t.Error("HasGroup is wrong")
	}
	mt.Owned(t, volume+"/folder", 0o2775, 0, 7)
	mt.Owned(t, volume+"/folder/file", 0o664, 0, 7)
	mt.Owned(t, volume+"/program", 0o4760, 0, 7)
	mt.Owned(t, outside, 0o755, 0, 0)
	mt.Owned(t, outside+"/file", 0o644, 0, 0)
}
