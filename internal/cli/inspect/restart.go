package inspect

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"cleat/internal/cli/cmdline"
	"cleat/internal/server"
)

const restartHelp = `Stops a pod's containers, with their hooks and grace period, and starts them again. Works without the API server.
The pod keeps its address and its volumes. A container that backs off after a crash is started at once.

Usage:
  cleat restart [NAMESPACE/]POD [CONTAINER]

Examples:
  cleat restart till                Its main containers and sidecars.
  cleat restart shop/till printer   Only that one.

Flags:
  -c, --container NAME   The container.
      --timeout DURATION How long to wait for the new start (default 2m). The restart goes on in any case.
` + commonFlags + `
Exit code: 0 once they have started, 1 if they have not or may not run again, 2 for a wrong command line,
3 if there is no such pod or container, 4 if the agent does not answer.
`

// Restart is `cleat restart`. It returns the exit code.
func (c Console) Restart(ctx context.Context, args []string) int {
	run := c.newCall("restart", restartHelp)
	container, timeout := run.Flags.StringP("container", "c", "", ""), run.Flags.Duration("timeout", 2*time.Minute, "")
	return run.Run(ctx, args, func() error {
		if named := run.Flags.NArg(); named < 1 || named > 2 || named == 2 && *container != "" {
			return cmdline.Exitf(cmdline.Usage, "name one pod, and at most one container; 'cleat pods' lists the pods")
		}
		return run.restart(ctx, run.Flags.Arg(0), cmp.Or(*container, run.Flags.Arg(1)), *timeout)
	})
}

func (c *call) restart(ctx context.Context, podName, container string, timeout time.Duration) error {
	pod, err := c.findPresent(ctx, podName, container, "container to restart")
	if err != nil {
		return err
	}
	waiting, giveUp := context.WithCancel(ctx)
	defer giveUp()
	body, err := c.send(waiting, http.MethodPost, "/restart"+pathOf(pod), url.Values{"container": {container}})
	if err != nil {
		return err
	}
	defer body.Close()
	var progress server.Restart
	for news := json.NewDecoder(body); ; {
		before := slices.Clone(progress.Done)
		first := progress.Pending == nil
		if err := news.Decode(&progress); err != nil && waiting.Err() == nil {
			return err
		}
		if first {
			time.AfterFunc(timeout, giveUp)
		}
		for _, name := range progress.Done {
			if !slices.Contains(before, name) {
				fmt.Fprintf(c.Out, "Restarted container %s of pod %s/%s.\n", name, pod.Namespace, pod.Name)
			}
		}
		switch pending := strings.Join(progress.Pending, ", "); {
		case pending == "":
			return nil
		case progress.Ended:
			return cmdline.Exitf(cmdline.Trouble, "pod %q has ended before %s started again\n%s", pod.Name, pending, seeWhy(pod))
		case waiting.Err() != nil:
			return cmdline.Exitf(cmdline.Trouble, "%s has not started again within %s\n%s", pending, timeout, seeWhy(pod))
		}
	}
}
