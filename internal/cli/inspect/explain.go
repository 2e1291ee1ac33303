package inspect

import (
	"context"
	"net/url"

	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
)

const explainHelp = `Says what a pod or this node is doing, what blocks it, and what happens next. Works without the API server.

Usage:
  cleat explain [NAMESPACE/]POD
  cleat explain --node

Examples:
  cleat explain web-7d9c8-x2x4q              Why is this pod not Ready, or why was it slow?
  cleat explain kube-system/etcd             A static pod can be named without its node.
  cleat explain --node                       Conditions, room, eviction thresholds, certificates, manifests.
  cleat explain web -o json | jq .findings   For scripts.

Flags:
      --node             Explain the node instead of a pod.
  -o, --output FORMAT    json or yaml.
      --show-output      Show what probes, hooks and termination messages printed, even if the pod uses a Secret.
` + commonFlags + `
Exit code: 0 if the pod is settled or the node healthy, 1 if not, 2 for a wrong command line,
3 if there is no such pod, 4 if the agent does not answer.
`

// Explain is `cleat explain`. It returns the exit code.
func (c Console) Explain(ctx context.Context, args []string) int {
	run := c.newCall("explain", explainHelp)
	node, output := run.Flags.Bool("node", false, ""), run.FormatFlag()
	showOutput := run.Flags.Bool("show-output", false, "")
	return run.Run(ctx, args, func() error {
		switch named := run.Flags.NArg(); {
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
		answer, err := run.findPod(ctx, run.Flags.Arg(0), query)
		if err != nil {
			return err
		}
		return run.Show(answer, *output, answer.Settled)
	})
}
