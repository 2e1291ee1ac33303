package run

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"cleat/internal/base/yamlfile"
	"cleat/internal/staticpod/workload"
)

// maxBytes bounds all manifests together. One file has yamlfile's limit.
const maxBytes = 3 * yamlfile.MaxBytes

// source is one argument: a file, a folder, or a stream, which can be read only once.
type source struct {
	Name      string
	IsFolder  bool
	IsStream  bool
	Documents [][]byte // a stream's
}

func openSources(ctx context.Context, paths []string) (sources []source, err error) {
	for _, path := range paths {
		s := source{Name: "standard input", IsStream: true}
		open := func() (*os.File, error) { return os.Stdin, nil }
		if path != "-" {
			info, err := os.Stat(path)
			if err != nil {
				return nil, err
			}
			s = source{Name: filepath.Clean(path), IsFolder: info.IsDir(), IsStream: info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) != 0}
			open = func() (*os.File, error) { return os.Open(path) }
		}
		if s.IsStream {
			if s.Documents, err = readStream(ctx, s.Name, open); err != nil {
				return nil, err
			}
		}
		sources = append(sources, s)
	}
	return sources, nil
}

// readStream lets Ctrl-C end the wait for a writer.
func readStream(ctx context.Context, name string, open func() (*os.File, error)) ([][]byte, error) {
	var documents [][]byte
	done := make(chan error, 1)
	go func() {
		stream, err := open()
		if err == nil {
			documents, err = yamlfile.Read(name, stream)
		}
		done <- err
	}()
	select {
	case err := <-done:
		return documents, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// folder is where the source's files are.
func (s source) folder() string {
	if s.IsFolder {
		return s.Name
	}
	return filepath.Dir(s.Name)
}

// isManifest goes by the name, as kubectl does in a folder. That leaves out editors' backups too.
func isManifest(name string) bool {
	return !strings.HasPrefix(name, ".") && slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(name)))
}

func (s source) paths() (paths []string, err error) {
	if !s.IsFolder {
		return []string{s.Name}, nil
	}
	entries, err := os.ReadDir(s.Name)
	for _, entry := range entries {
		if isManifest(entry.Name()) && !entry.IsDir() {
			paths = append(paths, filepath.Join(s.Name, entry.Name()))
		}
	}
	return paths, err
}

// manifests reads the sources, and remembers what they last said.
type manifests struct {
	sources []source
	options workload.Options
	applied []workload.File
}

func newManifests(sources []source, w workspace) *manifests {
	return &manifests{sources: sources, options: workload.Options{NodeName: nodeName, ClaimsDir: w.path(claimsDir)}}
}

// first is read for the start of a run, which must have something to do.
func (m *manifests) first(publish []workload.Publication) (*workload.Set, error) {
	set, err := m.read()
	if err != nil {
		return nil, err
	}
	if set == nil {
		return nil, errors.New("there are no manifests; of a folder, only the files *.yaml, *.yml and *.json directly in it are read")
	}
	if len(set.Pods) == 0 {
		return nil, errors.New(strings.Join(append([]string{"the manifests hold no pod"}, set.Notes...), "\n"))
	}
	for _, p := range publish {
		if _, err := set.Target(p); err != nil {
			return nil, err
		}
	}
	return set, nil
}

// read returns nil if the manifests say what they did.
func (m *manifests) read() (*workload.Set, error) {
	files, err := m.files()
	if err != nil || slices.EqualFunc(files, m.applied, sameFile) {
		return nil, err
	}
	for _, file := range files {
		hadSome := slices.ContainsFunc(m.applied, func(old workload.File) bool { return old.Name == file.Name && len(old.Documents) > 0 })
		if len(file.Documents) == 0 && hadSome { // as it is in the middle of being saved
			return nil, fmt.Errorf("%s: it is empty; to run nothing, make it a List with items: []", file.Name)
		}
	}
	set, err := workload.Build(files, m.options)
	if err == nil {
		m.applied = files
	}
	return set, err
}

func sameFile(a, b workload.File) bool {
	return a.Name == b.Name && slices.EqualFunc(a.Documents, b.Documents, bytes.Equal)
}

func (m *manifests) files() (files []workload.File, err error) {
	size := 0
	for _, s := range m.sources {
		paths, err := s.paths()
		if err != nil {
			return nil, err
		}
		for _, path := range paths {
			file := workload.File{Name: path, Documents: s.Documents}
			if !s.IsStream {
				if file.Documents, err = yamlfile.ReadFile(path); err != nil {
					return nil, err
				}
			}
			for _, document := range file.Documents {
				size += len(document)
			}
			if files = append(files, file); size > maxBytes {
				return nil, fmt.Errorf("%s: together, the manifests are larger than the limit of %d MiB", path, maxBytes>>20)
			}
		}
	}
	return files, nil
}
