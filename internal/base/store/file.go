package store

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	temporarySuffix = ".tmp"
	damagedSuffix   = ".damaged"
)

// WriteFile replaces a file so that a crash or a power cut leaves the old content or the new, never a mixture.
// A folder that is in the file's place is set aside.
func WriteFile(path string, content []byte, mode fs.FileMode) error {
	file, err := os.CreateTemp(filepath.Dir(path), ".*"+temporarySuffix)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	if err = errors.Join(err, file.Chmod(mode), file.Sync(), file.Close()); err == nil {
		if err = os.Rename(file.Name(), path); errors.Is(err, fs.ErrExist) && SetAside(path) == nil {
			err = os.Rename(file.Name(), path)
		}
	}
	if err != nil {
		_ = os.Remove(file.Name())
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// ReadFile is os.ReadFile for what must be a regular file. It does not hang on a pipe, or read a device for ever.
func ReadFile(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	return io.ReadAll(file)
}

// SetAside moves a damaged file out of the way, to where a person can still look at it.
func SetAside(path string) error {
	if os.Rename(path, path+damagedSuffix) == nil {
		return nil
	}
	if _, err := os.Lstat(path); err != nil {
		return err
	}
	_ = os.RemoveAll(path + damagedSuffix) // earlier damage of another type; if it stays, renaming says so
	return os.Rename(path, path+damagedSuffix)
}

// MakeDir is os.MkdirAll that sets aside a file which is in a folder's place. It leaves a link alone, since that may
// lead to a disk which is not mounted yet.
func MakeDir(dir string, mode fs.FileMode) error {
	err := os.MkdirAll(dir, mode)
	blocked, isPathError := errors.AsType[*fs.PathError](err)
	if !isPathError || !errors.Is(err, unix.ENOTDIR) {
		return err
	}
	if info, statErr := os.Lstat(blocked.Path); statErr != nil || !info.Mode().IsRegular() || SetAside(blocked.Path) != nil {
		return err
	}
	slog.Warn("Set aside a file that was in a folder's place", "path", blocked.Path)
	return os.MkdirAll(dir, mode)
}

// Stamp changes when a file is replaced, written or removed. That of a missing file is zero.
type Stamp struct {
	inode          uint64
	size, modified int64
}

// StampOf looks at the file now.
func StampOf(path string) Stamp {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return Stamp{}
	}
	return Stamp{stat.Ino, stat.Size, stat.Mtim.Nano()}
}
