package inspect

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/url"
	"strings"
	"unicode/utf8"

	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
)

const logsHelp = `Prints a container's log, rotated files included. Works without the API server.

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
	pod, err := c.findPresent(ctx, podName, container, "log")
	if err != nil {
		return err
	}
	log, err := c.get(ctx, "/containerLogs"+pathOf(pod, c.orDefault(pod, container)), query)
	if exit, ok := errors.AsType[*cmdline.ExitError](err); ok && exit.Code == cmdline.NotFound && !pod.Settled {
		exit.Message += "\n" + seeWhy(pod)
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
