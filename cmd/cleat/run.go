package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/pflag"

	"cleat/internal/cli/run"
)

const runUsage = `Usage: cleat run [--image ARCHIVE]... FILE...

Runs the pods in the manifests on a private containerd, shows their progress and logs, and then removes everything.
It ends when all pods have ended, or on Ctrl-C. It exits with 0 if all succeeded, else with the first failure's code.

  --image ARCHIVE   Load an image archive, as written by "docker save" or "ctr images export".
                    Archives named images/*.tar beside a manifest are always loaded. Other images are pulled.
`

func runPods(ctx context.Context, args []string) error {
	run.Resume(ctx, args)
	flags := pflag.NewFlagSet("run", pflag.ContinueOnError)
	flags.Usage = func() { fmt.Print(runUsage) }
	archives := flags.StringArray("image", nil, "")
	switch err := flags.Parse(args); {
	case errors.Is(err, pflag.ErrHelp):
		return nil
	case err != nil:
		return err
	case flags.NArg() == 0:
		return errors.New("name a manifest, as in: cleat run examples/hello.yaml")
	}
	code, err := run.Run(ctx, flags.Args(), *archives)
	if err != nil {
		return err
	}
	return exitCode(code)
}
