// Package cmdline is what the commands that ask for an explanation share, on a node or a laptop: flags, exit codes and output.
package cmdline

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"cleat/internal/pod/explain"
)

// The exit codes.
const (
	OK       = 0
	Trouble  = 1 // the pod is not settled, or the node is not healthy
	Usage    = 2
	NotFound = 3 // no such pod, container or log
	NoAnswer = 4
)

// Console is where a command writes.
type Console struct {
	In       io.Reader
	Out, Err io.Writer
	Terminal bool // Out is one
	Colour   bool
}

// Standard is the process's own console.
func Standard() Console {
	terminal := term.IsTerminal(int(os.Stdout.Fd()))
	return Console{os.Stdin, os.Stdout, os.Stderr, terminal, terminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

// Call is one run of a command.
type Call struct {
	Console
	Flags *pflag.FlagSet
}

// NewCall takes the command's name as it is typed.
func (c Console) NewCall(name, help string) *Call {
	call := &Call{Console: c, Flags: pflag.NewFlagSet(name, pflag.ContinueOnError)}
	call.Flags.SetOutput(io.Discard)
	call.Flags.Usage = func() { fmt.Fprint(c.Out, help) }
	return call
}

// ExitError ends a command with a code and, unless that is empty, a message.
type ExitError struct {
	Code    int
	Message string
}

func (e *ExitError) Error() string { return e.Message }

// Exitf makes an ExitError.
func Exitf(code int, format string, args ...any) error {
	return &ExitError{code, fmt.Sprintf(format, args...)}
}

// Run parses the arguments, does the work and returns the exit code.
func (c *Call) Run(ctx context.Context, args []string, work func() error) int {
	err := c.Flags.Parse(args)
	if err == nil {
		err = work()
	} else if !errors.Is(err, pflag.ErrHelp) {
		err = Exitf(Usage, "%v", err)
	}
	if err == nil || errors.Is(err, pflag.ErrHelp) || ctx.Err() != nil {
		return OK
	}
	exit, ok := errors.AsType[*ExitError](err)
	if !ok {
		exit = &ExitError{NoAnswer, "the answer broke off: " + err.Error()}
	}
	if exit.Message != "" {
		fmt.Fprintln(c.Err, "cleat:", explain.Escape(exit.Message))
	}
	if exit.Code == Usage {
		fmt.Fprintf(c.Err, "See '%s --help'.\n", c.Flags.Name())
	}
	return exit.Code
}
