// Package remote is `kubectl cleat`. It asks each pod's node through the API server or, if it may not, makes what it can
// of status and events. It builds on any system.
package remote

import (
	"context"
	"fmt"
	"strings"

	"k8s.io/client-go/tools/clientcmd"

	"cleat/internal/base/version"
	"cleat/internal/cli/cmdline"
	"cleat/internal/cli/replay"
	"cleat/internal/pod/explain"
)

const help = `Says what pods or a node are doing, and why.

Usage:
  kubectl cleat explain POD
  kubectl cleat explain KIND/NAME     The pods of a Deployment, StatefulSet, DaemonSet, ReplicaSet or Job, grouped by cause.
  kubectl cleat explain -l SELECTOR   The pods with those labels, grouped by cause.
  kubectl cleat node NAME
  kubectl cleat replay FILE...        As cleat replay, for a recording or a bundle that was copied here.
  kubectl cleat version

With the right to get nodes/proxy, the answer is the node's own. Without it, it comes from status and events, and says so.

Flags:
  -n, --namespace NAME    The namespace, if not the context's.
  -l, --selector LABELS   As in app=web.
  -o, --output FORMAT     json or yaml.
      --context NAME      The kubeconfig's context.
      --kubeconfig FILE   The kubeconfig, if not $KUBECONFIG or ~/.kube/config.

Exit code: 0 if all pods are settled or the node is healthy, 1 if not, 2 for a wrong command line,
3 if there is no such thing, 4 if the API server refuses or does not answer.
`

// Run runs the plugin, and returns its exit code.
func Run(ctx context.Context, console cmdline.Console, args []string) int {
	if len(args) > 0 && args[0] == "replay" {
		return replay.Run(ctx, console, args[1:])
	}
	call := console.NewCall("kubectl cleat", help)
	files, overrides := clientcmd.NewDefaultClientConfigLoadingRules(), &clientcmd.ConfigOverrides{}
	call.Flags.StringVar(&files.ExplicitPath, "kubeconfig", "", "")
	call.Flags.StringVar(&overrides.CurrentContext, "context", "", "")
	call.Flags.StringVarP(&overrides.Context.Namespace, "namespace", "n", "", "")
	selector, format := call.Flags.StringP("selector", "l", "", ""), call.FormatFlag()
	return call.Run(ctx, args, func() error {
		verb, name := call.Flags.Arg(0), call.Flags.Arg(1)
		byName, byLabels := call.Flags.NArg() == 2 && name != "" && *selector == "", call.Flags.NArg() == 1 && *selector != ""
		switch {
		case verb == "help":
			call.Flags.Usage()
			return nil
		case verb == "version":
			_, err := fmt.Fprintln(call.Out, "kubectl-cleat", version.Cleat)
			return err
		case verb == "explain" && (byName || byLabels), verb == "node" && byName:
		default:
			return cmdline.Exitf(cmdline.Usage, "give one of: explain POD, explain KIND/NAME, explain -l SELECTOR, node NAME")
		}
		c, err := connect(clientcmd.NewNonInteractiveDeferredLoadingClientConfig(files, overrides))
		if err != nil {
			return cmdline.Exitf(cmdline.Usage, "%v", err)
		}
		answer, well, err := c.answer(ctx, verb, name, *selector)
		if err != nil {
			return err
		}
		return call.Show(answer, *format, well)
	})
}

type explanation interface{ Text(colour bool) string }

func (c *cluster) answer(ctx context.Context, verb, subject, selector string) (answer explanation, well bool, err error) {
	kind, name, qualified := strings.Cut(subject, "/")
	if !qualified {
		kind, name = "pod", subject
	}
	switch kind = strings.ToLower(kind); {
	case verb == "node":
		node, err := c.explainNode(ctx, strings.TrimPrefix(subject, "node/"))
		node.At = node.At.Local() // all clocks are shown in its zone
		return node, node.Healthy, err
	case selector != "":
	case kind == "pod" || kind == "pods" || kind == "po":
		pod, err := c.explainNamed(ctx, name)
		pod.At = pod.At.Local()
		return pod, pod.Settled, err
	default:
		if selector, err = c.selectorOf(ctx, kind, name); err != nil {
			return nil, false, err
		}
	}
	pods, err := c.explainSelected(ctx, selector)
	for i := range pods {
		pods[i].At = pods[i].At.Local()
	}
	grouped := explain.ByCause(pods)
	return grouped, grouped.Settled, err
}
