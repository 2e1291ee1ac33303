package dra

import (
	"cmp"
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/hardware"
	"cleat/internal/hardware/inventory"
)

const (
	defaultHealthTimeout = 30 * time.Second
	maxMessageBytes      = 1024 // the API's limit
)

// followHealth keeps the stream of reports open.
func (d *driver) followHealth(ctx context.Context, service string, connection hardware.DriverConnection) {
	for failures := 1; ; failures++ {
		heard, err := d.streamHealth(ctx, service, connection)
		if heard {
			connection.FellSilent()
			failures = 1
		}
		if status.Code(err) == codes.Unimplemented || !sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, time.Second, time.Minute))) {
			return
		}
	}
}

func (d *driver) streamHealth(ctx context.Context, service string, connection hardware.DriverConnection) (heard bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := d.conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, "/"+service+"/NodeWatchResources", grpc.WaitForReady(true))
	if err == nil {
		err = cmp.Or(stream.SendMsg(&healthapi.NodeWatchResourcesRequest{}), stream.CloseSend())
	}
	for err == nil {
		var update healthapi.NodeWatchResourcesResponse
		if err = stream.RecvMsg(&update); err == nil {
			heard = true
			connection.Reported(reportsOf(update.GetDevices()))
		}
	}
	return heard, err
}

func reportsOf(devices []*healthapi.DeviceHealth) (reports []inventory.Report) {
	for _, device := range devices {
		report := inventory.Report{
			DeviceName: inventory.DeviceName{Pool: device.GetDevice().GetPoolName(), Device: device.GetDevice().GetDeviceName()},
			Health:     v1.ResourceHealthStatusUnknown, Message: device.GetMessage(), Lasts: defaultHealthTimeout,
		}
		if seconds := device.GetHealthCheckTimeoutSeconds(); seconds > 0 {
			report.Lasts = time.Duration(min(seconds, 1<<31)) * time.Second
		}
		switch device.GetHealth() {
		case healthapi.HealthStatus_HEALTHY:
			report.Health = v1.ResourceHealthStatusHealthy
		case healthapi.HealthStatus_UNHEALTHY:
			report.Health = v1.ResourceHealthStatusUnhealthy
		default:
		}
		if len(report.Message) > maxMessageBytes {
			report.Message = strings.ToValidUTF8(report.Message[:maxMessageBytes-3], "") + "..."
		}
		reports = append(reports, report)
	}
	return reports
}
