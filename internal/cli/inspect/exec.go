package inspect

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"syscall"

	"cleat/internal/cli/cmdline"

	"golang.org/x/term"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/remotecommand"
	clientspdy "k8s.io/client-go/transport/spdy"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream/spdy"
)

const execHelp = `Runs a command in a container. Works without the API server.

Usage:
  cleat exec [NAMESPACE/]POD [CONTAINER] -- COMMAND [ARGUMENT...]

Examples:
  cleat exec db -- pg_isready
  cleat exec -it shop/till -c printer -- sh

Flags:
  -c, --container NAME   The container, if not the pod's default.
  -i, --stdin            Pass standard input on.
  -t, --tty              Give the command a terminal, if standard input is one.
` + commonFlags + `
Exit code: the command's. If that cannot be run: 1, or 2 for a wrong command line, 3 if there is no such pod or container,
4 if the agent does not answer.
`

// Exec is `cleat exec`. It returns the exit code.
func (c Console) Exec(ctx context.Context, args []string) int {
	run := c.newCall("exec", execHelp)
	container := run.Flags.StringP("container", "c", "", "")
	stdin, tty := run.Flags.BoolP("stdin", "i", false, ""), run.Flags.BoolP("tty", "t", false, "")
	code := run.Run(ctx, args, func() error {
		named := run.Flags.ArgsLenAtDash()
		if named < 1 || named > 2 || named == 2 && *container != "" || named == run.Flags.NArg() {
			return cmdline.Exitf(cmdline.Usage, "name one pod and at most one container, then --, then the command")
		}
		if named == 2 {
			*container = run.Flags.Arg(1)
		}
		pod, err := run.findPresent(ctx, run.Flags.Arg(0), *container, "container to run that in")
		if err != nil {
			return err
		}
		streams := remotecommand.StreamOptions{Stdout: c.Out, Stderr: c.Err}
		if *stdin {
			streams.Stdin = c.In
		}
		path := "/exec" + pathOf(pod, run.orDefault(pod, *container))
		if *tty {
			defer run.useTerminal(ctx, &streams)()
		}
		err = run.stream(ctx, path, run.Flags.Args()[named:], streams)
		if exit, ended := errors.AsType[exec.CodeExitError](err); ended {
			return &cmdline.ExitError{Code: exit.Code}
		} else if err != nil {
			return cmdline.Exitf(cmdline.Trouble, "cannot run the command in pod %q: %v", pod.Name, err)
		}
		return nil
	})
	if ctx.Err() != nil { // the command has not been seen to succeed
		return 128 + int(syscall.SIGINT)
	}
	return code
}

func (c *call) stream(ctx context.Context, path string, command []string, streams remotecommand.StreamOptions) error {
	query := url.Values{v1.ExecCommandParam: command}
	for name, on := range map[string]bool{
		v1.ExecStdinParam: streams.Stdin != nil, v1.ExecStdoutParam: true, v1.ExecStderrParam: !streams.Tty, v1.ExecTTYParam: streams.Tty,
	} {
		if on {
			query.Set(name, "1")
		}
	}
	location, err := url.Parse(agentURL(path, query))
	if err != nil {
		return err
	}
	upgrader, err := spdy.NewRoundTripperWithConfig(spdy.RoundTripperConfig{UpgradeTransport: c.transport()})
	if err != nil {
		return err
	}
	executor, err := remotecommand.NewSPDYExecutorForTransports(upgrader, clientspdy.NewUpgraderForStreaming(upgrader), http.MethodPost, location)
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, streams)
}

// useTerminal passes every key and each change of size on, until the result is called.
func (c *call) useTerminal(ctx context.Context, streams *remotecommand.StreamOptions) (restore func()) {
	input, isFile := streams.Stdin.(*os.File)
	if !isFile || !term.IsTerminal(int(input.Fd())) {
		fmt.Fprintln(c.Err, "The command gets no terminal: that takes -i, and standard input that is one.")
		return func() {}
	}
	sizes := terminalSizes{int(input.Fd()), make(chan os.Signal, 1), ctx.Done()}
	sizes.changed <- syscall.SIGWINCH
	signal.Notify(sizes.changed, syscall.SIGWINCH)
	streams.Tty, streams.Stderr, streams.TerminalSizeQueue = true, nil, sizes
	before, err := term.MakeRaw(sizes.fd)
	return func() {
		if signal.Stop(sizes.changed); err == nil {
			_ = term.Restore(sizes.fd, before) // a terminal that has gone needs none
		}
	}
}

type terminalSizes struct {
	fd      int
	changed chan os.Signal
	done    <-chan struct{}
}

func (s terminalSizes) Next() *remotecommand.TerminalSize {
	select {
	case <-s.done:
		return nil
	case <-s.changed:
	}
	width, height, err := term.GetSize(s.fd)
	if err != nil {
		return nil
	}
	return &remotecommand.TerminalSize{Width: uint16(width), Height: uint16(height)}
}
