package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"text/tabwriter"

	"cleat/internal/base/version"
	"cleat/internal/config"
)

func runVersion(context.Context, []string) error {
	_, err := fmt.Printf("cleat %s, as Kubernetes %s (%s, %s)\n", version.Cleat, version.Kubernetes, runtime.Version(), runtime.GOARCH)
	return err
}

func runHelp(context.Context, []string) error {
	out := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprint(out, "cleat is a Kubernetes node agent that takes the kubelet's place.\n\nUsage:\n"+
		"  cleat [FLAG...]\tRun the agent, with the kubelet's flags and configuration file.\n")
	for _, c := range commands() {
		fmt.Fprintf(out, "  cleat %s %s\t%s\n", c.name, c.arguments, c.summary)
	}
	fmt.Fprint(out, "\nExample:\n  cleat --config /var/lib/kubelet/config.yaml --kubeconfig /etc/kubernetes/kubelet.conf\n\nThe agent's flags:\n")
	for _, flag := range config.Flags() {
		fmt.Fprintf(out, "  --%s", flag.Name)
		if flag.Default != "" {
			fmt.Fprintf(out, " (default %s)", flag.Default)
		}
		fmt.Fprintf(out, "\n      %s\n", flag.Help)
	}
	fmt.Fprint(out, "\nThe kubelet's other flags are warned of or refused. docs/configuration.md has them all, and the file's fields.\n")
	return out.Flush()
}

func runCompletion(_ context.Context, args []string) error {
	var names, flags []string
	for _, c := range commands() {
		names = append(names, c.name)
	}
	for _, flag := range config.Flags() {
		flags = append(flags, "--"+flag.Name)
	}
	script, known := map[string]string{
		"bash": `_cleat() {
  local word=${COMP_WORDS[COMP_CWORD]} choices=
  if [[ $word == -* ]]; then choices='%[2]s'; elif ((COMP_CWORD == 1)); then choices='%[1]s'; fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _cleat cleat
`,
		"zsh": `#compdef cleat
if [[ $PREFIX == -* ]]; then compadd -- %[2]s; elif ((CURRENT == 2)); then compadd -- %[1]s; else _files; fi
`,
		"fish": `complete -c cleat -n __fish_use_subcommand -f -a '%[1]s'
complete -c cleat -n 'string match -q -- "-*" (commandline -ct)' -a '%[2]s'
`,
	}[strings.Join(args, " ")]
	if !known {
		return errors.New("usage: cleat completion bash|zsh|fish")
	}
	_, err := fmt.Printf(script, strings.Join(names, " "), strings.Join(flags, " "))
	return err
}
