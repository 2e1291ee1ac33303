// Package store keeps the few decisions that a crash must not undo: one small, versioned, checksummed JSON file
// for each, replaced atomically and readable by root alone.
package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
)

const suffix = ".json"

// ErrNewer means that a later release wrote the record. Going on without it could undo a decision.
var ErrNewer = errors.New("written by a newer release of cleat")

// Table is a folder of records of one type. Different keys may be written at the same time.
type Table[T any] struct {
	dir     string
	version int
}

type envelope struct {
	Version  int             `json:"version"`
	Checksum uint32          `json:"crc32"`
	Data     json.RawMessage `json:"data"`
}

// Open makes the table's folder if need be. Raise the version when an older release would misread a record.
func Open[T any](dir string, version int) (*Table[T], error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	return &Table[T]{dir: dir, version: version}, nil
}

func (t *Table[T]) path(key string) string { return filepath.Join(t.dir, url.PathEscape(key)+suffix) }

// Put returns once the record is on disk.
func (t *Table[T]) Put(key string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	content, err := json.Marshal(envelope{t.version, crc32.ChecksumIEEE(data), data})
	if err != nil {
		return err
	}
	return WriteFile(t.path(key), content, 0o600)
}

// Delete removes the record, if there is one.
func (t *Table[T]) Delete(key string) error {
	for _, path := range []string{t.path(key), t.path(key) + damagedSuffix} {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// Load reads every record. Call it before the first Put. A damaged file is set aside and described in damaged;
// the error is for a folder that cannot be read, or ErrNewer.
func (t *Table[T]) Load() (records map[string]T, damaged []error, err error) {
	entries, err := os.ReadDir(t.dir)
	if err != nil {
		return nil, nil, err
	}
	records = map[string]T{}
	for _, entry := range entries {
		path := filepath.Join(t.dir, entry.Name())
		if strings.HasSuffix(path, temporarySuffix) {
			_ = os.Remove(path) // a write that a crash cut short
		}
		escaped, isRecord := strings.CutSuffix(entry.Name(), suffix)
		key, err := url.PathUnescape(escaped)
		if !isRecord || err != nil {
			continue
		}
		content, err := os.ReadFile(path)
		if err != nil {
			return nil, nil, err
		}
		switch value, err := t.decode(content); {
		case errors.Is(err, ErrNewer):
			return nil, nil, fmt.Errorf("%s: %w", path, err)
		case err != nil:
			damaged = append(damaged, errors.Join(fmt.Errorf("%s: %w", path, err), SetAside(path)))
		default:
			records[key] = value
		}
	}
	return records, damaged, nil
}

// RemoveDamaged deletes the files that Load has set aside.
func (t *Table[T]) RemoveDamaged() error {
	entries, err := os.ReadDir(t.dir)
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), damagedSuffix) {
			err = errors.Join(err, os.Remove(filepath.Join(t.dir, entry.Name())))
		}
	}
	return err
}

func (t *Table[T]) decode(content []byte) (value T, err error) {
	var stored envelope
	switch err := json.Unmarshal(content, &stored); {
	case err != nil:
		return value, err
	case stored.Version > t.version:
		return value, ErrNewer
	case stored.Checksum != crc32.ChecksumIEEE(stored.Data):
		return value, errors.New("checksum does not match")
	}
	err = json.Unmarshal(stored.Data, &value)
	return value, err
}
