package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/pflag"

	"cleat/internal/cli/run"
	"cleat/internal/pod/explain"
	"cleat/internal/staticpod/workload"
)

const runUsage = `Runs manifests on a private node, with no cluster. Shows the pods' progress and logs, applies each edit to the files,
and removes everything at the end: when all pods have ended, or on Ctrl-C.

Usage:
  cleat run [OPTION]... FILE|FOLDER|-...

Examples:
  cleat run -p 8080:80 shop.yaml                 Then: curl localhost:8080
  helm template ./chart | cleat run -
  cleat run --timeout 2m manifests/              For CI.

Flags:
  -p, --publish LOCAL:[NAME:]PORT
                         Lead 127.0.0.1:LOCAL to that TCP port of a Service or of pods. LOCAL 0 picks a free port.
      --outbound         Let pods reach the machine's networks. Needs slirp4netns.
      --timeout DURATION End the run then, and explain each pod that is not ready or, if it runs once, has not succeeded.
      --image ARCHIVE    Load an image archive, as written by "docker save" or "ctr images export".
                         Those named images/*.tar beside a manifest are always loaded. Other images are pulled.
      --clear-cache      Remove the images that earlier runs have pulled.

Exit code: that of the first pod that failed, else 124 if the time was up too early, else 0.
`

func runPods(ctx context.Context, args []string) error {
	run.Resume(ctx, args)
	var options run.Options
	flags := pflag.NewFlagSet("run", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.Usage = func() { fmt.Print(runUsage) }
	flags.StringArrayVar(&options.Archives, "image", nil, "")
	flags.BoolVar(&options.Outbound, "outbound", false, "")
	flags.DurationVar(&options.Timeout, "timeout", 0, "")
	flags.FuncP("publish", "p", "", func(text string) error {
		publication, err := workload.ParsePublication(text)
		options.Publish = append(options.Publish, publication)
		return err
	})
	clearCache := flags.Bool("clear-cache", false, "")
	switch err := flags.Parse(args); {
	case errors.Is(err, pflag.ErrHelp):
		return nil
	case err != nil:
		return err
	case options.Timeout < 0:
		return errors.New("--timeout must not be negative")
	case flags.NArg() == 0 && !*clearCache:
		return errors.New("name a manifest, as in: cleat run -p 8080:80 shop.yaml")
	}
	if *clearCache {
		freed, err := run.ClearCache()
		if err != nil {
			return err
		}
		if fmt.Printf("Removed %.1f MiB of pulled images from %s\n", float64(freed)/(1<<20), run.CacheDir()); flags.NArg() == 0 {
			return nil
		}
	}
	code, err := run.Run(ctx, flags.Args(), options)
	if err != nil {
		return errors.New(explain.Escape(err.Error())) // it may quote a manifest
	}
	return exitCode(code)
}
