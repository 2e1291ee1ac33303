package podresources

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"cleat/internal/base/metrics/metricstest"
	"cleat/internal/plugin"
	"cleat/internal/pod/podview/podtest"
)

func TestCallsAreCountedAndATightLoopIsRefused(t *testing.T) {
	s := server{pods: &podtest.Pods{}, limit: plugin.NewLimit()}
	counted := metricstest.Growth("kubelet_pod_resources_endpoint_requests_list")
	const calls = 1000
	var served float64
	for range calls {
		if _, err := s.List(t.Context(), nil); err == nil {
			served++
		} else if status.Code(err) != codes.ResourceExhausted {
			t.Fatal(err)
		}
	}
	if served < 10 || served == calls || counted() != served {
		t.Errorf("of %d calls, %v were served and %v counted", calls, served, counted())
	}
}
