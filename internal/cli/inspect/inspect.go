// Package inspect is the commands that ask the agent on this node: cleat pods, explain, logs, exec and restart.
// They go through the agent's Unix socket, so they work while the API server is down.
package inspect

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/spf13/pflag"
	"golang.org/x/term"
	"sigs.k8s.io/yaml"

	"cleat/internal/base/paths"
	"cleat/internal/pod/explain"
	"cleat/internal/server"
)

// The commands' exit codes.
const (
	exitOK       = 0
	exitTrouble  = 1 // the pod is not settled, or the node is not healthy
	exitUsage    = 2
	exitNotFound = 3 // no such pod, container or log
	exitNoAgent  = 4
)

const commonFlags = `  -n, --namespace NAME   The namespace. Without it, every namespace is searched.
      --root-dir DIR     The agent's --root-dir (default /var/lib/kubelet).
`

// answerTimeout is how long the agent may take to begin its answer.
const answerTimeout = 30 * time.Second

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

// call is one run of a command.
type call struct {
	Console
	flags           *pflag.FlagSet
	namespace, root string
}

func (c Console) newCall(name, help string) *call {
	run := &call{Console: c, flags: pflag.NewFlagSet(name, pflag.ContinueOnError)}
	run.flags.SetOutput(io.Discard)
	run.flags.Usage = func() { fmt.Fprint(c.Out, help) }
	run.flags.StringVarP(&run.namespace, "namespace", "n", "", "")
	run.flags.StringVar(&run.root, "root-dir", "/var/lib/kubelet", "")
	return run
}

// exitError ends a command with a code and, unless that is empty, a message.
type exitError struct {
	code    int
	message string
}

func (e *exitError) Error() string { return e.message }

func exitf(code int, format string, args ...any) error {
	return &exitError{code, fmt.Sprintf(format, args...)}
}

// run parses the arguments, does the work and returns the exit code.
func (c *call) run(ctx context.Context, args []string, work func() error) int {
	err := c.flags.Parse(args)
	if err == nil {
		err = work()
	} else if !errors.Is(err, pflag.ErrHelp) {
		err = exitf(exitUsage, "%v", err)
	}
	if err == nil || errors.Is(err, pflag.ErrHelp) || ctx.Err() != nil {
		return exitOK
	}
	exit, ok := errors.AsType[*exitError](err)
	if !ok {
		exit = &exitError{exitNoAgent, "the agent's answer broke off: " + err.Error()}
	}
	if exit.message != "" {
		fmt.Fprintln(c.Err, "cleat:", explain.Escape(exit.message))
	}
	if exit.code == exitUsage {
		fmt.Fprintf(c.Err, "See 'cleat %s --help'.\n", c.flags.Name())
	}
	return exit.code
}

func (c *call) socket() string { return server.SocketPath(paths.Layout{Root: c.root}) }

func (c *call) transport() *http.Transport {
	return &http.Transport{
		DialContext:           func(ctx context.Context, _, _ string) (net.Conn, error) { return server.DialLocal(ctx, c.socket()) },
		ResponseHeaderTimeout: answerTimeout, DisableKeepAlives: true,
	}
}

func agentURL(path string, query url.Values) string {
	return "http://agent" + path + "?" + query.Encode()
}

func (c *call) get(ctx context.Context, path string, query url.Values) (io.ReadCloser, error) {
	return c.send(ctx, http.MethodGet, path, query)
}

func (c *call) send(ctx context.Context, method, path string, query url.Values) (io.ReadCloser, error) {
	socket := c.socket()
	request, err := http.NewRequestWithContext(ctx, method, agentURL(path, query), nil)
	if err != nil {
		return nil, err
	}
	response, err := c.transport().RoundTrip(request)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, exitf(exitNoAgent, "only root may ask the agent; try again with sudo")
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, exitf(exitNoAgent, "no agent listens at %s\nIs it running (systemctl status kubelet)? If it has another --root-dir, give that here too.", socket)
	case err != nil:
		return nil, exitf(exitNoAgent, "the agent at %s does not answer: %v", socket, err)
	case response.StatusCode == http.StatusOK:
		return response.Body, nil
	}
	defer response.Body.Close()
	message, _ := io.ReadAll(response.Body)
	codes := map[int]int{
		http.StatusNotFound: exitNotFound, http.StatusBadRequest: exitNotFound, http.StatusUnprocessableEntity: exitUsage, http.StatusConflict: exitTrouble,
	}
	return nil, exitf(cmp.Or(codes[response.StatusCode], exitNoAgent), "%s", message)
}

func getJSON[T any](ctx context.Context, c *call, path string, query url.Values) (answer T, err error) {
	query.Set("output", "json")
	body, err := c.get(ctx, path, query)
	if err != nil {
		return answer, err
	}
	defer body.Close()
	err = json.NewDecoder(body).Decode(&answer)
	return answer, err
}

// findPod asks about the pod that an argument names: POD, NAMESPACE/POD or, as kubectl has it, pod/POD.
func (c *call) findPod(ctx context.Context, argument string, query url.Values) (explain.Pod, error) {
	namespace, name, qualified := strings.Cut(argument, "/")
	switch {
	case !qualified:
		namespace, name = c.namespace, argument
	case namespace == "pod" || namespace == "pods" || namespace == "po":
		namespace = c.namespace
	case c.namespace != "" && c.namespace != namespace:
		return explain.Pod{}, exitf(exitUsage, "%q names another namespace than -n %s", argument, c.namespace)
	}
	if namespace = cmp.Or(namespace, explain.AnyNamespace); strings.Trim(name, ".") == "" || strings.Trim(namespace, ".") == "" {
		return explain.Pod{}, exitf(exitUsage, "%q is not a pod's name", argument)
	}
	return getJSON[explain.Pod](ctx, c, "/explain/"+url.PathEscape(namespace)+"/"+url.PathEscape(name), query)
}

// printData writes a value as json or yaml. encoding/json leaves some control characters as they are.
func printData[T any](out io.Writer, format string, value T) error {
	encoded, err := json.MarshalIndent(value, "", "    ")
	if err != nil {
		return err
	}
	var safe []byte
	for _, r := range string(encoded) {
		if r == '\n' || unicode.IsGraphic(r) || utf16.RuneLen(r) > 1 {
			safe = utf8.AppendRune(safe, r)
		} else {
			safe = fmt.Appendf(safe, `\u%04x`, r)
		}
	}
	safe = append(safe, '\n')
	if format == "yaml" {
		if safe, err = yaml.JSONToYAML(safe); err != nil {
			return err
		}
	}
	_, err = out.Write(safe)
	return err
}
