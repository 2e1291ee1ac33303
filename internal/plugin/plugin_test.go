package plugin

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// party is both a plugin and the handler, and tells what happens to either.
type party struct {
	registration.UnimplementedRegistrationServer
	kind, name string
	log        chan string
}

func (p party) GetInfo(ctx context.Context, _ *registration.InfoRequest) (*registration.PluginInfo, error) {
	if p.name == "hung" {
		<-ctx.Done()
	}
	return &registration.PluginInfo{Type: p.kind, Name: p.name}, ctx.Err()
}

func (p party) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	p.log <- p.name + " heard " + status.GetError()
	return &registration.RegistrationStatusResponse{}, nil
}

func (p party) Register(_ context.Context, info Info) error {
	if info.Name == "bad" {
		return errors.New("no")
	}
	p.log <- "+" + info.Name + " at " + filepath.Base(info.Endpoint)
	return nil
}

func (p party) Deregister(_ context.Context, info Info) { p.log <- "-" + info.Name }

func TestWatcher(t *testing.T) {
	root, log := t.TempDir(), make(chan string, 100)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	start := func(socket, name string) (stop func()) {
		ctx, cancel := context.WithCancel(t.Context())
		done := make(chan struct{})
		running.Go(func() {
			defer close(done)
			Serve(ctx, filepath.Join(root, "plugins_registry", socket), func(server grpc.ServiceRegistrar) {
				registration.RegisterRegistrationServer(server, party{kind: DRA, name: name, log: log})
			})
		})
		return func() { cancel(); <-done }
	}
	expect := func(lines ...string) {
		t.Helper()
		for _, want := range lines {
			if got := <-log; got != want {
				t.Fatalf("got %q, want %q", got, want)
			}
		}
	}
	start("hung", "hung")
	start(".hidden", "hidden")
	stop := start("a%?", "first")
	running.Go(func() { NewWatcher(root, map[string]Handler{DRA: party{log: log}}).Run(t.Context()) })
	expect("+first at a%?", "first heard ")

	stop()
	start("a%?", "second")
	expect("-first", "+second at a%?", "second heard ")
	if err := os.RemoveAll(filepath.Join(root, "plugins_registry", "a%?")); err != nil {
		t.Fatal(err)
	}
	expect("-second")

	start("sub/dir/b", "bad")
	expect("bad heard no", "bad heard no")
}

// hardOfHearing fails to take the first notice.
type hardOfHearing struct {
	party
	notices atomic.Int32
}

func (p *hardOfHearing) NotifyRegistrationStatus(ctx context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	if p.notices.Add(1) == 1 {
		return nil, errors.New("busy")
	}
	return p.party.NotifyRegistrationStatus(ctx, status)
}

func TestAPluginIsToldUntilItHasHeard(t *testing.T) {
	root, log := t.TempDir(), make(chan string, 100)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		Serve(t.Context(), filepath.Join(root, "plugins_registry", "s"), func(server grpc.ServiceRegistrar) {
			registration.RegisterRegistrationServer(server, &hardOfHearing{party: party{kind: DRA, name: "a", log: log}})
		})
	})
	running.Go(func() { NewWatcher(root, map[string]Handler{DRA: party{log: log}}).Run(t.Context()) })
	if got := <-log + ", " + <-log; got != "+a at s, a heard " {
		t.Errorf("got %q", got)
	}
}
