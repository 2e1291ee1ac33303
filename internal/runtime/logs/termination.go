package logs

import (
	"bytes"
	"context"
	"io"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/podspec"
)

// The sizes that the API promises for terminationMessagePath and terminationMessagePolicy.
const (
	maxMessage       = 4 << 10
	maxFallback      = 2 << 10
	maxFallbackLines = 80
)

// TerminationMessage reads what an exited container left, by the policy in its annotations, within limit bytes.
func (m *Manager) TerminationMessage(status *runtimeapi.ContainerStatus, limit int) string {
	message := WrittenMessage(status, min(max(limit, 0), maxMessage))
	policy := v1.TerminationMessagePolicy(status.GetAnnotations()[podspec.TerminationPolicyAnnotation])
	if len(message) == 0 && policy == v1.TerminationMessageFallbackToLogsOnError && status.GetExitCode() != 0 {
		exited := make(chan struct{})
		close(exited)
		end := &lastBytes{limit: min(max(limit, 0), maxFallback), lines: maxFallbackLines}
		// Following waits for the runtime's last writes. A log that cannot be read leaves no message.
		path := dockerFile(status.GetLogPath(), status.GetId())
		_ = m.Read(context.Background(), end, path, ReadOptions{TailLines: new(int64(maxFallbackLines)), FollowUntil: exited})
		message = end.kept
	}
	// The API server would store other bytes than it was sent, and the status would never settle.
	return strings.ToValidUTF8(string(message), "?")
}

// WrittenMessage is the end of the file in which a container leaves its termination message.
func WrittenMessage(status *runtimeapi.ContainerStatus, limit int) []byte {
	path := status.GetAnnotations()[podspec.TerminationPathAnnotation]
	for _, mount := range slices.Backward(status.GetMounts()) {
		if path == "" || mount.GetContainerPath() != path {
			continue
		}
		s, err := openSegment(mount.GetHostPath())
		if err != nil {
			return nil
		}
		defer s.file.Close()
		if s.measure() != nil {
			return nil
		}
		size := min(s.size, int64(limit))
		message, _ := io.ReadAll(io.NewSectionReader(s.file, s.size-size, size))
		return message
	}
	return nil
}

// lastBytes keeps the end of what is written to it, within a number of bytes and of lines.
type lastBytes struct {
	limit, lines int
	kept         []byte
}

func (l *lastBytes) Write(text []byte) (int, error) {
	l.kept = append(l.kept, text...)
	l.kept = l.kept[max(0, len(l.kept)-l.limit):]
	if lines := slices.Collect(bytes.Lines(l.kept)); len(lines) > l.lines {
		l.kept = slices.Concat(lines[len(lines)-l.lines:]...)
	}
	return len(text), nil
}
