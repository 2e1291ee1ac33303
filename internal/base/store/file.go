package store

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	temporarySuffix = ".tmp"
	damagedSuffix   = ".damaged"
)

// WriteFile replaces a file so that a crash or a power cut leaves the old content or the new, never a mixture.
func WriteFile(path string, content []byte, mode fs.FileMode) error {
	file, err := os.CreateTemp(filepath.Dir(path), ".*"+temporarySuffix)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	if err = errors.Join(err, file.Chmod(mode), file.Sync(), file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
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

// SetAside moves a damaged file out of the way, to where a person can still look at it.
func SetAside(path string) error { return os.Rename(path, path+damagedSuffix) }
