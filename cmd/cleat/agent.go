package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"

	"k8s.io/klog/v2"

	"cleat/internal/agent"
	"cleat/internal/base/version"
	"cleat/internal/config"
)

// gcPercent is half of Go's default. The heap is a few megabytes, so collecting it more often costs little.
const gcPercent = 50

// mostCores is more than the agent can keep busy. Go's runtime spends memory and wake-ups on each core that it may use.
const mostCores = 4

func runAgent(ctx context.Context, args []string) error {
	cfg, warnings, err := config.Load(args)
	switch {
	case errors.Is(err, config.ErrHelp):
		return runHelp(ctx, nil)
	case errors.Is(err, config.ErrVersion):
		_, err := fmt.Println("Kubernetes", version.Kubernetes) // kubeadm parses this
		return err
	case cfg == nil:
		return err
	}
	cfg.LogLevel = setUpLog(cfg.Logging.Format, int(cfg.Logging.Verbosity))
	for _, warning := range warnings {
		slog.Warn(warning)
	}
	if err != nil {
		return err
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	if os.Getenv("GOMAXPROCS") == "" && runtime.GOMAXPROCS(0) > mostCores {
		runtime.GOMAXPROCS(mostCores)
	}
	if err := agent.Run(ctx, cfg); err != nil {
		slog.Error("cleat cannot go on", "err", err)
		return exitCode(1)
	}
	return nil
}

// setUpLog sends cleat's log, and that of the Kubernetes libraries, to standard error.
func setUpLog(format string, verbosity int) *slog.LevelVar {
	logger := func(level slog.Leveler) *slog.Logger {
		options := &slog.HandlerOptions{Level: level}
		if format == "json" {
			return slog.New(slog.NewJSONHandler(os.Stderr, options))
		}
		return slog.New(slog.NewTextHandler(os.Stderr, options))
	}
	level := &slog.LevelVar{}
	level.Set(slog.LevelInfo - slog.Level(verbosity))
	slog.SetDefault(logger(level))
	klog.SetSlogLogger(logger(libraryLevel{level}))
	return level
}

// libraryLevel stops at verbosity 6. Beyond it client-go logs headers and bodies, and so Secrets.
type libraryLevel struct{ slog.Leveler }

func (l libraryLevel) Level() slog.Level { return max(l.Leveler.Level(), slog.LevelInfo-6) }
