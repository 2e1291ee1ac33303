package inspect

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"

	"cleat/internal/cli/cmdline"
	"cleat/internal/cli/run/running"
	"cleat/internal/server"
)

// Run is cmdline's, but turns to a running `cleat run` if no --root-dir is given and the node's own agent is not there.
func (c *call) Run(ctx context.Context, args []string, work func() error) int {
	return c.Call.Run(ctx, args, func() error {
		if !c.Flags.Changed("root-dir") {
			if err := c.findRun(ctx); err != nil {
				return err
			}
		}
		return work()
	})
}

func (c *call) findRun(ctx context.Context) error {
	conn, err := server.DialLocal(ctx, c.socket())
	if err == nil {
		return conn.Close()
	}
	isDown := errors.Is(err, syscall.ECONNREFUSED)
	if !isDown && !errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	switch roots := running.Roots(); {
	case len(roots) > 1:
		return cmdline.Exitf(cmdline.Usage, "more than one `cleat run` is going on; choose with one of:\n  --root-dir %s", strings.Join(roots, "\n  --root-dir "))
	case len(roots) == 1:
		if c.root = roots[0]; isDown {
			fmt.Fprintln(c.Err, "cleat: this node's agent is not running, so the answer is that of `cleat run`")
		}
	}
	return nil
}
