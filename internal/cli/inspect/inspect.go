// Package inspect is the commands that ask the agent on this node: cleat pods, explain, logs, exec, restart and bundle.
// They go through the agent's Unix socket, so they work while the API server is down. Some also read its recording.
package inspect

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"strings"
	"syscall"
	"time"

	"cleat/internal/base/paths"
	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
	"cleat/internal/server"
)

const commonFlags = `  -n, --namespace NAME   The namespace. Without it, every namespace is searched.
      --root-dir DIR     The agent's --root-dir (default /var/lib/kubelet).
`

// answerTimeout is how long the agent may take to begin its answer.
const answerTimeout = 30 * time.Second

// Console has the commands.
type Console cmdline.Console

// call is one run of a command.
type call struct {
	*cmdline.Call
	namespace, root string
}

func (c Console) newCall(name, help string) *call {
	run := &call{Call: cmdline.Console(c).NewCall("cleat "+name, help)}
	run.Flags.StringVarP(&run.namespace, "namespace", "n", "", "")
	run.Flags.StringVar(&run.root, "root-dir", "/var/lib/kubelet", "")
	return run
}

func (c *call) layout() paths.Layout { return paths.Layout{Root: c.root} }

func (c *call) socket() string { return server.SocketPath(c.layout()) }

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
		return nil, cmdline.Exitf(cmdline.NoAnswer, "only root may ask the agent; try again with sudo")
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		return nil, cmdline.Exitf(cmdline.NoAnswer, "no agent listens at %s\nIs it running (systemctl status kubelet)? If it has another --root-dir, give that here too.", socket)
	case err != nil:
		return nil, cmdline.Exitf(cmdline.NoAnswer, "the agent at %s does not answer: %v", socket, err)
	case response.StatusCode == http.StatusOK:
		return response.Body, nil
	}
	defer response.Body.Close()
	message, _ := io.ReadAll(response.Body)
	codes := map[int]int{
		http.StatusNotFound: cmdline.NotFound, http.StatusBadRequest: cmdline.NotFound, http.StatusUnprocessableEntity: cmdline.Usage, http.StatusConflict: cmdline.Trouble,
	}
	return nil, cmdline.Exitf(cmp.Or(codes[response.StatusCode], cmdline.NoAnswer), "%s", message)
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

// podNamed reads an argument: POD, NAMESPACE/POD or, as kubectl has it, pod/POD.
func (c *call) podNamed(argument string) (namespace, name string, err error) {
	namespace, name, qualified := strings.Cut(argument, "/")
	switch {
	case !qualified:
		namespace, name = c.namespace, argument
	case namespace == "pod" || namespace == "pods" || namespace == "po":
		namespace = c.namespace
	case c.namespace != "" && c.namespace != namespace:
		return "", "", cmdline.Exitf(cmdline.Usage, "%q names another namespace than -n %s", argument, c.namespace)
	}
	if namespace = cmp.Or(namespace, explain.AnyNamespace); strings.Trim(name, ".") == "" || strings.Trim(namespace, ".") == "" {
		return "", "", cmdline.Exitf(cmdline.Usage, "%q is not a pod's name", argument)
	}
	return namespace, name, nil
}

// findPod asks the agent about the pod that an argument names.
func (c *call) findPod(ctx context.Context, argument string, query url.Values) (explain.Pod, error) {
	namespace, name, err := c.podNamed(argument)
	if err != nil {
		return explain.Pod{}, err
	}
	return getJSON[explain.Pod](ctx, c, "/explain/"+url.PathEscape(namespace)+"/"+url.PathEscape(name), query)
}
