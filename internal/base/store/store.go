// Package store keeps the few decisions that a crash must not undo: one small, versioned, checksummed JSON file
// for each, replaced atomically and readable by root alone. Nothing that is wrong with one file affects another.
package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"log/slog"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"cleat/internal/base/dirwatch"
)

const (
	suffix = ".json"
	// newerSuffix, with a version after it, marks a record that waits for a release which can read it.
	newerSuffix = suffix + ".v"
	folderMode  = 0o700
)

// Table is a folder of records of one type. Different keys may be written at the same time.
// It remembers the values that it loads and is given, so they must not be changed afterwards.
type Table[T any] struct {
	dir     string
	version int

	// writing is shared by Put and Delete. Mending excludes them, or it could bring back an outdated record.
	writing sync.RWMutex

	mu    sync.Mutex
	held  map[string]written[T]
	newer map[string][]string // the files of later releases, by key
}

type written[T any] struct {
	value T
	stamp Stamp
}

type envelope struct {
	Version  int             `json:"version"`
	Checksum uint32          `json:"crc32"`
	Data     json.RawMessage `json:"data"`
}

// Open reads every record that it can, and describes the others, which it sets aside.
// Raise the version when an older release would misread a record.
func Open[T any](dir string, version int) (table *Table[T], records map[string]T, problems []error) {
	t := &Table[T]{dir: dir, version: version, held: map[string]written[T]{}, newer: map[string][]string{}}
	var entries []fs.DirEntry
	err := MakeDir(dir, folderMode)
	if err == nil {
		entries, err = os.ReadDir(dir)
	}
	problems = []error{err}
	for _, entry := range entries { // sorted, so a record comes before those that were set aside for it
		problems = append(problems, t.take(entry.Name()))
	}
	records = map[string]T{}
	for key, held := range t.held {
		records[key] = held.value
	}
	return t, records, slices.DeleteFunc(problems, func(err error) bool { return err == nil })
}

// take deals with one entry of the folder.
func (t *Table[T]) take(name string) error {
	path := filepath.Join(t.dir, name)
	if strings.HasSuffix(name, temporarySuffix) {
		_ = os.Remove(path) // a write that a crash cut short
		return nil
	}
	if key, isRecord := keyOf(name, suffix); isRecord {
		return t.load(key)
	}
	stem := strings.TrimRight(name, "0123456789")
	key, isNewer := keyOf(stem, newerSuffix)
	version, err := strconv.Atoi(name[len(stem):])
	if !isNewer || err != nil {
		return nil
	}
	// What an older release has decided since then is the more recent.
	if _, superseded := t.held[key]; superseded || version > t.version {
		t.newer[key] = append(t.newer[key], path)
		return nil
	}
	if err := os.Rename(path, t.path(key)); err != nil {
		return err
	}
	return t.load(key)
}

func keyOf(name, ending string) (key string, ok bool) {
	escaped, ok := strings.CutSuffix(name, ending)
	key, err := url.PathUnescape(escaped)
	return key, ok && err == nil
}

func (t *Table[T]) load(key string) error {
	path := t.path(key)
	var stored envelope
	var value T
	content, err := ReadFile(path)
	if err == nil {
		err = json.Unmarshal(content, &stored)
	}
	switch {
	case err != nil:
	case stored.Version > t.version:
		// The checksum does not cover the version, so this may be damage too. Either way it is kept, and not read.
		aside := strings.TrimSuffix(path, suffix) + newerSuffix + strconv.Itoa(stored.Version)
		t.newer[key] = append(t.newer[key], aside)
		return errors.Join(fmt.Errorf("%s: written by a newer release of cleat; kept as %s", path, filepath.Base(aside)), os.Rename(path, aside))
	case stored.Checksum != crc32.ChecksumIEEE(stored.Data):
		err = errors.New("checksum does not match")
	default:
		err = json.Unmarshal(stored.Data, &value)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("%s: %w", path, err), SetAside(path))
	}
	t.held[key] = written[T]{value, StampOf(path)}
	return nil
}

func (t *Table[T]) path(key string) string { return pathOf(t.dir, key) }

func pathOf(dir, key string) string { return filepath.Join(dir, url.PathEscape(key)+suffix) }

// Has reports whether a table that another process has open holds a record.
func Has(dir, key string) bool { return StampOf(pathOf(dir, key)) != Stamp{} }

// Get returns the record that the disk has.
func (t *Table[T]) Get(key string) (value T, has bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	held, has := t.held[key]
	return held.value, has
}

// Put returns once the record is on disk.
func (t *Table[T]) Put(key string, value T) error {
	t.writing.RLock()
	defer t.writing.RUnlock()
	return t.write(key, value)
}

func (t *Table[T]) write(key string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	content, err := json.Marshal(envelope{t.version, crc32.ChecksumIEEE(data), data})
	if err != nil {
		return err
	}
	if err = WriteFile(t.path(key), content, 0o600); isMissing(err) {
		if err = MakeDir(t.dir, folderMode); err == nil {
			err = WriteFile(t.path(key), content, 0o600)
		}
	}
	if err != nil {
		return err
	}
	stamp := StampOf(t.path(key))
	t.mu.Lock()
	defer t.mu.Unlock()
	t.held[key] = written[T]{value, stamp}
	return nil
}

func isMissing(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) }

// Delete removes the record, if there is one, and all that was set aside for it.
func (t *Table[T]) Delete(key string) error {
	t.writing.RLock()
	defer t.writing.RUnlock()
	t.mu.Lock()
	paths := append([]string{t.path(key), t.path(key) + damagedSuffix}, t.newer[key]...)
	delete(t.held, key)
	t.mu.Unlock()
	for _, path := range paths {
		if err := os.RemoveAll(path); err != nil && !isMissing(err) {
			return err
		}
	}
	return nil
}

// RemoveDamaged deletes the damaged files that Open has set aside.
func (t *Table[T]) RemoveDamaged() error {
	entries, err := os.ReadDir(t.dir)
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), damagedSuffix) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(t.dir, entry.Name())))
		}
	}
	return err
}

// RemoveNewer deletes the records of later releases that Open has set aside.
func (t *Table[T]) RemoveNewer() (err error) {
	t.mu.Lock()
	paths := slices.Concat(slices.Collect(maps.Values(t.newer))...)
	t.mu.Unlock()
	for _, path := range paths {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}

// Keep writes again each record that is removed or overwritten, until the context ends.
func (t *Table[T]) Keep(ctx context.Context) { dirwatch.Keep(ctx, t.dir, t.mend) }

func (t *Table[T]) mend() error {
	t.mu.Lock()
	keys := slices.Collect(maps.Keys(t.held))
	t.mu.Unlock()
	keys = slices.DeleteFunc(keys, func(key string) bool {
		_, lost := t.lost(key)
		return !lost
	})
	err := MakeDir(t.dir, folderMode)
	for _, key := range keys {
		if err == nil {
			err = t.rewrite(key)
		}
	}
	return err
}

func (t *Table[T]) rewrite(key string) error {
	t.writing.Lock()
	defer t.writing.Unlock()
	value, lost := t.lost(key)
	if !lost {
		return nil // a Put or a Delete was under way
	}
	slog.Warn("Writing a lost record again", "file", t.path(key))
	return t.write(key, value)
}

// lost reports whether the disk no longer has the record as it was written.
func (t *Table[T]) lost(key string) (T, bool) {
	stamp := StampOf(t.path(key))
	t.mu.Lock()
	defer t.mu.Unlock()
	held, exists := t.held[key]
	return held.value, exists && (held.stamp != stamp || stamp == Stamp{})
}
