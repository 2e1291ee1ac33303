package inspect

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
	"cleat/internal/server"
)

const podsHelp = `Lists this node's pods, and what those that are not settled wait for. Works without the API server.

Usage:
  cleat pods

Examples:
  cleat pods                       Every namespace.
  cleat pods -n kube-system -w     Watch the control plane come up.
  cleat pods --all                 Also those that have gone. Works while the agent is down.
  cleat pods -o json               A PodList, with each status as the node knows it.

Flags:
      --all              Add the pods that only the recording has.
  -o, --output FORMAT    wide, json or yaml.
  -w, --watch            After the list, print each pod again when it changes.
` + commonFlags + `
Exit code: 0, or 2 for a wrong command line, or 4 if the agent does not answer.
`

// Pods is `cleat pods`. It returns the exit code.
func (c Console) Pods(ctx context.Context, args []string) int {
	run := c.newCall("pods", podsHelp)
	output, watch := run.Flags.StringP("output", "o", "", ""), run.Flags.BoolP("watch", "w", false, "")
	all := run.Flags.Bool("all", false, "")
	run.Flags.BoolP("all-namespaces", "A", true, "") // for the habit's sake
	return run.Run(ctx, args, func() error {
		if !slices.Contains([]string{"", "wide", "json", "yaml"}, *output) {
			return cmdline.Exitf(cmdline.Usage, "-o must be wide, json or yaml, not %q", *output)
		}
		if run.Flags.NArg() > 0 {
			return cmdline.Exitf(cmdline.Usage, "pods takes no name; try 'cleat explain %s'", run.Flags.Arg(0))
		}
		query := url.Values{}
		if *watch {
			query.Set("watch", "true")
		}
		printer := podPrinter{call: run, format: *output, watch: *watch, shown: map[types.UID]string{}}
		body, err := run.get(ctx, "/list", query)
		if *all && !*watch && isUnanswered(err) && run.recording().Check() == nil {
			return printer.print(run.withRecorded(server.Listing{Awaiting: "The agent does not answer, so these are as last recorded."}, false), true)
		}
		if err != nil {
			return err
		}
		defer body.Close()
		listings := json.NewDecoder(body)
		for first := true; first || *watch; first = false {
			var listing server.Listing
			if err := listings.Decode(&listing); err != nil {
				return err
			}
			if first && *all {
				listing = run.withRecorded(listing, true)
			}
			if err := printer.print(listing, first); err != nil {
				return err
			}
		}
		return nil
	})
}

type podPrinter struct {
	*call
	format string
	watch  bool
	shown  map[types.UID]string // what was last printed of each pod, apart from the passing of time
	widest []string             // the widest cell of each column so far, so that the lines of a watch stay aligned
}

func (p *podPrinter) print(listing server.Listing, first bool) (err error) {
	pods := slices.DeleteFunc(listing.Pods, func(pod server.ListedPod) bool {
		return p.namespace != "" && pod.Row.Namespace != p.namespace || !p.isNews(pod)
	})
	if first && listing.Awaiting != "" {
		fmt.Fprintln(p.Err, listing.Awaiting)
	}
	if p.isData() {
		return p.printData(pods)
	}
	var rows [][]string
	if first && (len(pods) > 0 || p.watch) {
		rows = append(rows, p.columns(explain.Row{
			Namespace: "NAMESPACE", Name: "NAME", Ready: "READY", Status: "STATUS", Age: "AGE", IP: "IP", QOS: "QOS", Source: "SOURCE", Why: "WHY",
		}, "RESTARTS"))
	} else if first && listing.Awaiting == "" {
		fmt.Fprintln(p.Err, strings.TrimSuffix("No pods on this node in namespace "+explain.Escape(p.namespace), " in namespace ")+".")
	}
	for _, pod := range pods {
		rows = append(rows, p.columns(pod.Row, fmt.Sprint(pod.Row.Restarts)))
	}
	_, err = fmt.Fprint(p.Out, p.align(rows))
	for _, refusal := range listing.Refusals {
		if key := types.UID(refusal.Origin); p.shown[key] != refusal.Message {
			p.shown[key] = refusal.Message
			fmt.Fprintln(p.Err, "Warning: a manifest was refused:", explain.Line(refusal.Message, 500))
		}
	}
	return err
}

func (p *podPrinter) isData() bool { return p.format == "json" || p.format == "yaml" }

func (p *podPrinter) isNews(pod server.ListedPod) bool {
	row := pod.Row
	row.Age = ""
	state := fmt.Sprint(p.columns(row, fmt.Sprint(row.Restarts)))
	if p.isData() {
		state = pod.Pod.String()
	}
	news := p.shown[pod.Pod.UID] != state
	if p.shown[pod.Pod.UID] = state; row.Status == explain.StatusGone {
		delete(p.shown, pod.Pod.UID)
	}
	return news
}

func (p *podPrinter) columns(row explain.Row, restarts string) []string {
	cells := []string{row.Name, row.Ready, row.Status, restarts, row.Age}
	if p.namespace == "" {
		cells = slices.Insert(cells, 0, row.Namespace)
	}
	if p.format == "wide" {
		cells = append(cells, cmp.Or(row.IP, "<none>"), cmp.Or(row.QOS, "<none>"), cmp.Or(row.Source, "<none>"))
	}
	return append(cells, row.Why)
}

// align lays the rows out under a line that has the widest cells so far, and then drops that line.
func (p *podPrinter) align(rows [][]string) string {
	if len(rows) == 0 {
		return ""
	}
	if p.widest == nil {
		p.widest = make([]string, len(rows[0]))
	}
	for _, row := range rows {
		for i, cell := range row {
			if len(cell) > len(p.widest[i]) {
				p.widest[i] = cell
			}
		}
	}
	_, table, _ := strings.Cut(explain.Table(append([][]string{p.widest}, rows...)), "\n")
	return table
}

// printData prints a list or, like kubectl when it watches, one object after another.
func (p *podPrinter) printData(pods []server.ListedPod) error {
	list := v1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: []v1.Pod{}}
	for _, listed := range pods {
		listed.Pod.APIVersion, listed.Pod.Kind = "v1", "Pod"
		list.Items = append(list.Items, *listed.Pod)
	}
	if !p.watch {
		return cmdline.PrintData(p.Out, p.format, list)
	}
	for _, pod := range list.Items {
		if p.format == "yaml" {
			fmt.Fprintln(p.Out, "---")
		}
		if err := cmdline.PrintData(p.Out, p.format, pod); err != nil {
			return err
		}
	}
	return nil
}
