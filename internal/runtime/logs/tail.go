package logs

import (
	"errors"
	"io"
	"slices"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
)

// seekTail finds where the last lines begin. It counts the container's lines, not the records that they are split into.
func (r *reader) seekTail(wanted int64) error {
	sawRecord := false
	for i, s := range slices.Backward(r.segments) {
		// Look at ever more of the file's end, so that a short tail of a large file is quick.
		for distance := int64(bufferSize); ; distance *= 8 {
			found, err := s.countLines(distance, r.buffer)
			if err != nil {
				return err
			}
			if !sawRecord && found.records > 0 {
				sawRecord = true
				if found.unfinished {
					wanted-- // The log ends in a line without a newline, such as a prompt, and that counts too.
				}
			}
			if found.lines > wanted {
				closeSegments(r.segments[:i])
				r.segments = r.segments[i:]
				if r.skip = found.lines - wanted; wanted < 0 {
					r.skip, s.offset = 0, found.end // Not even the unfinished line is wanted.
				}
				return nil
			}
			if s.offset == 0 {
				wanted -= found.lines
				break
			}
		}
	}
	return nil
}

type lineCount struct {
	records, lines int64
	unfinished     bool  // the last record is partial
	end            int64 // the offset after it
}

// countLines counts from about the given distance before the end, and leaves the offset there.
func (s *segment) countLines(distance int64, buffer []byte) (lineCount, error) {
	var count lineCount
	if err := s.rewind(distance, buffer); err != nil {
		return count, err
	}
	consumed, err := s.scan(buffer, func(each record) error {
		count.records++
		if count.unfinished = each.partial; !each.partial {
			count.lines++
		}
		return nil
	})
	if count.end = s.offset + consumed; s.gzipped {
		count.end = s.size
	}
	return count, err
}

// End returns the last whole records of an instance's log, within a size, as a log that Read takes.
func (m *Manager) End(pod *v1.Pod, instance *plan.Instance, size int64) (end []byte, err error) {
	segments, err := openSegments(m.Source(pod, instance), "")
	defer closeSegments(segments)
	buffer := make([]byte, 4<<10)
	for _, s := range slices.Backward(segments) {
		if s.gzipped {
			break
		}
		if err := errors.Join(s.measure(), s.rewind(size-int64(len(end)), buffer)); err != nil {
			return end, err
		}
		from := max(s.offset, s.size-size+int64(len(end))) // one record may be longer than all that is wanted
		part, err := io.ReadAll(io.NewSectionReader(s.file, from, s.size-from))
		if end = append(part, end...); err != nil || from > 0 {
			return end, err
		}
	}
	return end, err
}
