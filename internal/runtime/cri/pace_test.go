package cri

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// slowRuntime ends one call for each value that it is sent.
type slowRuntime struct {
	runtimeapi.RuntimeServiceClient
	begun atomic.Int32
	end   chan struct{}
}

func (r *slowRuntime) RunPodSandbox(context.Context, *runtimeapi.RunPodSandboxRequest, ...grpc.CallOption) (*runtimeapi.RunPodSandboxResponse, error) {
	r.begun.Add(1)
	<-r.end
	return &runtimeapi.RunPodSandboxResponse{}, nil
}

func TestSandboxesAreMadeInTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		alive, stop := context.WithCancel(t.Context())
		runtime := &slowRuntime{end: make(chan struct{})}
		defer close(runtime.end)
		client := Paced(alive, runtime, 1)
		var givenUp atomic.Int32
		ask := func(network runtimeapi.NamespaceMode) {
			security := &runtimeapi.LinuxSandboxSecurityContext{NamespaceOptions: &runtimeapi.NamespaceOption{Network: network}}
			config := &runtimeapi.PodSandboxConfig{Linux: &runtimeapi.LinuxPodSandboxConfig{SecurityContext: security}}
			if _, err := client.RunPodSandbox(t.Context(), &runtimeapi.RunPodSandboxRequest{Config: config}); errors.Is(err, context.Canceled) {
				givenUp.Add(1)
			}
		}
		expect := func(when string, want int32) {
			t.Helper()
			if synctest.Wait(); runtime.begun.Load() != want {
				t.Fatalf("%s: %d calls have begun, want %d", when, runtime.begun.Load(), want)
			}
		}

		for range 10 {
			go ask(runtimeapi.NamespaceMode_POD)
		}
		expect("at first", 2)
		runtime.end <- struct{}{}
		expect("after one has ended", 3)
		go ask(runtimeapi.NamespaceMode_NODE)
		expect("with one on the host's network", 4)
		time.Sleep(longestTurn)
		expect("once two hang", 6)
		runtime.end <- struct{}{}
		expect("after one has ended that had lost its turn", 6)
		stop()
		if expect("after the agent has stopped", 6); givenUp.Load() != 5 {
			t.Errorf("%d waiting calls gave up, want 5", givenUp.Load())
		}
	})
}
