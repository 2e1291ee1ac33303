package plan

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var rewrite = flag.Bool("rewrite", false, "write the planner's answers into the transcripts")

// A transcript has comments (#), things that happen (>), and after each the planner's answer. See world.apply.
func TestTranscripts(t *testing.T) {
	files, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(files) == 0 {
		t.Fatalf("no transcripts: %v", err)
	}
	for _, file := range files {
		t.Run(strings.TrimSuffix(filepath.Base(file), ".txt"), func(t *testing.T) {
			want, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			w := newWorld(t)
			for line := range strings.Lines(string(want)) {
				if command, ok := strings.CutPrefix(line, "> "); ok {
					w.out.WriteString(line)
					w.apply(strings.TrimSpace(command))
					w.settle()
				} else if line == "\n" || line[0] == '#' {
					w.out.WriteString(line)
				}
			}
			if *rewrite {
				if err := os.WriteFile(file, []byte(w.out.String()), 0o644); err != nil {
					t.Fatal(err)
				}
			} else if diff := cmp.Diff(string(want), w.out.String()); diff != "" {
				t.Errorf("%s (-want +got); if the change is right, run with -rewrite:\n%s", file, diff)
			}
		})
	}
}
