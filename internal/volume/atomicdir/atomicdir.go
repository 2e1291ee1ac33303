// Package atomicdir keeps a set of files in a folder so that a reader sees all of one version or all of the next.
//
// The files live in a folder named for the time of writing. The link "..data" points to it, and each top-level
// name is a link through "..data", so one rename replaces them all. Programs watch for that rename, which makes
// this layout part of Kubernetes' interface. Nothing is synced: the files can always be written again.
package atomicdir

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"cleat/internal/volume/safefs"
)

const (
	dataLink = "..data"
	nextLink = "..data_tmp"
	// reserved begins every name that is not a user's.
	reserved = ".."

	maxPath, maxName = 4096, 255
)

// File is the content and ownership of one file.
type File struct {
	Data []byte
	Mode fs.FileMode
	User *int64 // nil for root
}

// ModeFor is the file's mode in a folder that a group, if any, has to read.
func (f File) ModeFor(group *int64) fs.FileMode {
	if group != nil {
		return f.Mode.Perm() | 0o440
	}
	return f.Mode.Perm()
}

// Current is the path of the version that dir now has.
func Current(dir string) string { return filepath.Join(dir, dataLink) }

// Files holds files by their clean, relative paths.
type Files map[string]File

// Add puts a file at path, in place of any that is there, or says why that is no path for a file.
func (f Files) Add(path string, file File) error {
	if err := safefs.CheckRelative(path); err != nil {
		return fmt.Errorf("path %w", err)
	}
	clean := filepath.Clean(path)
	switch {
	case clean == "." || strings.ContainsRune(clean, 0):
		return fmt.Errorf("path %q does not name a file", path)
	case strings.HasPrefix(clean, reserved):
		return fmt.Errorf("path %q must not start with '..'", path)
	case len(clean) > maxPath:
		return fmt.Errorf("a path must not be longer than %d bytes", maxPath)
	}
	for name := range strings.SplitSeq(clean, "/") {
		if len(name) > maxName {
			return fmt.Errorf("a name in path %q is longer than %d bytes", path, maxName)
		}
	}
	f[clean] = file
	return nil
}

// Filled reports whether a version has been written to dir.
func Filled(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, dataLink))
	return err == nil
}

// Has says which of the paths a reader of dir would not find, if any. A mount point may hide one.
func Has(dir string, paths []string) error {
	for _, path := range paths {
		top, _, _ := strings.Cut(path, "/")
		for _, needed := range []string{top, filepath.Join(dataLink, path)} {
			if _, err := os.Lstat(filepath.Join(dir, needed)); err != nil {
				return err
			}
		}
	}
	return nil
}

// Write makes files the content of dir, readable by group if there is one. If they are already, it only finishes
// what a crash may have cut short. If it fails, readers keep a whole version. Calls for one dir must not overlap.
func Write(ctx context.Context, dir string, files Files, group *int64) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	version, err := root.Readlink(dataLink)
	if err != nil || !holds(root, version, files) {
		version = time.Now().UTC().Format(reserved+"2006_01_02_15_04_05.") + strconv.Itoa(int(rand.Int32()))
		if err := publish(root, version, files, group); err != nil {
			return errors.Join(err, safefs.RemoveAll(context.WithoutCancel(ctx), filepath.Join(dir, version)))
		}
	}
	return tidy(ctx, root, version, files)
}

// holds reports whether the version has exactly these files.
func holds(root *os.Root, version string, files Files) bool {
	if !strings.HasPrefix(version, reserved) || strings.Contains(version, "/") {
		return false
	}
	same := 0
	err := fs.WalkDir(root.FS(), version, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		want, wanted := files[strings.TrimPrefix(path, version+"/")]
		if !wanted || !entry.Type().IsRegular() {
			return fs.ErrInvalid
		}
		content, err := root.ReadFile(path)
		if bytes.Equal(content, want.Data) {
			same++
		}
		return err
	})
	return err == nil && same == len(files)
}

func publish(root *os.Root, version string, files Files, group *int64) error {
	w := writer{root: root, gid: -1, folderMode: 0o755, made: map[string]bool{".": true}}
	if w.group = group; group != nil {
		w.gid, w.folderMode = int(*group), w.folderMode|fs.ModeSetgid
	}
	if err := w.folder(version); err != nil {
		return err
	}
	for path, file := range files {
		if err := w.file(filepath.Join(version, path), file); err != nil {
			return fmt.Errorf("writing %q: %w", path, err)
		}
	}
	if err := safefs.IgnoreMissing(root.Remove(nextLink)); err != nil {
		return err
	}
	if err := root.Symlink(version, nextLink); err != nil {
		return err
	}
	return root.Rename(nextLink, dataLink)
}

// writer fills a new version. It only ever creates, so it cannot write through a link.
type writer struct {
	root       *os.Root
	gid        int
	folderMode fs.FileMode
	group      *int64
	made       map[string]bool
}

func (w *writer) folder(path string) error {
	if w.made[path] {
		return nil
	}
	if err := w.folder(filepath.Dir(path)); err != nil {
		return err
	}
	if err := w.root.Mkdir(path, 0o700); err != nil {
		return err
	}
	w.made[path] = true
	return errors.Join(w.root.Lchown(path, -1, w.gid), w.root.Chmod(path, w.folderMode))
}

func (w *writer) file(path string, content File) error {
	if err := w.folder(filepath.Dir(path)); err != nil {
		return err
	}
	file, err := w.root.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	uid := -1
	if content.User != nil {
		uid = int(*content.User)
	}
	_, err = file.Write(content.Data)
	return errors.Join(err, file.Chown(uid, w.gid), file.Chmod(content.ModeFor(w.group)), file.Close())
}

// tidy brings the top-level links in line with the files and removes other versions. Folders that serve
// as mount points stay, and hide a file of the same name.
func tidy(ctx context.Context, root *os.Root, version string, files Files) error {
	entries, err := fs.ReadDir(root.FS(), ".")
	if err != nil {
		return err
	}
	missing := map[string]bool{}
	for path := range files {
		name, _, _ := strings.Cut(path, "/")
		missing[name] = true
	}
	var stale []string
	for _, entry := range entries {
		switch name := entry.Name(); {
		case missing[name]:
			delete(missing, name)
		case name == dataLink || name == version:
		case strings.HasPrefix(name, reserved) || entry.Type() == fs.ModeSymlink:
			stale = append(stale, name)
		}
	}
	var failures []error
	for name := range missing {
		failures = append(failures, root.Symlink(filepath.Join(dataLink, name), name))
	}
	for _, name := range stale {
		failures = append(failures, safefs.RemoveAll(context.WithoutCancel(ctx), filepath.Join(root.Name(), name)))
	}
	return errors.Join(failures...)
}
