package dra

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

const (
	defaultHealthTimeout = 30 * time.Second
	maxMessageBytes      = 1024 // the API's limit
)

type deviceID struct{ pool, name string }

// report is a driver's word on a device, which holds only for a while.
type report struct {
	health  v1.ResourceHealthStatus
	message string
	until   time.Time
}

// Health is how a device fares, as container status shows it.
func (m *Manager) Health(device DriverDevice) v1.ResourceHealth {
	id := device.Driver + "/" + device.PoolName + "/" + device.DeviceName
	if len(device.CDIDeviceIDs) > 0 {
		id = device.CDIDeviceIDs[0]
	}
	m.drivers.mu.Lock()
	defer m.drivers.mu.Unlock()
	var latest report
	if d := m.drivers.byName[device.Driver]; d != nil {
		latest = d.health[deviceID{device.PoolName, device.DeviceName}]
	}
	health := v1.ResourceHealth{ResourceID: v1.ResourceID(id), Health: cmp.Or(latest.health, v1.ResourceHealthStatusUnknown)}
	if latest.message != "" {
		health.Message = &latest.message
	}
	return health
}

func (m *Manager) followHealth(ctx context.Context, name string, i *instance, service string) {
	for failures := 1; ; failures++ {
		heard, err := m.streamHealth(ctx, name, i, service)
		// During an upgrade the other instance's reports stand.
		if current, _ := m.drivers.instance(name); heard && (current == nil || current == i) {
			m.drivers.edit(name, func(d *driver) { clear(d.health) })
			m.wakeUsers(name)
		}
		if heard {
			failures = 1
		}
		if status.Code(err) == codes.Unimplemented || !sched.Sleep(ctx, sched.Jitter(retry.Delay(failures, time.Second, time.Minute))) {
			return
		}
	}
}

func (m *Manager) streamHealth(ctx context.Context, name string, i *instance, service string) (heard bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := i.conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, "/"+service+"/NodeWatchResources", grpc.WaitForReady(true))
	if err == nil {
		err = cmp.Or(stream.SendMsg(&healthapi.NodeWatchResourcesRequest{}), stream.CloseSend())
	}
	for err == nil {
		var update healthapi.NodeWatchResourcesResponse
		if err = stream.RecvMsg(&update); err == nil {
			heard = true
			m.noteHealth(name, update.GetDevices())
		}
	}
	return heard, err
}

func (m *Manager) noteHealth(name string, devices []*healthapi.DeviceHealth) {
	news := false
	m.drivers.edit(name, func(d *driver) {
		for _, device := range devices {
			id, latest := deviceID{device.GetDevice().GetPoolName(), device.GetDevice().GetDeviceName()}, reportOf(device)
			news = news || latest.health != d.health[id].health || latest.message != d.health[id].message
			d.health[id] = latest
		}
	})
	if news {
		m.wakeUsers(name)
	}
}

func reportOf(device *healthapi.DeviceHealth) report {
	timeout := defaultHealthTimeout
	if seconds := device.GetHealthCheckTimeoutSeconds(); seconds > 0 {
		timeout = time.Duration(min(seconds, 1<<31)) * time.Second
	}
	r := report{health: v1.ResourceHealthStatusUnknown, message: device.GetMessage(), until: time.Now().Add(timeout)}
	switch device.GetHealth() {
	case healthapi.HealthStatus_HEALTHY:
		r.health = v1.ResourceHealthStatusHealthy
	case healthapi.HealthStatus_UNHEALTHY:
		r.health = v1.ResourceHealthStatusUnhealthy
	default:
	}
	if len(r.message) > maxMessageBytes {
		r.message = strings.ToValidUTF8(r.message[:maxMessageBytes-3], "") + "..."
	}
	return r
}

func (m *Manager) wakeUsers(driver string) {
	var pods []types.UID
	m.mu.Lock()
	for _, c := range m.claims {
		if _, uses := c.DriverState[driver]; uses {
			pods = slices.AppendSeq(pods, maps.Keys(c.PodUIDs))
		}
	}
	m.mu.Unlock()
	for _, pod := range pods {
		m.wake(pod)
	}
}
