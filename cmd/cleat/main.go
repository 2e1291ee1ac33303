// Cleat is a Kubernetes node agent that takes the kubelet's place. With no subcommand it is that agent.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/term"

	"cleat/internal/cli/cmdline"
	"cleat/internal/cli/inspect"
	"cleat/internal/cli/remote"
)

// command is one subcommand. Its run gets the arguments after its name, and a context that a signal ends.
type command struct {
	name, arguments, summary string
	run                      func(ctx context.Context, args []string) error
}

func commands() []command {
	return []command{
		{"run", "FILE...", "Run Kubernetes manifests, with no cluster and no config.", runPods},
		{"pods", "", "List this node's pods, and what they wait for.", inspecting(inspect.Console.Pods)},
		{"explain", "POD | --node", "Say what a pod or the node is doing, and why.", inspecting(inspect.Console.Explain)},
		{"logs", "POD", "Print a container's log.", inspecting(inspect.Console.Logs)},
		{"exec", "POD -- COMMAND", "Run a command in a container.", inspecting(inspect.Console.Exec)},
		{"restart", "POD [CONTAINER]", "Stop a pod's containers, and start them again.", inspecting(inspect.Console.Restart)},
		{"replay", "FILE...", "Play a recording again, and say what the planner now decides.", runReplay},
		{"bundle", "[FILE]", "Write one archive to attach to a bug report.", inspecting(inspect.Console.Bundle)},
		{"shadow", "", "Watch the kubelet, change nothing, and say where cleat differs.", runShadow},
		{"check", "[FLAG... | FILE...]", "Say what a swap or an outage would change, or check manifests.", runCheck},
		{"version", "", "Print cleat's release and commit, and its Kubernetes release.", runVersion},
		{"completion", "bash|zsh|fish", "Print a completion script for the shell.", runCompletion},
		{"help", "[COMMAND | flags | fields]", "Say more about a command, as in `cleat help run`.", runHelp},
	}
}

// exitCode is the error of a command that has already said all that there is to say.
type exitCode int

func (code exitCode) Error() string { return fmt.Sprintf("exit status %d", int(code)) }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills at once
	if filepath.Base(os.Args[0]) == "kubectl-cleat" {
		os.Exit(remote.Run(ctx, cmdline.Standard(), os.Args[1:]))
	}
	err := dispatch(ctx, os.Args[1:])
	if code, ok := errors.AsType[exitCode](err); ok {
		os.Exit(int(code))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "cleat:", err)
		os.Exit(1)
	}
}

func dispatch(ctx context.Context, args []string) error {
	if len(args) == 0 && onTerminal() { // a person who types the name alone does not mean to start an agent
		return errors.Join(runHelp(ctx, nil), exitCode(2))
	}
	if len(args) == 0 || args[0] == "" || args[0][0] == '-' {
		return runAgent(ctx, args)
	}
	for _, c := range commands() {
		if c.name == args[0] {
			return c.run(ctx, args[1:])
		}
	}
	return fmt.Errorf("there is no command %q; `cleat --help` lists them", args[0])
}

func onTerminal() bool {
	return slices.ContainsFunc([]*os.File{os.Stdin, os.Stdout, os.Stderr}, func(f *os.File) bool { return term.IsTerminal(int(f.Fd())) })
}
