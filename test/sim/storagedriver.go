package sim

import (
	"context"
	"errors"
	"slices"
	"time"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/csi"
	"cleat/internal/volume/staging"
)

const (
	driverName = "disks.sim"

	stageCall     = "NodeStageVolume"
	publishCall   = "NodePublishVolume"
	unpublishCall = "NodeUnpublishVolume"
	unstageCall   = "NodeUnstageVolume"
)

// driverCall is a call about one path of a volume.
type driverCall struct{ method, path string }

// operation is a call that the driver is working on. It goes on whether or not anyone still waits.
type operation struct {
	driverCall
	awaitedBy *agent // nil once the caller has given up
}

// driverLink is the agent's connection to the CSI driver. The driver keeps to the specification: its calls are
// idempotent, and it aborts one about a volume that it is still working on.
type driverLink struct {
	csipb.NodeClient
	*agent
}

func (l driverLink) Registered() map[string]staging.Driver {
	s := l.w.storage
	if s.driverDown || l.w.Elapsed() < l.storage.registersAt {
		return nil
	}
	return map[string]staging.Driver{driverName: {Registration: s.registration, Described: true, Spec: s.spec}}
}

func (l driverLink) Get(ctx context.Context, name string) (*csi.Driver, error) {
	driver := l.Registered()[name]
	if !driver.Described {
		return nil, driver.Unusable(name)
	}
	return csi.Greet(ctx, name, driver.Spec, l)
}

func (driverLink) RefreshLimit(context.Context, string) error { return nil }

// asStatus gives the link's failures the codes that gRPC would.
func asStatus(err error) error {
	switch {
	case errors.Is(err, errTimeout):
		return grpcstatus.Error(codes.DeadlineExceeded, "deadline exceeded")
	case errors.Is(err, errInjected):
		return grpcstatus.Error(codes.Internal, err.Error())
	case grpcstatus.Code(err) == codes.Unknown:
		return grpcstatus.Error(codes.Unavailable, err.Error())
	}
	return err
}

func (l driverLink) NodeGetCapabilities(ctx context.Context, _ *csipb.NodeGetCapabilitiesRequest, _ ...grpc.CallOption) (*csipb.NodeGetCapabilitiesResponse, error) {
	reply := &csipb.NodeGetCapabilitiesResponse{}
	if l.w.storage.stages {
		reply.Capabilities = []*csipb.NodeServiceCapability{{Type: &csipb.NodeServiceCapability_Rpc{
			Rpc: &csipb.NodeServiceCapability_RPC{Type: csipb.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME},
		}}}
	}
	return reply, asStatus(l.send(ctx, call{}, func() error { return nil }))
}

// invoke puts a call through the faults. The driver takes its time, and then acts.
func (l driverLink) invoke(ctx context.Context, handle string, c driverCall, act func() error) error {
	w, s := l.w, l.w.storage
	if l.Dead() {
		return asStatus(errCrashed)
	}
	s.checkBackOff(c)
	err := asStatus(l.send(ctx, call{changes: true}, func() error {
		switch other := s.working[handle]; {
		case s.driverDown:
			return grpcstatus.Error(codes.Unavailable, "connection refused")
		case other != nil && other.awaitedBy == l.agent:
			w.broke(OneCallAtATime, "%v comes during %v", c, other.driverCall)
			fallthrough
		case other != nil:
			return grpcstatus.Error(codes.Aborted, "an operation is pending")
		case w.holds(driverRefuses):
			if c.method == publishCall && s.files[c.path] == nil {
				_ = s.files.create(c.path, nil) // which it leaves behind
			}
			return grpcstatus.Error(codes.Internal, "the storage system refuses")
		}
		op := &operation{c, l.agent}
		s.working[handle] = op
		work := func(length time.Duration) error {
			if w.Sleep(context.Background(), length) != nil || s.working[handle] != op { // a reboot ends it
				return grpcstatus.Error(codes.Unavailable, "connection lost")
			}
			delete(s.working, handle)
			err := act()
			w.note("csi", "%s of %s at %s: %v", c.method, handle, c.path, err)
			s.checkMounts()
			return err
		}
		if w.strikes(callAbandoned) {
			op.awaitedBy = nil
			w.Go(func() { _ = work(w.Between(time.Second, 20*time.Second)) })
			return errTimeout
		}
		return work(w.delay())
	}))
	if !l.Dead() {
		s.noteAnswer(c, err)
	}
	return err
}

