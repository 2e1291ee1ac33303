package logs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func (n *node) text(t testing.TB, options ReadOptions) string {
	t.Helper()
	var out strings.Builder
	must(t, n.Read(t.Context(), &out, n.writer.path, options))
	return out.String()
}

func TestReadOptions(t *testing.T) {
	n := newNode(t, 5)
	put(t, n.writer.path, "2020-01-01T00:00:01Z stdout F one\r\n"+
		"damaged\n"+
		"2020-01-01T00:00:02.5Z stderr P tw\n"+
		"2020-01-01T00:00:02.6Z stderr F:extra o\n"+
		"2020-01-01T00:00:03Z stdout F \n"+
		"2020-01-01T00:00:04Z stdout P $ \n"+
		"2020-01-01T00:00:05Z stdout F half a rec")
	for name, c := range map[string]struct {
		options ReadOptions
		want    string
	}{
		"all":       {ReadOptions{}, "one\r\ntwo\n\n$ "},
		"no tail":   {ReadOptions{TailLines: new(int64(0))}, ""},
		"tail":      {ReadOptions{TailLines: new(int64(3))}, "two\n\n$ "},
		"long tail": {ReadOptions{TailLines: new(int64(99))}, "one\r\ntwo\n\n$ "},
		"since":     {ReadOptions{Since: time.Date(2020, 1, 1, 0, 0, 3, 0, time.UTC)}, "\n$ "},
		"limit":     {ReadOptions{LimitBytes: 6}, "one\r\nt"},
		"stderr":    {ReadOptions{Stream: "stderr", Timestamps: true}, "2020-01-01T00:00:02.500000000Z two\n"},
	} {
		if got := n.text(t, c.options); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
	if err := n.Read(t.Context(), io.Discard, filepath.Dir(n.writer.path)+"/9.log", ReadOptions{}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing log gives %v", err)
	}
	put(t, n.writer.path, strings.Repeat("x", maxRecord+1))
	if err := n.Read(t.Context(), io.Discard, n.writer.path, ReadOptions{}); err == nil || !strings.Contains(err.Error(), "4 MiB") {
		t.Errorf("an endless record gives %v", err)
	}
}

func TestTailIsTheLastLinesHoweverTheyAreStored(t *testing.T) {
	base := t.TempDir()
	rapid.Check(t, func(rt *rapid.T) {
		dir, err := os.MkdirTemp(base, "")
		must(t, err)
		path, whole := dir+"/0.log", ""
		files := rapid.IntRange(1, 4).Draw(rt, "files")
		for file := range files {
			var content strings.Builder
			for range rapid.IntRange(0, 8).Draw(rt, "records") {
				text := fmt.Sprint(len(whole), strings.Repeat("x", rapid.SampledFrom([]int{0, 5, 20_000}).Draw(rt, "size")))
				tag := rapid.SampledFrom([]string{"F", "F", "P"}).Draw(rt, "tag")
				fmt.Fprintf(&content, "2020-01-01T00:00:00Z stdout %s %s\n", tag, text)
				if whole += text; tag == "F" {
					whole += "\n"
				}
			}
			name := fmt.Sprintf("%s.20200101-00000%d", path, file)
			if file == files-1 && rapid.Bool().Draw(rt, "live") {
				name = path
			}
			put(t, name, content.String())
			if name != path && rapid.Bool().Draw(rt, "gzipped") {
				must(t, compress(name))
			}
		}
		lines := strings.SplitAfter(whole, "\n")
		if lines[len(lines)-1] == "" {
			lines = lines[:len(lines)-1]
		}
		tail := rapid.IntRange(0, len(lines)+1).Draw(rt, "tail")
		var got strings.Builder
		must(t, new(Manager).Read(t.Context(), &got, path, ReadOptions{TailLines: new(int64(tail))}))
		if want := strings.Join(lines[max(0, len(lines)-tail):], ""); got.String() != want {
			rt.Fatalf("got %d bytes from %.10q, want %d from %.10q", got.Len(), got.String(), len(want), want)
		}
	})
}

func TestFollowGivesEveryLineOnceAcrossRotations(t *testing.T) {
	n := newNode(t, 1000)
	n.writer.write(1)
	n.Track(n.pod, n.instance)
	exited := make(chan struct{})
	follow := func() *io.PipeReader {
		from, to := io.Pipe()
		go func() { to.CloseWithError(n.Read(t.Context(), to, n.writer.path, ReadOptions{FollowUntil: exited})) }()
		return from
	}
	readAll := func(from io.Reader) <-chan string {
		result := make(chan string, 1)
		go func() {
			text, err := io.ReadAll(from)
			result <- fmt.Sprint(string(text), err)
		}()
		return result
	}
	results := map[string]<-chan string{"prompt": readAll(follow())}
	stalled := follow() // Nobody reads it until its file has been rotated, gzipped and removed.
	for rotation := range 20 {
		n.writer.write(150)
		eventually(t, "a rotation", func() bool { n.writer.write(1); return n.writer.reopened() > rotation+1 })
		n.writer.flushing.Wait()
		results[fmt.Sprint("joined at ", rotation)] = readAll(follow())
	}
	n.Untrack("abc")
	n.writer.exit()
	close(exited)
	results["stalled"] = readAll(stalled)
	for name, result := range results {
		if got, want := <-result, sequence(1, n.writer.lines)+"<nil>"; got != want {
			t.Errorf("%s: got %d bytes ending %q, want %d", name, len(got), got[max(0, len(got)-40):], len(want))
		}
	}
}

func TestFollowDeliversAtOnceAndEndsWithItsCaller(t *testing.T) {
	n := newNode(t, 5)
	n.writer.write(2)
	ctx, cancel := context.WithCancel(t.Context())
	from, to := io.Pipe()
	go func() {
		to.CloseWithError(n.Read(ctx, to, n.writer.path, ReadOptions{TailLines: new(int64(1)), FollowUntil: make(chan struct{})}))
	}()
	line := make([]byte, 2)
	for want := 2; want < 6; want++ {
		if _, err := io.ReadFull(from, line); err != nil || string(line) != sequence(want, want) {
			t.Fatalf("got %q, %v", line, err)
		}
		if want == 4 { // Somebody removes the live file, and the runtime is told to make another.
			must(t, os.Remove(n.writer.path))
			must(t, n.rotateAndCompress(t))
		} else {
			n.writer.write(1)
		}
	}
	cancel()
	if _, err := io.ReadAll(from); !errors.Is(err, context.Canceled) {
		t.Errorf("ended with %v", err)
	}
}

func FuzzScanRecords(f *testing.F) {
	f.Add([]byte("2020-01-01T00:00:01Z stdout F one\n2020-01-01T00:00:01Z stderr P \nx stdout\n  \nrest"))
	f.Fuzz(func(t *testing.T, log []byte) {
		consumed, err := scanRecords(bytes.NewReader(log), make([]byte, 16), func(each record) error {
			if !bytes.Contains(log, each.text) || each.partial == bytes.HasSuffix(each.text, []byte("\n")) {
				t.Errorf("made up %+v", each)
			}
			return nil
		})
		if err == nil && consumed != int64(bytes.LastIndexByte(log, '\n')+1) {
			t.Errorf("consumed %d bytes", consumed)
		}
	})
}

func TestDockersLogIsReadThroughItsLinkAndItsRotation(t *testing.T) {
	n := newNode(t, 5)
	line := func(text string) string {
		return `{"log":"` + text + `","stream":"stdout","time":"2020-01-01T00:00:01Z"}` + "\n"
	}
	file, link := t.TempDir()+"/c0ffee/c0ffee-json.log", filepath.Dir(n.writer.path)+"/7.log"
	must(t, os.Mkdir(filepath.Dir(file), 0o755))
	must(t, os.Symlink(file, link))
	put(t, file, line(`one\n`)+line(`t`)+"{damaged\n"+line(`wo \u003c\n`))
	if got := dockerFile(link, "other"); got != link {
		t.Errorf("another container's link leads to %s", got)
	}

	exited := make(chan struct{})
	from, to := io.Pipe()
	go func() {
		to.CloseWithError(n.Read(t.Context(), to, dockerFile(link, "c0ffee"), ReadOptions{TailLines: new(int64(1)), FollowUntil: exited}))
	}()
	first := make([]byte, len("two <\n"))
	_, err := io.ReadFull(from, first)
	must(t, err)
	must(t, os.Rename(file, file+".1"))
	put(t, file, line(`three\n`))
	close(exited)
	rest, err := io.ReadAll(from)
	if got := string(first) + string(rest); got != "two <\nthree\n" || err != nil {
		t.Errorf("got %q and %v", got, err)
	}
}

func TestEndIsWholeRecordsAcrossARotation(t *testing.T) {
	n := newNode(t, 5)
	const record = "2020-01-01T00:00:00Z stdout F "
	put(t, n.writer.path+".20200101-000000", record+"one\n"+record+"two\n")
	put(t, n.writer.path, record+"six\n")
	for size, want := range map[int64]string{1000: "one\ntwo\nsix\n", 80: "two\nsix\n", 40: "six\n", 10: ""} {
		end, err := n.End(n.pod, n.instance, size)
		must(t, err)
		kept := t.TempDir() + "/kept.log"
		put(t, kept, string(end))
		var got strings.Builder
		if must(t, ReadStill(t.Context(), &got, kept, ReadOptions{})); got.String() != want || int64(len(end)) > size {
			t.Errorf("within %d: %d bytes that read %q, want %q", size, len(end), &got, want)
		}
	}
}
