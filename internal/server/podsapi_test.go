package server

import (
	"net"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	podsapi "k8s.io/kubelet/pkg/apis/pods/v1alpha1"

	"cleat/internal/base/metrics/metricstest"
	"cleat/internal/pod/plan"
)

func TestPodsAPI(t *testing.T) {
	var complete atomic.Bool
	pods, server := &onePod{view: staticPod(plan.Running), changed: make(chan struct{})}, grpc.NewServer(grpc.WaitForHandlers(true))
	PodsAPI(pods, complete.Load)(server)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	conn := must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()
	client := podsapi.NewPodsClient(conn)

	calls, lists := metricstest.Growth("kubelet_pod_requests_total"), metricstest.Growth("kubelet_pod_requests_list_total")
	if _, err := client.ListPods(t.Context(), &podsapi.ListPodsRequest{}); status.Code(err) != codes.FailedPrecondition {
		t.Errorf("before all sources have answered: %v", err)
	}
	complete.Store(true)
	listed := must(client.ListPods(t.Context(), &podsapi.ListPodsRequest{})).GetPods()
	if got := must(client.GetPod(t.Context(), &podsapi.GetPodRequest{PodUID: "own"})).GetPod(); len(listed) != 1 || string(listed[0]) != string(got) {
		t.Errorf("listed %q, got %q", listed, got)
	}
	if calls() != 3 || lists() != 2 {
		t.Errorf("counted %v calls and %v lists", calls(), lists())
	}

	watch := must(client.WatchPods(t.Context(), &podsapi.WatchPodsRequest{}))
	next := func(wants ...string) {
		t.Helper()
		for _, want := range wants {
			event, pod := must(watch.Recv()), &v1.Pod{}
			if err := pod.Unmarshal(event.GetPod()); err != nil || event.GetType().String()+" "+string(pod.UID) != want {
				t.Fatalf("got %s %s, %v; want %s", event.GetType(), pod.UID, err, want)
			}
		}
	}
	next("ADDED own", "INITIAL_SYNC_COMPLETE ")
	modified, successor := staticPod(plan.Running), staticPod(plan.Running)
	modified.Pod.Status.Phase, successor.Pod.UID = v1.PodFailed, "next"
	pods.set(modified)
	next("MODIFIED own")
	pods.set(successor)
	next("DELETED own", "ADDED next")
}
