package main

import (
	"context"

	"cleat/internal/cli/inspect"
)

// inspecting runs one of the commands that ask the running agent. They print their own errors.
func inspecting(command func(inspect.Console, context.Context, []string) int) func(context.Context, []string) error {
	return func(ctx context.Context, args []string) error {
		return exitCode(command(inspect.Standard(), ctx, args))
	}
}
