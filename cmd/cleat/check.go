package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"cleat/internal/cli/check"
	"cleat/internal/cli/cmdline"
	"cleat/internal/cli/shadow"
	"cleat/internal/config"
)

const checkUsage = `Usage:
  cleat check            Check this node, with the flags of the kubelet that runs on it.
  cleat check FLAG...    Check this node, with these flags of the agent's.
  cleat check FILE...    Check just these static pod manifests.
  cleat check --offline [FLAG...]
                         List the pods that would not come back from a reboot without the API server, and why.

Nothing is changed. The exit status is 1 if a finding is unsafe.
`

func runCheck(ctx context.Context, args []string) error {
	slog.SetLogLoggerLevel(slog.LevelError) // the report says what the parts would warn of
	if len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		return conclude(check.Manifests(args), "", "")
	}
	look, safe, unsafe := check.Node, "The swap is safe.\n", "The swap is NOT safe.\n"
	if i := slices.Index(args, "--offline"); i >= 0 {
		args = slices.Delete(args, i, i+1)
		look, safe, unsafe = check.Offline, "Every pod would come back.\n", "NOT every pod would come back.\n"
	}
	if len(args) == 0 {
		running, err := check.RunningAgent()
		if err == nil {
			err = os.Chdir(filepath.Join(running.Process, "cwd"))
		}
		if err != nil {
			return err
		}
		fmt.Printf("Using the flags of %q, process %s.\n", running.Program, filepath.Base(running.Process))
		args = running.Args
	}
	report, err := look(ctx, args)
	if errors.Is(err, config.ErrHelp) {
		_, err = fmt.Print(checkUsage)
		return err
	} else if err != nil {
		return err
	}
	return conclude(report, safe, unsafe)
}

func conclude(report *check.Report, safe, unsafe string) error {
	report.Print(os.Stdout)
	if !report.Safe() {
		fmt.Print(unsafe)
		return exitCode(1)
	}
	fmt.Print(safe)
	return nil
}

func runShadow(ctx context.Context, args []string) error {
	return exitCode(shadow.Run(ctx, cmdline.Standard(), args))
}
