// Kubectl-cleat is the kubectl plugin alone, for the systems on which the agent does not build.
package main

import (
	"context"
	"os"

	"cleat/internal/cli/cmdline"
	"cleat/internal/cli/remote"
)

func main() { os.Exit(remote.Run(context.Background(), cmdline.Standard(), os.Args[1:])) }
