// Package certs keeps the node's certificates: the one that it shows the API server, the one that it serves,
// and the authority of its clients. The files are the upstream kubelet's, so that either agent can go on from the other.
package certs

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	certutil "k8s.io/client-go/util/cert"

	"cleat/internal/base/store"
	"cleat/internal/base/yamlfile"
)

// certStore names the certificates that rotation keeps in a folder, each in one file with its key.
type certStore struct{ dir, name string }

// current is the link to the newest file.
func (s certStore) current() string { return filepath.Join(s.dir, s.name+"-current.pem") }

func (s certStore) load() (*tls.Certificate, error) { return loadPair(s.current(), s.current()) }

func loadPair(certFile, keyFile string) (*tls.Certificate, error) {
	chain, err := yamlfile.ReadText(certFile)
	if err != nil {
		return nil, err
	}
	key, err := yamlfile.ReadText(keyFile)
	if err != nil {
		return nil, err
	}
	certificate, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, err
	}
	return &certificate, nil
}

func loadAuthorities(path string) (*x509.CertPool, error) {
	text, err := yamlfile.ReadText(path)
	if err != nil {
		return nil, err
	}
	pool, err := certutil.NewPoolFromBytes(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return pool, nil
}

// save moves the link only once the new file is on disk, and in one step.
func (s certStore) save(content []byte) error {
	file := filepath.Join(s.dir, s.name+time.Now().Format("-2006-01-02-15-04-05.pem"))
	if err := store.MakeDir(s.dir, 0o700); err != nil {
		return err
	}
	if err := store.WriteFile(file, content, 0o600); err != nil {
		return err
	}
	return s.linkTo(file)
}

func (s certStore) linkTo(file string) error {
	link := filepath.Join(s.dir, s.name+"-updated.pem")
	_ = os.Remove(link) // a crash may have left it
	if err := os.Symlink(file, link); err != nil {
		return err
	}
	return os.Rename(link, s.current())
}

// relink points a link that is missing or leads to no certificate at the newest file that has a valid one.
func (s certStore) relink() error {
	if _, err := s.load(); err == nil {
		return nil
	}
	entries, _ := os.ReadDir(s.dir) // with no folder there is nothing to link to
	for _, entry := range slices.Backward(entries) {
		file := filepath.Join(s.dir, entry.Name())
		if dated, _ := filepath.Match(s.name+"-[0-9]*.pem", entry.Name()); !dated {
			continue
		}
		if certificate, _ := loadPair(file, file); !expired(certificate) {
			slog.Warn("Making the lost link to a certificate again", "link", s.current(), "file", file)
			if info, err := os.Lstat(s.current()); err == nil && info.Mode().Type() != os.ModeSymlink {
				_ = store.SetAside(s.current()) // if it stays in the way, linking says so
			}
			return s.linkTo(file)
		}
	}
	return nil
}

// reloading is a value read from files. It looks for changes when it is asked, so nothing has to tick or watch.
type reloading[T any] struct {
	paths  []string // empty to never reload
	read   func() (*T, error)
	latest atomic.Pointer[loaded[T]]
}

type loaded[T any] struct {
	value *T
	files []os.FileInfo
}

func newReloading[T any](reload bool, read func() (*T, error), paths ...string) (*reloading[T], error) {
	r := &reloading[T]{read: read}
	if reload {
		r.paths = paths
	}
	files := r.stat()
	value, err := read()
	r.latest.Store(&loaded[T]{value, files})
	return r, err
}

func (r *reloading[T]) stat() (files []os.FileInfo) {
	for _, path := range r.paths {
		if info, err := os.Stat(path); err == nil {
			files = append(files, info)
		}
	}
	return files
}

// get keeps the last good value while the files are missing, half written or do not belong together.
func (r *reloading[T]) get() *T {
	last, files := r.latest.Load(), r.stat()
	if slices.EqualFunc(last.files, files, func(a, b os.FileInfo) bool {
		return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
	}) {
		return last.value
	}
	value, err := r.read()
	if err != nil {
		slog.Warn("Keeping the certificate in use, because its changed file cannot be read", "files", r.paths, "err", err)
		value = last.value
	}
	r.latest.CompareAndSwap(last, &loaded[T]{value, files})
	return value
}
