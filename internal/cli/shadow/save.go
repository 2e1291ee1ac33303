package shadow

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"cleat/internal/base/version"
	"cleat/internal/pod/flight"
	"cleat/internal/shadow/judge"
)

// saver writes to the one folder that the shadow may change. Without one it does nothing.
type saver struct {
	root       *os.Root
	recordings int
}

// open removes the recordings of the run before, which the new report does not name.
func (s *saver) open(folder string) (err error) {
	if folder == "" {
		return nil
	}
	if err = os.MkdirAll(folder, 0o700); err == nil {
		s.root, err = os.OpenRoot(folder)
	}
	if err != nil {
		return fmt.Errorf("--save: %w", err)
	}
	old, err := fs.Glob(s.root.FS(), "difference-*.rec")
	for _, name := range old {
		err = errors.Join(err, s.root.Remove(name))
	}
	return err
}

func (s *saver) write(name string, content []byte) bool {
	err := s.root.WriteFile(name+".new", content, 0o600)
	if err == nil {
		err = s.root.Rename(name+".new", name)
	}
	if err != nil {
		slog.Warn("Cannot save", "file", name, "error", err)
	}
	return err == nil
}

// saveReport also writes the line that cleat-swap shows.
func (s *saver) saveReport(report judge.Report) {
	if s.root != nil {
		content, _ := json.MarshalIndent(report, "", "  ") //nolint:errchkjson // its numbers are finite
		s.write("report.json", append(content, '\n'))
		s.write("verdict", fmt.Appendf(nil, "%s, until %s.\n", report.Verdict, report.At.Format(time.RFC3339)))
	}
}

// saveRecording leaves out the two values, which may be a pod's literals. It returns the file's path, if there is one.
func (s *saver) saveRecording(node string, entry judge.Entry, difference judge.Difference) string {
	if s.root == nil || len(difference.Moments) == 0 {
		return ""
	}
	content := flight.AppendHeader([]byte("# "+entry.Heading()+"\n"), flight.Header{Node: node, Build: version.Cleat + " as a shadow"})
	var scribe flight.Scribe
	for _, moment := range difference.Moments {
		content = scribe.Append(content, moment)
	}
	s.recordings++
	name := fmt.Sprintf("difference-%d.rec", s.recordings)
	if !s.write(name, content) {
		return ""
	}
	return filepath.Join(s.root.Name(), name)
}
