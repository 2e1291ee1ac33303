package logs

import (
	"compress/gzip"
	"context"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"slices"

	"cleat/internal/base/sched"
)

// keepCompressed runs beside a log's rotation, which therefore never waits for gzip.
func (m *Manager) keepCompressed(ctx context.Context, path string, rotated <-chan struct{}) {
	for {
		select {
		case <-rotated:
		case <-ctx.Done():
			return
		}
		select {
		case m.turns <- struct{}{}:
		case <-ctx.Done():
			return
		}
		if err := sched.Isolate(slog.Default(), func() error { return compressOlder(ctx, path) }); err != nil {
			slog.Warn("Cannot compress a container's rotated log", "path", path, "err", err)
		}
		<-m.turns
	}
}

// compressOlder leaves the newest rotated file plain, since log shippers may still be reading it.
func compressOlder(ctx context.Context, path string) error {
	path, release, err := pin(path)
	if err != nil {
		return unlessMissing(err)
	}
	defer release()
	rotations, err := stamps(path)
	for _, stamp := range slices.Backward(rotations[:max(0, len(rotations)-1)]) { // the oldest may soon be removed
		if ctx.Err() == nil {
			err = errors.Join(err, unlessMissing(compress(path+"."+stamp)))
		}
	}
	return err
}

// compress replaces a file with its gzipped form. At every moment one of the two is there, and whole.
func compress(path string) error {
	plain, err := openSegment(path)
	if err != nil {
		return err
	}
	defer plain.file.Close()
	if err := errors.Join(plain.measure(), unlessMissing(os.Remove(path+partialSuffix))); err != nil {
		return err
	}
	partial, err := os.OpenFile(path+partialSuffix, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
	if err != nil {
		return err
	}
	packer, _ := gzip.NewWriterLevel(partial, gzip.BestSpeed) // The level is valid.
	_, err = io.Copy(packer, plain.file)
	if err = errors.Join(err, packer.Close(), partial.Sync(), partial.Close()); err == nil {
		err = os.Rename(partial.Name(), path+gzipSuffix)
	}
	if err != nil {
		return errors.Join(err, unlessMissing(os.Remove(partial.Name())))
	}
	if err = os.Remove(path); errors.Is(err, fs.ErrNotExist) {
		return os.Remove(path + gzipSuffix) // A rotation has dropped the file meanwhile.
	}
	return err
}