func (l driverLink) NodeStageVolume(ctx context.Context, r *csipb.NodeStageVolumeRequest, _ ...grpc.CallOption) (*csipb.NodeStageVolumeResponse, error) {
	s := l.w.storage
	return &csipb.NodeStageVolumeResponse{}, l.invoke(ctx, r.VolumeId, driverCall{stageCall, r.StagingTargetPath}, func() error {
		l.w.effects++
		s.checkAttachment(r.VolumeId, r.PublishContext)
		if s.files[r.StagingTargetPath] == nil {
			return grpcstatus.Error(codes.InvalidArgument, "the staging path does not exist")
		}
		s.files[r.StagingTargetPath].mount, s.stagedAt[r.VolumeId] = r.VolumeId, r.StagingTargetPath
		s.forgetFailures(unstageCall, r.StagingTargetPath)
		return nil
	})
}

func (l driverLink) NodePublishVolume(ctx context.Context, r *csipb.NodePublishVolumeRequest, _ ...grpc.CallOption) (*csipb.NodePublishVolumeResponse, error) {
	s := l.w.storage
	return &csipb.NodePublishVolumeResponse{}, l.invoke(ctx, r.VolumeId, driverCall{publishCall, r.TargetPath}, func() error {
		if s.files.mountAt(r.TargetPath) != "" {
			return nil
		}
		l.w.effects++
		s.checkPublish(r)
		if err := s.files.create(r.TargetPath, nil); err != nil {
			return grpcstatus.Error(codes.InvalidArgument, "the target's parent does not exist")
		}
		s.files[r.TargetPath].mount = r.VolumeId
		return nil
	})
}

func (l driverLink) NodeUnpublishVolume(ctx context.Context, r *csipb.NodeUnpublishVolumeRequest, _ ...grpc.CallOption) (*csipb.NodeUnpublishVolumeResponse, error) {
	return &csipb.NodeUnpublishVolumeResponse{}, l.invoke(ctx, r.VolumeId, driverCall{unpublishCall, r.TargetPath}, func() error {
		l.w.effects++
		delete(l.w.storage.files, r.TargetPath)
		return nil
	})
}

func (l driverLink) NodeUnstageVolume(ctx context.Context, r *csipb.NodeUnstageVolumeRequest, _ ...grpc.CallOption) (*csipb.NodeUnstageVolumeResponse, error) {
	s := l.w.storage
	return &csipb.NodeUnstageVolumeResponse{}, l.invoke(ctx, r.VolumeId, driverCall{unstageCall, r.StagingTargetPath}, func() error {
		l.w.effects++
		if published := s.published(r.VolumeId); len(published) > 0 {
			l.w.broke(UnstageComesLast, "%s is unstaged while it is at %v", r.VolumeId, published)
		}
		if s.files[r.StagingTargetPath] != nil {
			s.files[r.StagingTargetPath].mount = ""
		}
		return nil
	})
}

// published lists a volume's mounts other than its staging.
func (s *storage) published(handle string) []string {
	return slices.DeleteFunc(s.files.mounts(handle), func(name string) bool { return name == s.stagedAt[handle] })
}

var onDriver = podspec.Dependency{Kind: podspec.OnCSIDriver, Name: driverName}

func (w *world) restartDriver() string {
	s := w.storage
	if !s.inPlay || s.driverDown {
		return nothing
	}
	s.driverDown = true
	s.wakeAgent()
	downtime := w.last(driverRestarts, 30*time.Second)
	w.After(downtime, func() {
		s.driverDown = false
		s.registration++
		w.changed("", onDriver)
		s.wakeAgent()
	})
	return "for " + downtime.String()
}

func (w *world) refuseCalls() string {
	if !w.storage.inPlay {
		return nothing
	}
	return "for " + w.last(driverRefuses, 40*time.Second).String()
}
