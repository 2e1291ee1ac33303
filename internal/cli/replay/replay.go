// Package replay is cleat replay. It needs no node, and builds on any system.
package replay

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/flight"
)

const help = `Feeds a recording to this build's planner, with no runtime or cluster, and prints each pod's story.
Lines that begin with ">" are what happened, those under them what the planner did, and "=" how the pod then stood.
A line with "!" says where this build decides otherwise than the one that recorded.

Usage:
  cleat replay FILE...

A FILE is a .rec file, a folder of them such as /var/lib/kubelet/cleat/recording, or a .tar.gz from cleat bundle.

Flags:
      --pod NAME   Only the pods whose names begin so.
  -q, --quiet      Only the stories that have a difference.

Exit code: 0 if every decision is the same, 1 if one differs, 2 for a wrong command line,
3 if there is nothing to replay, or some of it cannot be read.
`

// These bound the memory that a replay takes.
const (
	largestFile = 64 << 20
	mostInAll   = 1 << 30
)

// Run runs the command, and returns its exit code.
func Run(ctx context.Context, console cmdline.Console, args []string) int {
	call := console.NewCall("cleat replay", help)
	only, quiet := call.Flags.String("pod", "", ""), call.Flags.BoolP("quiet", "q", false, "")
	return call.Run(ctx, args, func() error {
		if call.Flags.NArg() == 0 {
			return cmdline.Exitf(cmdline.Usage, "name a recording")
		}
		p := &player{only: *only, pods: map[string]*flight.Replay{}}
		for _, name := range call.Flags.Args() {
			p.report(name, p.open(ctx, name))
		}
		var moments, differences int
		for _, each := range p.order {
			if moments, differences = moments+each.Moments, differences+each.Differences; !*quiet || each.Differences > 0 {
				fmt.Fprintln(call.Out, each.Story())
			}
		}
		fmt.Fprintf(call.Out, "# Pods: %d. Decisions: %d. Differences: %d.\n", len(p.order), moments, differences)
		for _, problem := range p.problems {
			fmt.Fprintln(call.Err, "cleat:", explain.Escape(problem))
		}
		switch {
		case differences > 0:
			return &cmdline.ExitError{Code: cmdline.Trouble}
		case len(p.problems) > 0:
			return &cmdline.ExitError{Code: cmdline.NotFound}
		case moments == 0:
			return cmdline.Exitf(cmdline.NotFound, "there is no pod to replay")
		}
		return nil
	})
}

type player struct {
	only     string
	pods     map[string]*flight.Replay // by UID
	order    []*flight.Replay
	read     int
	problems []string
}

func (p *player) report(name string, err error) {
	if err != nil {
		p.problems = append(p.problems, name+": "+err.Error())
	}
}

func (p *player) open(ctx context.Context, name string) error {
	file, err := os.Open(name)
	if err != nil {
		return errors.Unwrap(err)
	}
	defer file.Close()
	info, err := file.Stat()
	switch {
	case err != nil:
		return err
	case strings.HasSuffix(name, ".tar.gz"):
		return p.playBundle(ctx, name, file)
	case !info.IsDir():
		return p.play(file)
	}
	entries, err := file.ReadDir(-1)
	slices.SortFunc(entries, func(a, b os.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	for _, entry := range entries {
		if inner := filepath.Join(name, entry.Name()); entry.Type().IsRegular() && filepath.Ext(inner) == ".rec" && ctx.Err() == nil {
			p.report(inner, p.open(ctx, inner))
		}
	}
	return err
}

func (p *player) playBundle(ctx context.Context, name string, file io.Reader) error {
	unpacked, err := gzip.NewReader(file)
	if err != nil {
		return err
	}
	for archive := tar.NewReader(io.LimitReader(unpacked, mostInAll)); ctx.Err() == nil; {
		member, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		if path.Ext(member.Name) == ".rec" {
			p.report(name+": "+member.Name, p.play(archive))
		}
	}
	return nil
}

func (p *player) play(file io.Reader) error {
	content, err := io.ReadAll(io.LimitReader(file, largestFile+1))
	if p.read += len(content); len(content) > largestFile || p.read > mostInAll {
		return fmt.Errorf("a file may have %d MiB, and all together %d MiB", largestFile>>20, mostInAll>>20)
	}
	return errors.Join(err, flight.Read(content, func(entry flight.Entry) {
		if entry.Moment == nil || !strings.HasPrefix(entry.Moment.Pod.Name, p.only) {
			return
		}
		uid := string(entry.Moment.Pod.UID)
		if p.pods[uid] == nil {
			p.pods[uid] = &flight.Replay{}
			p.order = append(p.order, p.pods[uid])
		}
		p.pods[uid].Add(entry)
	}))
}
