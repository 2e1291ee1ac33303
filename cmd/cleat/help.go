package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"

	"cleat/internal/base/version"
	"cleat/internal/config"
)

// The help for the agent itself, which has no command's name.
const (
	flagsTopic  = "flags"
	fieldsTopic = "fields"
)

func asksForHelp(args []string) bool {
	return slices.Contains(args, "--help") || slices.Contains(args, "-h")
}

// printUsage is the help of a command that has no flags.
func printUsage(name string) error {
	all := commands()
	c := all[slices.IndexFunc(all, func(c command) bool { return c.name == name })]
	_, err := fmt.Printf("%s\n\nUsage:\n  %s\n", c.summary, strings.TrimSpace("cleat "+c.name+" "+c.arguments))
	return err
}

func runVersion(_ context.Context, args []string) error {
	if asksForHelp(args) {
		return printUsage("version")
	}
	_, err := fmt.Printf("cleat %s, as Kubernetes %s (commit %s, %s, %s)\n",
		version.Cleat, version.Kubernetes, version.Commit(), runtime.Version(), runtime.GOARCH)
	return err
}

func runHelp(ctx context.Context, args []string) error {
	switch {
	case asksForHelp(args):
		return printUsage("help")
	case len(args) == 0:
		return printOverview()
	case len(args) > 1 || args[0] == "" || args[0][0] == '-':
		return errors.New("usage: cleat help [COMMAND | " + flagsTopic + " | " + fieldsTopic + "]")
	case args[0] == flagsTopic:
		return printAgentFlags()
	case args[0] == fieldsTopic:
		return printFields()
	}
	return dispatch(ctx, []string{args[0], "--help"})
}

func printOverview() error {
	out := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprint(out, "cleat is a Kubernetes node agent that takes the kubelet's place.\n\nUsage: cleat COMMAND [ARGUMENT...]\n")
	for _, c := range commands() {
		fmt.Fprintf(out, "  %s\t%s\n", c.name, c.summary)
	}
	fmt.Fprint(out, "\nWith flags and no command it is the agent; `cleat help "+flagsTopic+"` lists those.\n"+
		"`cleat-swap in` has this node's kubelet.service run it; `back` undoes that.\n")
	return out.Flush()
}

func printAgentFlags() error {
	var out strings.Builder
	out.WriteString("Runs the agent, with the kubelet's flags and configuration file.\n\nUsage:\n  cleat FLAG...\n\n" +
		"Example:\n  cleat --config /var/lib/kubelet/config.yaml --kubeconfig /etc/kubernetes/kubelet.conf\n\nFlags:\n")
	for _, flag := range config.Flags() {
		fmt.Fprintf(&out, "  --%s", flag.Name)
		if flag.Default != "" {
			fmt.Fprintf(&out, " (default %s)", flag.Default)
		}
		fmt.Fprintf(&out, "\n      %s\n", flag.Help)
	}
	_, err := fmt.Print(out.String(), "\nThe kubelet's other flags are warned of or refused. docs/configuration.md has them all.\n",
		"`cleat help "+fieldsTopic+"` lists the fields of the configuration file.\n")
	return err
}

func printFields() error {
	var out strings.Builder
	out.WriteString("The fields of KubeletConfiguration that cleat honours. A flag overrides its field.\n\n")
	for _, field := range config.Fields() {
		fmt.Fprintf(&out, "  %s", field.Name)
		if field.Flag != "" {
			fmt.Fprintf(&out, ", --%s", field.Flag)
		}
		if field.Default != "" {
			fmt.Fprintf(&out, " (default %s)", field.Default)
		}
		fmt.Fprintf(&out, "\n      %s\n", field.Help)
	}
	_, err := fmt.Print(out.String())
	return err
}
