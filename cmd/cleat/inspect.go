package main

import (
	"context"

	"cleat/internal/cli/cmdline"
	"cleat/internal/cli/inspect"
	"cleat/internal/cli/replay"
)

// inspecting runs one of the commands that ask the running agent. They print their own errors.
func inspecting(run func(inspect.Console, context.Context, []string) int) func(context.Context, []string) error {
	return func(ctx context.Context, args []string) error {
		return exitCode(run(inspect.Console(cmdline.Standard()), ctx, args))
	}
}

func runReplay(ctx context.Context, args []string) error {
	return exitCode(replay.Run(ctx, cmdline.Standard(), args))
}
