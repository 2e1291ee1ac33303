package inspect

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net/url"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
	"cleat/internal/runtime/logs"
	"cleat/internal/server"
)

const logsHelp = `Prints a container's log, rotated files included. Works without the API server, and without the agent.
Once a pod has gone, the end of each failed container's log is still there.

Usage:
  cleat logs [NAMESPACE/]POD [CONTAINER]

Examples:
  cleat logs web                                  The pod's first container.
  cleat logs kube-system/kube-apiserver -p        What it said before its last restart.
  cleat logs web -c proxy -f --tail 20            Follow one container.

Flags:
  -c, --container NAME   The container, if not the pod's default.
  -f, --follow           Go on until the container exits.
  -p, --previous         The instance before this one.
      --tail N           Only the last N lines.
      --since DURATION   Only what is newer than, say, 90s or 2h.
      --since-time TIME  Only what is newer than an RFC 3339 time.
      --timestamps       Begin each line with its time.
      --limit-bytes N    Stop after N bytes.
` + commonFlags + `
On a terminal, control characters are spelt out. A pipe or a file gets the bytes as they are.
Exit code: 0, or 2 for a wrong command line, 3 if there is no such pod, container or log, 4 if the agent does not answer.
`

// Logs is `cleat logs`. It returns the exit code.
func (c Console) Logs(ctx context.Context, args []string) int {
	run := c.newCall("logs", logsHelp)
	flags := run.Flags
	container := flags.StringP("container", "c", "", "")
	follow, previous, timestamps := flags.BoolP("follow", "f", false, ""), flags.BoolP("previous", "p", false, ""), flags.Bool("timestamps", false, "")
	tail, limit := flags.Int64("tail", -1, ""), flags.Int64("limit-bytes", 0, "")
	since, sinceTime := flags.Duration("since", 0, ""), flags.String("since-time", "", "")
	return run.Run(ctx, args, func() error {
		if named := flags.NArg(); named < 1 || named > 2 || named == 2 && *container != "" {
			return cmdline.Exitf(cmdline.Usage, "name one pod, and at most one container; 'cleat pods' lists the pods")
		}
		query := url.Values{"follow": {fmt.Sprint(*follow)}, "previous": {fmt.Sprint(*previous)}, "timestamps": {fmt.Sprint(*timestamps)}}
		if *tail != -1 {
			query.Set("tailLines", fmt.Sprint(*tail))
		}
		if *limit != 0 {
			query.Set("limitBytes", fmt.Sprint(*limit))
		}
		if *since != 0 {
			query.Set("sinceSeconds", fmt.Sprint(int64(math.Ceil(since.Seconds()))))
		}
		if *sinceTime != "" {
			query.Set("sinceTime", *sinceTime)
		}
		return run.printLog(ctx, flags.Arg(0), cmp.Or(*container, flags.Arg(1)), query)
	})
}

func (c *call) printLog(ctx context.Context, podName, container string, query url.Values) error {
	pod, unanswered, err := c.recallPod(ctx, podName, url.Values{})
	if err == nil && len(pod.Containers) == 0 {
		err = absent(pod, "log")
	}
	if err = cmp.Or(err, checkContainer(pod, container)); err != nil {
		return err
	}
	container = c.orDefault(pod, container)
	var log io.ReadCloser
	if err = absent(pod, "log"); isPresent(pod) {
		log, err = c.get(ctx, "/containerLogs"+pathOf(pod, container), query)
	}
	if exit, ok := errors.AsType[*cmdline.ExitError](err); ok && exit.Code == cmdline.NotFound {
		switch path := c.recordedLog(pod, container, query.Get("previous") == "true"); {
		case path != "":
			log, err = readStill(ctx, path, query)
		case unanswered != nil && pod.Status != explain.StatusGone:
			err = unanswered
		case isPresent(pod) && !pod.Settled:
			exit.Message += "\n" + seeWhy(pod)
		}
	}
	if err != nil {
		return err
	}
	defer log.Close()
	if c.Terminal {
		return copyEscaped(c.Out, log)
	}
	_, err = io.Copy(c.Out, log)
	return err
}

// recordedLog finds a log that the agent cannot give, or returns "". It says so if that is not the whole one that was asked for.
func (c *call) recordedLog(pod explain.Pod, container string, previous bool) (path string) {
	pasts := c.recording().Named(pod.Name)
	i := slices.IndexFunc(pasts, func(past explain.Past) bool { return past.Last.Pod.UID == pod.UID })
	if i < 0 {
		return ""
	}
	view := pasts[i].Last
	paths := c.recording().Tails(view.Pod, container)
	whole := map[int32]bool{}
	for _, instance := range view.Runtime.Instances {
		if _, err := os.Lstat(instance.LogPath); pod.Recorded && instance.Name == container && err == nil {
			paths[instance.Attempt], whole[instance.Attempt] = instance.LogPath, true
		}
	}
	attempts := slices.Sorted(maps.Keys(paths))
	if last := len(attempts) - 1; last < 0 {
		return ""
	} else if previous && last > 0 { // with only one, that is the failure that is meant
		attempts = attempts[:last]
	}
	attempt := attempts[len(attempts)-1]
	if !whole[attempt] {
		fmt.Fprintf(c.Err, "The log has been removed. This is the end of that of run %d, which failed.\n", attempt+1)
	}
	return paths[attempt]
}

func readStill(ctx context.Context, path string, query url.Values) (io.ReadCloser, error) {
	options, err := server.LogOptions(query)
	if err != nil {
		return nil, cmdline.Exitf(cmdline.Usage, "%v", err)
	}
	log, into := io.Pipe()
	go func() { into.CloseWithError(logs.ReadStill(ctx, into, path, options)) }()
	return log, nil
}

// copyEscaped passes text on as it comes, holding back only the end of a read that may be half a character or a CRLF.
func copyEscaped(to io.Writer, from io.Reader) error {
	pieces := bufio.NewScanner(from)
	pieces.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		end := 0
		for end < len(data) && (atEOF || utf8.FullRune(data[end:]) && string(data[end:]) != "\r") {
			_, width := utf8.DecodeRune(data[end:])
			end += width
		}
		if end == 0 {
			return 0, nil, nil
		}
		return end, data[:end], nil
	})
	for pieces.Scan() {
		if _, err := io.WriteString(to, explain.Escape(strings.ReplaceAll(pieces.Text(), "\r\n", "\n"))); err != nil {
			return err
		}
	}
	return pieces.Err()
}
