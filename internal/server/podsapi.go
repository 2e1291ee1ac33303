package server

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"cleat/internal/base/metrics"
	"cleat/internal/plugin"
	"cleat/internal/pod/podview"
)

// podsService lets programs on the node follow its pods without the API server.
type podsService struct {
	podsapi.UnimplementedPodsServer
	pods     podview.Lister
	complete func() bool
	limit    plugin.Limit
}

// PodsAPI returns what registers the gRPC Pods API. It refuses calls until complete says that no pod is missing,
// since a client may act on a pod's absence.
func PodsAPI(pods podview.Lister, complete func() bool) func(grpc.ServiceRegistrar) {
	service := &podsService{pods: pods, complete: complete, limit: plugin.NewLimit()}
	return func(server grpc.ServiceRegistrar) { podsapi.RegisterPodsServer(server, service) }
}

func (s *podsService) admit() error {
	if err := s.limit.Admit(); err != nil {
		return err
	}
	if !s.complete() {
		return status.Error(codes.FailedPrecondition, "not every source of pods has answered yet")
	}
	return nil
}

func countPodsCall(calls *prometheus.CounterVec, err error) {
	code := status.Code(err).String()
	metrics.PodsAPICalls.WithLabelValues("v1alpha1", code).Inc()
	calls.WithLabelValues("v1alpha1", code).Inc()
}

func (s *podsService) ListPods(context.Context, *podsapi.ListPodsRequest) (_ *podsapi.ListPodsResponse, err error) {
	defer func() { countPodsCall(metrics.PodsAPILists, err) }()
	if err := s.admit(); err != nil {
		return nil, err
	}
	reply := &podsapi.ListPodsResponse{}
	for _, view := range realPods(s.pods) {
		encoded, err := view.Pod.Marshal()
		if err != nil {
			return nil, err
		}
		reply.Pods = append(reply.Pods, encoded)
	}
	return reply, nil
}

func (s *podsService) GetPod(_ context.Context, request *podsapi.GetPodRequest) (_ *podsapi.GetPodResponse, err error) {
	defer func() { countPodsCall(metrics.PodsAPIGets, err) }()
	if err := s.admit(); err != nil {
		return nil, err
	}
	view := s.pods.ByUID(types.UID(request.GetPodUID()))
	if view == nil {
		return nil, status.Errorf(codes.NotFound, "pod with UID %q not found", request.GetPodUID())
	}
	encoded, err := view.Pod.Marshal()
	return &podsapi.GetPodResponse{Pod: encoded}, err
}

// WatchPods sends differences between snapshots, so a slow client skips states rather than fall behind.
func (s *podsService) WatchPods(_ *podsapi.WatchPodsRequest, stream podsapi.Pods_WatchPodsServer) (err error) {
	defer func() { countPodsCall(metrics.PodsAPIWatches, err) }()
	if err := s.admit(); err != nil {
		return err
	}
	var sent map[types.UID]*v1.Pod
	for {
		changed := s.pods.Changed()
		events, present, err := differences(sent, realPods(s.pods))
		if err != nil {
			return err
		}
		if sent == nil {
			events = append(events, &podsapi.WatchPodsEvent{Type: podsapi.EventType_INITIAL_SYNC_COMPLETE})
		}
		for _, event := range events {
			if err := stream.Send(event); err != nil {
				return err
			}
		}
		sent = present
		select {
		case <-changed:
			time.Sleep(watchPause)
		case <-stream.Context().Done():
			return stream.Context().Err()
		}
	}
}

// differences puts deletions first, since a new pod may have an old one's name.
func differences(sent map[types.UID]*v1.Pod, views []*podview.Pod) (events []*podsapi.WatchPodsEvent, present map[types.UID]*v1.Pod, err error) {
	add := func(kind podsapi.EventType, pod *v1.Pod) {
		encoded, encodeErr := pod.Marshal()
		events, err = append(events, &podsapi.WatchPodsEvent{Type: kind, Pod: encoded}), errors.Join(err, encodeErr)
	}
	present = make(map[types.UID]*v1.Pod, len(views))
	for _, view := range views {
		present[view.Pod.UID] = view.Pod
	}
	for uid, pod := range sent {
		if present[uid] == nil {
			add(podsapi.EventType_DELETED, pod)
		}
	}
	for _, view := range views {
		switch before := sent[view.Pod.UID]; {
		case before == nil:
			add(podsapi.EventType_ADDED, view.Pod)
		case before != view.Pod && !equality.Semantic.DeepEqual(before, view.Pod):
			add(podsapi.EventType_MODIFIED, view.Pod)
		}
	}
	return events, present, err
}
