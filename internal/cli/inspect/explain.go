package inspect

import (
	"context"
	"net/url"
	"time"

	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
)

const explainHelp = `Says what a pod or this node is doing, what blocks it, and what happens next. Works without the API server.
For a pod that has gone, or while the agent is down, it answers from the recording.

Usage:
  cleat explain [NAMESPACE/]POD
  cleat explain --node [--since DURATION]

Examples:
  cleat explain web-7d9c8-x2x4q              Why is this pod not Ready, or why was it slow?
  cleat explain kube-system/etcd             A static pod can be named without its node.
  cleat explain --node                       Conditions, room, eviction thresholds, certificates, manifests.
  cleat explain --node --since 12h           What happened last night?
  cleat explain web -o json | jq .findings   For scripts.

Flags:
      --node             Explain the node instead of a pod.
      --since DURATION   With --node, its timeline instead.
  -o, --output FORMAT    json or yaml.
      --show-output      Show what probes, hooks and termination messages printed, even if the pod uses a Secret.
` + commonFlags + `
Exit code: 0 if the pod is settled or the node healthy, 1 if not, 2 for a wrong command line,
3 if there is no such pod, 4 if the agent does not answer and the pod may still be there.
`

// Explain is `cleat explain`. It returns the exit code.
func (c Console) Explain(ctx context.Context, args []string) int {
	run := c.newCall("explain", explainHelp)
	node, output := run.Flags.Bool("node", false, ""), run.FormatFlag()
	showOutput := run.Flags.Bool("show-output", false, "")
	since := run.Flags.Duration("since", 0, "")
	return run.Run(ctx, args, func() error {
		switch named, timeline := run.Flags.NArg(), run.Flags.Changed("since"); {
		case timeline && (!*node || named > 0 || *since <= 0):
			return cmdline.Exitf(cmdline.Usage, "--since takes a duration such as 2h, and goes with --node")
		case timeline:
			return run.showTimeline(*since, *output)
		case *node && named == 0:
			answer, err := getJSON[explain.NodeReport](ctx, run, "/explain", url.Values{})
			if err != nil {
				return err
			}
			return run.Show(answer, *output, answer.Healthy)
		case *node || named != 1:
			return cmdline.Exitf(cmdline.Usage, "name one pod, or give --node; 'cleat pods' lists the pods")
		}
		query := url.Values{}
		if *showOutput {
			query.Set("showOutput", "true")
		}
		answer, unanswered, err := run.recallPod(ctx, run.Flags.Arg(0), query)
		if err != nil {
			return err
		}
		if err = run.Show(answer, *output, answer.Settled); unanswered != nil && answer.Status != explain.StatusGone {
			return unanswered
		}
		return err
	})
}

func (c *call) showTimeline(since time.Duration, format string) error {
	if err := c.checkRecording(); err != nil {
		return err
	}
	now := time.Now()
	timeline, problems := c.recording().Timeline(now.Add(-since), now)
	c.warnOf(problems)
	return c.Show(timeline, format, true)
}
