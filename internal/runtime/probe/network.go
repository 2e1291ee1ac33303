package probe

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"cleat/internal/base/version"
	"cleat/internal/pod/podspec"
)

const (
	probeAgent = "kube-probe/" + version.Major + "." + version.Minor
	hookAgent  = "kube-lifecycle/" + version.Major + "." + version.Minor
)

// unverifiedTLS is what the API promises: a pod's certificate is not checked, and the node presents none.
func unverifiedTLS() *tls.Config { return &tls.Config{InsecureSkipVerify: true} }

// address is where a probe or a hook connects to.
func address(target podspec.Target, host string, port intstr.IntOrString) (string, error) {
	if host = cmp.Or(host, target.IP); host == "" {
		return "", errors.New("the pod has no IP address") // An empty host would mean the node itself.
	}
	number := port.IntValue()
	if port.Type == intstr.String {
		ports := target.Container.Ports
		if i := slices.IndexFunc(ports, func(p v1.ContainerPort) bool { return p.Name == port.StrVal }); i >= 0 {
			number = int(ports[i].ContainerPort)
		} else if number == 0 {
			return "", fmt.Errorf("container %s has no port named %q", target.Container.Name, port.StrVal)
		}
	}
	if number < 1 || number > 65535 {
		return "", fmt.Errorf("%d is not a port number", number)
	}
	return net.JoinHostPort(host, strconv.Itoa(number)), nil
}

// dial makes a connection that lingers for at most a second, so that probes do not use up the node's ports.
func dial(ctx context.Context, _, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{KeepAlive: -1}).DialContext(ctx, "tcp", address)
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(1) // The probe is as good without.
	}
	return conn, err
}

func tcpProbe(ctx context.Context, target podspec.Target, action *v1.TCPSocketAction) Result {
	to, err := address(target, action.Host, action.Port)
	if err != nil {
		return said(Impossible, err.Error())
	}
	conn, err := dial(ctx, "tcp", to)
	if err != nil {
		return said(Failed, err.Error())
	}
	_ = conn.Close() // Connecting was the test.
	return Result{Outcome: Passed}
}

// redial is how a gRPC probe goes on connecting. It has its whole timeout for that, as under upstream.
var redial = backoff.Config{BaseDelay: 125 * time.Millisecond, Multiplier: 2, MaxDelay: time.Second}

func grpcProbe(ctx context.Context, target podspec.Target, action *v1.GRPCAction, timeout time.Duration) Result {
	to, err := address(target, "", intstr.FromInt32(action.Port))
	if err != nil {
		return said(Impossible, err.Error())
	}
	security := insecure.NewCredentials()
	if action.Mode != nil && *action.Mode == v1.GRPCProbeModeTLS {
		security = credentials.NewTLS(unverifiedTLS())
	}
	conn, err := grpc.NewClient("passthrough:///"+to,
		grpc.WithTransportCredentials(security), grpc.WithUserAgent(probeAgent), grpc.WithNoProxy(),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return dial(ctx, "tcp", to) }),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: timeout}),
		grpc.WithReadBufferSize(0), grpc.WithWriteBufferSize(0),
		grpc.WithMaxHeaderListSize(maxOutput), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxOutput)))
	if err != nil {
		return said(Impossible, err.Error())
	}
	defer conn.Close()

	request := &grpc_health_v1.HealthCheckRequest{}
	if action.Service != nil {
		request.Service = *action.Service
	}
	reply, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, request, grpc.WaitForReady(true))
	failed := func(words string) Result {
		return Result{Outcome: Failed, Complaint: podspec.Complaint{Words: words, Output: text([]byte(status.Convert(err).Message()))}}
	}
	switch code := status.Code(err); {
	case code == codes.Unimplemented:
		return failed("error: this server does not implement the grpc health protocol (grpc.health.v1.Health)")
	case code == codes.DeadlineExceeded && conn.GetState() != connectivity.Ready:
		return failed(fmt.Sprintf("timeout: failed to connect service %q within %s", to, timeout))
	case code == codes.DeadlineExceeded:
		return said(Failed, fmt.Sprintf("timeout: health rpc did not complete within %s", timeout))
	case err != nil:
		return failed("error: health rpc probe failed with " + code.String())
	case reply.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING:
		return said(Failed, fmt.Sprintf("service unhealthy (responded with %q)", reply.GetStatus()))
	}
	return Result{Outcome: Passed}
}
