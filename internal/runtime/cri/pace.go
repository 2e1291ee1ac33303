package cri

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	// turnsPerCPU is enough sandboxes in the making to keep a CPU busy.
	turnsPerCPU = 2
	// longestTurn bounds what a slow or hung call costs other pods. A CPU makes under three sandboxes in that time.
	longestTurn = time.Second
)

// Paced has sandboxes made in turns, in the order of asking. A hundred at once would only slow each other down,
// so that the first pod became ready when the last did.
// Pods on the host's network do not queue: they are cheap, and the network plugin is one of them.
// Calls that are still waiting fail when the context ends.
func Paced(ctx context.Context, client runtimeapi.RuntimeServiceClient, cpus int) runtimeapi.RuntimeServiceClient {
	return paced{client, ctx, make(chan struct{}, turnsPerCPU*cpus)}
}

type paced struct {
	runtimeapi.RuntimeServiceClient
	alive context.Context
	turns chan struct{}
}

func (p paced) RunPodSandbox(ctx context.Context, request *runtimeapi.RunPodSandboxRequest, options ...grpc.CallOption) (*runtimeapi.RunPodSandboxResponse, error) {
	if request.GetConfig().GetLinux().GetSecurityContext().GetNamespaceOptions().GetNetwork() != runtimeapi.NamespaceMode_NODE {
		select {
		case p.turns <- struct{}{}:
		case <-p.alive.Done():
			return nil, p.alive.Err()
		}
		next := sync.OnceFunc(func() { <-p.turns })
		defer next()
		defer time.AfterFunc(longestTurn, next).Stop()
	}
	return p.RuntimeServiceClient.RunPodSandbox(ctx, request, options...)
}
