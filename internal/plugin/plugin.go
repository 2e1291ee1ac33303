// Package plugin finds the CSI drivers, device plugins and DRA drivers that announce themselves with a socket in
// plugins_registry, and hands each to the part of the agent that speaks its protocol.
package plugin

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

// The types of plugin.
const (
	CSI    = registration.CSIPlugin
	Device = registration.DevicePlugin
	DRA    = registration.DRAPlugin
)

const (
	callTimeout = 10 * time.Second
	firstRetry  = 50 * time.Millisecond // a socket exists a moment before it is listened on
	lastRetry   = 2 * time.Minute
)

// Info is what a plugin says of itself.
type Info struct {
	Name     string
	Endpoint string // the socket of its own service
	Versions []string
	// Socket is where it registered. It tells apart two instances of one plugin, which overlap during an upgrade.
	Socket string
}

// Handler takes the plugins of one type. Calls about one socket come in order; calls about others may overlap them.
type Handler interface {
	// Register accepts or refuses a plugin. A refusal is passed to the plugin, and tried again later.
	// The context lasts until the socket goes or the agent stops, so calls under it need their own deadlines.
	Register(ctx context.Context, plugin Info) error
	// Deregister follows an accepted Register when the socket goes. It does not when the agent stops.
	Deregister(ctx context.Context, plugin Info)
}

// keepRegistered registers the plugin behind a socket, and deregisters it when present ends.
func (w *Watcher) keepRegistered(agent, present context.Context, socket string) {
	label := strings.ToValidUTF8(socket, "?")
	metrics.Plugins.WithLabelValues(label, "desired_state_of_world").Set(1)
	defer metrics.Plugins.DeletePartialMatch(map[string]string{"socket_path": label})
	for failures := 1; ; failures++ {
		handler, info, err := w.register(present, socket)
		if err == nil {
			metrics.Plugins.WithLabelValues(label, "actual_state_of_world").Set(1)
			slog.Info("Registered a plugin", "name", info.Name, "socket", socket)
			announce(present, info)
			if <-present.Done(); agent.Err() == nil {
				slog.Info("A plugin has left", "name", info.Name, "socket", socket)
				handler.Deregister(agent, info)
			}
			return
		}
		delay := retry.Delay(failures, firstRetry, lastRetry)
		if worthTelling := delay > time.Second && delay < lastRetry; worthTelling && present.Err() == nil {
			slog.Warn("Cannot register a plugin", "socket", socket, "err", err)
		}
		if !sched.Sleep(present, sched.Jitter(delay)) {
			return
		}
	}
}

func (w *Watcher) register(ctx context.Context, socket string) (Handler, Info, error) {
	conn, err := Dial(socket)
	if err != nil {
		return nil, Info{}, err
	}
	defer conn.Close()
	client := registration.NewRegistrationClient(conn)

	asking, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reply, err := client.GetInfo(asking, &registration.InfoRequest{})
	if err != nil {
		return nil, Info{}, err
	}
	info := Info{Name: reply.GetName(), Endpoint: cmp.Or(reply.GetEndpoint(), socket), Versions: reply.GetSupportedVersions(), Socket: socket}
	handler, known := w.handlers[reply.GetType()]
	if known {
		err = handler.Register(ctx, info)
	} else {
		err = fmt.Errorf("this node takes no plugins of type %.64q", reply.GetType())
	}
	if err != nil {
		_ = notify(ctx, socket, &registration.RegistrationStatus{Error: err.Error()}) // it hears again at the next attempt
	}
	return handler, info, err
}

// announce tells a plugin that it is registered, until it has heard. It stays registered meanwhile.
func announce(ctx context.Context, info Info) {
	for failures := 1; ; failures++ {
		err := notify(ctx, info.Socket, &registration.RegistrationStatus{PluginRegistered: true})
		if err == nil || ctx.Err() != nil {
			return
		}
		if failures == 1 {
			slog.Warn("Cannot tell a plugin that it is registered", "name", info.Name, "err", err)
		}
		if status.Code(err) == codes.Unimplemented || !sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, firstRetry, lastRetry))) {
			return
		}
	}
}

func notify(ctx context.Context, socket string, outcome *registration.RegistrationStatus) error {
	conn, err := Dial(socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err = registration.NewRegistrationClient(conn).NotifyRegistrationStatus(ctx, outcome)
	return err
}
