package cluster

import (
	"context"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Parts are the runtimes that a proxy in front of containerd plays.
var Parts = []string{CRIO, Dockerd, SharedEvents, Kata}

// The parts, with what each does differently. The facts are from each project's source.
const (
	// CRIO ends the stream of events at once, and removes a container that it cannot start.
	CRIO = "cri-o"
	// Dockerd has no events, no code on the error for a missing ID, and no scheme in the address of a stream.
	Dockerd = "cri-dockerd"
	// SharedEvents is containerd 1.7 with a second subscriber, which takes every other event.
	SharedEvents = "shared-events"
	// Kata has no cgroup for a container below its pod's.
	Kata = "kata"
)

const playedSocket = "/run/played.sock"

type player struct {
	runtimeapi.UnimplementedRuntimeServiceServer
	runtimeapi.UnimplementedImageServiceServer
	part   string
	real   *grpc.ClientConn
	events atomic.Int32
}

func (n *Node) play(t testing.TB, part string, real *grpc.ClientConn) {
	t.Helper()
	p := &player{part: part, real: real}
	server := grpc.NewServer(grpc.UnaryInterceptor(p.answer))
	runtimeapi.RegisterRuntimeServiceServer(server, p)
	runtimeapi.RegisterImageServiceServer(server, p)
	listener, err := net.Listen("unix", n.Path(playedSocket))
	Must(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	n.Configure(t, "containerRuntimeEndpoint: unix://"+playedSocket)
}

func replyTo(method string) (proto.Message, error) {
	found, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(strings.ReplaceAll(method[1:], "/", ".")))
	if err != nil {
		return nil, err
	}
	kind, err := protoregistry.GlobalTypes.FindMessageByName(found.(protoreflect.MethodDescriptor).Output().FullName())
	if err != nil {
		return nil, err
	}
	return kind.New().Interface(), nil
}

// answer stands in for every handler. any: it is a gRPC interceptor.
func (p *player) answer(ctx context.Context, request any, info *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
	switch request := request.(type) {
	case *runtimeapi.RuntimeConfigRequest:
		if p.part == SharedEvents {
			return nil, status.Error(codes.Unimplemented, "unknown method")
		}
	case *runtimeapi.RunPodSandboxRequest:
		p.hide(request.Config)
	case *runtimeapi.CreateContainerRequest:
		p.hide(request.SandboxConfig)
	}
	reply, err := replyTo(info.FullMethod)
	if err == nil {
		err = p.real.Invoke(ctx, info.FullMethod, request, reply)
	}
	if start, is := request.(*runtimeapi.StartContainerRequest); is && p.part == CRIO && status.Code(err) == codes.Unknown {
		_, _ = runtimeapi.NewRuntimeServiceClient(p.real).RemoveContainer(ctx, &runtimeapi.RemoveContainerRequest{ContainerId: start.ContainerId})
	}
	if p.part != Dockerd {
		return reply, err
	}
	if status.Code(err) == codes.NotFound && strings.HasSuffix(info.FullMethod, "Status") {
		return nil, status.Error(codes.Unknown, "Error response from daemon: No such container")
	}
	if url := reply.ProtoReflect().Descriptor().Fields().ByName("url"); url != nil {
		reply.ProtoReflect().Set(url, protoreflect.ValueOfString(strings.TrimPrefix(reply.ProtoReflect().Get(url).String(), "http:")))
	}
	return reply, err
}

// hide moves a Kata pod's containers one level down, where they still count for the pod.
func (p *player) hide(sandbox *runtimeapi.PodSandboxConfig) {
	if p.part == Kata {
		sandbox.Linux.CgroupParent += "/guest"
	}
}

func (p *player) GetContainerEvents(request *runtimeapi.GetEventsRequest, to grpc.ServerStreamingServer[runtimeapi.ContainerEventResponse]) error {
	switch p.part {
	case CRIO:
		return nil
	case Dockerd:
		return status.Error(codes.Unimplemented, "unknown method")
	default:
	}
	from, err := runtimeapi.NewRuntimeServiceClient(p.real).GetContainerEvents(to.Context(), request)
	for err == nil {
		var event *runtimeapi.ContainerEventResponse
		if event, err = from.Recv(); err == nil && (p.part != SharedEvents || p.events.Add(1)%2 == 0) {
			err = to.Send(event)
		}
	}
	return err
}
