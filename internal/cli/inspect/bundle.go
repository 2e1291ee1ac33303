package inspect

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"runtime"
	"time"

	"cleat/internal/base/version"
	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
)

const bundleHelp = `Writes one archive to attach to a bug report: the recording, the agent's settings and versions, and its profiles.
It holds no credentials, no Secret's value and no literal value from a pod's spec. It does name pods, images and addresses.

Usage:
  cleat bundle [FILE]

The archive is a .tar.gz that only its owner can read. Without FILE it is cleat-bundle-TIME.tar.gz in this folder.

Flags:
      --with-logs        Add the ends of failed containers' logs, which can hold anything.
      --cpu SECONDS      How long to profile the agent's CPU (default 5; 0 leaves that out).
      --root-dir DIR     The agent's --root-dir (default /var/lib/kubelet).

Exit code: 0, or 1 if the archive cannot be written, 2 for a wrong command line, 4 if there is nothing to put in it.
`

// Bundle is `cleat bundle`. It returns the exit code.
func (c Console) Bundle(ctx context.Context, args []string) int {
	run := c.newCall("bundle", bundleHelp)
	withLogs, cpu := run.Flags.Bool("with-logs", false, ""), run.Flags.Uint("cpu", 5, "")
	return run.Run(ctx, args, func() error {
		const longestProfile = 20 // the agent has to answer in time
		if run.Flags.NArg() > 1 || run.namespace != "" || *cpu > longestProfile {
			return cmdline.Exitf(cmdline.Usage, "give at most one file, no namespace, and --cpu %d or less", longestProfile)
		}
		setup, err := os.ReadFile(run.layout().Setup())
		if errors.Is(err, fs.ErrPermission) || err != nil && run.recording().Check() != nil {
			return cmdline.Exitf(cmdline.NoAnswer, "%v\nIt takes root, and the agent's --root-dir.", err)
		}
		now := time.Now()
		path := cmp.Or(run.Flags.Arg(0), "cleat-bundle-"+now.Format("20060102-150405")+".tar.gz")
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return cmdline.Exitf(cmdline.Trouble, "%v", err)
		}
		packed := gzip.NewWriter(file)
		b := &bundle{call: run, archive: tar.NewWriter(packed), at: now}
		b.addSetup(setup)
		b.addRecording(*withLogs)
		b.addProfiles(ctx, *cpu)
		contents := explain.Table(b.contents)
		b.add("CONTENTS.txt", []byte(contents))
		if err := errors.Join(b.err, ctx.Err(), b.archive.Close(), packed.Close(), file.Close()); err != nil {
			return cmdline.Exitf(cmdline.Trouble, "%v", errors.Join(err, os.Remove(path)))
		}
		_, err = fmt.Fprintf(c.Out, "Wrote %s, with:\n%s", explain.Escape(path), contents)
		return err
	})
}

type bundle struct {
	*call
	archive  *tar.Writer
	at       time.Time
	contents [][]string
	err      error // the first
}

func (b *bundle) add(name string, content []byte) {
	if b.err == nil {
		b.err = b.archive.WriteHeader(&tar.Header{Name: "cleat-bundle/" + name, Mode: 0o600, Size: int64(len(content)), ModTime: b.at})
	}
	if b.err == nil {
		_, b.err = b.archive.Write(content)
	}
}

func (b *bundle) list(name, format string, args ...any) { // any: they are printed
	b.contents = append(b.contents, []string{name, fmt.Sprintf(format, args...)})
}

func (b *bundle) addSetup(setup []byte) {
	b.add("version.txt", fmt.Appendf(nil, "cleat %s, as Kubernetes %s (%s, %s)\n", version.Cleat, version.Kubernetes, runtime.Version(), runtime.GOARCH))
	b.list("version.txt", "the release of this command")
	if setup == nil {
		b.list("(no setup.json)", "the agent has not written it")
		return
	}
	b.add("setup.json", setup)
	b.list("setup.json", "the agent's release, system, flags and configuration, with credentials masked")
}

func (b *bundle) addRecording(withLogs bool) {
	count := map[bool]int{}
	err := b.recording().Each(withLogs, func(name string, isLog bool, content []byte) error {
		count[isLog]++
		b.add(map[bool]string{false: "recording/", true: "logs/"}[isLog]+name, content)
		return b.err
	})
	b.err = cmp.Or(b.err, err)
	b.list("recording/", "%d files, for cleat replay; the node's have the runtime's version", count[false])
	if withLogs {
		b.list("logs/", "the ends of %d failed containers' logs, as they were written", count[true])
	} else {
		b.list("(no logs/)", "--with-logs adds the ends of failed containers' logs")
	}
}

func (b *bundle) addProfiles(ctx context.Context, cpuSeconds uint) {
	for _, profile := range []struct {
		file, route, holds string
		query              url.Values
	}{
		{"goroutines.txt", "goroutine", "what the agent is doing, by function names", url.Values{"debug": {"1"}}},
		{"heap.pprof", "heap", "where its memory was allocated, without the content", nil},
		{"cpu.pprof", "profile", "where its time goes", url.Values{"seconds": {fmt.Sprint(cpuSeconds)}}},
	} {
		if profile.route == "profile" && cpuSeconds == 0 {
			continue
		}
		var content []byte
		body, err := b.get(ctx, "/debug/pprof/"+profile.route, profile.query)
		if err == nil {
			content, err = io.ReadAll(body)
			_ = body.Close() // It was only read.
		}
		if err != nil {
			b.list("(no "+profile.file+")", "the agent does not answer")
			return
		}
		b.add("profiles/"+profile.file, content)
		b.list("profiles/"+profile.file, "%s", profile.holds)
	}
}
