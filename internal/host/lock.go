package host

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"golang.org/x/sys/unix"
)

// Lock is the file by which agents take turns on a node, as when a bootstrap agent hands over to its successor.
type Lock struct{ file *os.File }

// TakeLock waits until no other process holds the file, which it makes if need be.
func TakeLock(ctx context.Context, path string) (Lock, error) {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return Lock{}, err
	}
	slog.Info("Taking the lock file", "path", path)
	taken := make(chan error)
	go func() { // nothing interrupts the call, so it may outlive the wait
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX)
		select {
		case taken <- err:
		case <-ctx.Done():
			_ = file.Close()
		}
	}()
	select {
	case err := <-taken:
		if err != nil {
			return Lock{}, errors.Join(fmt.Errorf("locking %s: %w", path, err), file.Close())
		}
		return Lock{file}, nil
	case <-ctx.Done():
		return Lock{}, ctx.Err()
	}
}

// Release lets the next agent in.
func (l Lock) Release() { _ = l.file.Close() }

// Contended returns a context that ends with its parent, or when another process opens the file.
func (l Lock) Contended(parent context.Context) (context.Context, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK) // fsnotify does not tell of opens
	if err != nil {
		return nil, fmt.Errorf("watching %s: %w", l.file.Name(), err)
	}
	events := os.NewFile(uintptr(fd), "inotify")
	if _, err := unix.InotifyAddWatch(fd, l.file.Name(), unix.IN_OPEN); err != nil {
		return nil, errors.Join(fmt.Errorf("watching %s: %w", l.file.Name(), err), events.Close())
	}
	ctx, cancel := context.WithCancel(parent)
	context.AfterFunc(ctx, func() { _ = events.Close() })
	go func() {
		defer cancel()
		if _, err := events.Read(make([]byte, unix.SizeofInotifyEvent+unix.NAME_MAX+1)); err == nil {
			slog.Info("Another process wants the lock file", "path", l.file.Name())
		}
	}()
	return ctx, nil
}
