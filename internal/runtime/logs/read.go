package logs

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"time"
)

// timestampLayout has a fixed width, unlike time.RFC3339Nano.
const timestampLayout = "2006-01-02T15:04:05.000000000Z07:00"

const bufferSize = 32 << 10

// clockSlack covers the coarse clock by which the kernel dates files.
const clockSlack = time.Second

// ReadOptions selects what to read. The zero value is the whole log as it is now, rotated files included.
type ReadOptions struct {
	TailLines  *int64
	Since      time.Time
	LimitBytes int64  // zero: no limit
	Stream     string // "stdout" or "stderr"; empty for both
	Timestamps bool
	// FollowUntil, if not nil, asks for what is written later too. The caller closes it once the container has exited.
	FollowUntil <-chan struct{}
}

var errLimitReached = errors.New("limit reached")

// reader is one request for a log.
type reader struct {
	ReadOptions
	path     string
	segments []*segment // those still to read, oldest first
	buffer   []byte
	out      *bufio.Writer

	skip    int64 // lines to pass over before the tail begins
	midLine bool
	written int64
}

// Read writes the text of the log at path. It returns fs.ErrNotExist if there is no such log.
func (m *Manager) Read(ctx context.Context, w io.Writer, path string, options ReadOptions) error {
	return read(ctx, w, path, options, m.notifier)
}

// ReadStill is Read without an agent, and so without following.
func ReadStill(ctx context.Context, w io.Writer, path string, options ReadOptions) error {
	options.FollowUntil = nil
	return read(ctx, w, path, options, nil)
}

func read(ctx context.Context, w io.Writer, path string, options ReadOptions, changes *notifier) error {
	r := &reader{ReadOptions: options, path: path, buffer: make([]byte, bufferSize), out: bufio.NewWriterSize(w, bufferSize)}
	defer func() { closeSegments(r.segments) }()
	err := r.open(ctx, "")
	if err == nil && len(r.segments) == 0 {
		err = fmt.Errorf("%s: %w", path, fs.ErrNotExist)
	}
	if err == nil && r.TailLines != nil {
		err = r.seekTail(*r.TailLines)
	}
	if err == nil {
		err = r.drain(ctx)
	}
	if err == nil && r.FollowUntil != nil {
		err = r.follow(ctx, changes)
	}
	if errors.Is(err, errLimitReached) {
		err = nil
	}
	return errors.Join(err, r.out.Flush())
}

// open adds the files that come after a stamp, and measures all. Only the last may still grow.
func (r *reader) open(ctx context.Context, after string) error {
	later, err := openSegments(r.path, after)
	if err != nil {
		return err
	}
	if len(r.segments) > 0 && len(later) > 0 && later[0].sameFile(r.segments[0]) {
		closeSegments(later[:1]) // A rotation failed just now, and the file has its old name again.
		later = later[1:]
	}
	r.segments = append(r.segments, later...)
	for i, s := range r.segments {
		if i < len(r.segments)-1 && !s.gzipped {
			s.awaitClosed(ctx)
		}
		if err := s.measure(); err != nil {
			return err
		}
	}
	return nil
}

// drain prints all that has been measured. The last file stays open, since more may come.
func (r *reader) drain(ctx context.Context) error {
	for {
		s := r.segments[0]
		if s.offset < s.size && (r.skip > 0 || !s.modified.Add(clockSlack).Before(r.Since)) {
			consumed, err := s.scan(r.buffer, r.print)
			if err = errors.Join(err, ctx.Err()); err != nil {
				return err
			}
			if s.offset += consumed; s.gzipped {
				s.offset = s.size
			}
		}
		if len(r.segments) == 1 {
			return nil
		}
		closeSegments(r.segments[:1])
		r.segments = r.segments[1:]
	}
}

// follow prints what is added, across rotations, until the container has exited and its last words are out.
func (r *reader) follow(ctx context.Context, changes *notifier) error {
	for {
		current := r.segments[0]
		changed, release := changes.next(current.handle())
		done, err := r.catchUp(ctx)
		if !done && err == nil && r.segments[0] == current {
			var retry <-chan time.Time
			if stamp, removed := current.stamp(r.path); stamp != "" || removed {
				retry = time.After(pollInterval) // The next file is not there yet, and its arrival gives no notice.
			}
			select {
			case <-changed:
			case <-retry:
			case <-r.FollowUntil:
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
		release()
		if done || err != nil {
			return err
		}
	}
}

// catchUp prints what has been written since the last look, and reports whether that was all.
func (r *reader) catchUp(ctx context.Context) (done bool, err error) {
	select {
	case <-r.FollowUntil:
		done = true
	default:
	}
	current := r.segments[0]
	switch stamp, removed := current.stamp(r.path); {
	case stamp != "":
		err = unlessMissing(r.open(ctx, stamp))
	case removed:
		err = unlessMissing(r.open(ctx, afterEveryStamp))
	}
	if err != nil {
		return false, err
	}
	last := r.segments[len(r.segments)-1]
	if done {
		last.awaitClosed(ctx)
	}
	if err := errors.Join(current.measure(), last.measure()); err != nil {
		return false, err
	}
	if err := r.drain(ctx); err != nil {
		return false, err
	}
	return done, r.out.Flush()
}

// afterEveryStamp selects the live file alone.
const afterEveryStamp = "~"

func (r *reader) print(each record) error {
	if r.skip > 0 {
		if !each.partial {
			r.skip--
		}
		return nil
	}
	if r.Stream != "" && r.Stream != string(each.stream) {
		return nil
	}
	if r.Timestamps || !r.Since.IsZero() {
		at, err := time.Parse(time.RFC3339Nano, string(each.time))
		if err != nil || at.Before(r.Since) {
			return nil //nolint:nilerr // A damaged record is passed over.
		}
		if r.Timestamps && !r.midLine {
			if err := r.write(at.AppendFormat(nil, timestampLayout+" ")); err != nil {
				return err
			}
		}
	}
	r.midLine = each.partial
	return r.write(each.text)
}

func (r *reader) write(text []byte) error {
	full := r.LimitBytes > 0 && int64(len(text)) >= r.LimitBytes-r.written
	if full {
		text = text[:r.LimitBytes-r.written]
	}
	r.written += int64(len(text))
	if _, err := r.out.Write(text); err != nil || !full {
		return err
	}
	return errLimitReached
}
