package cri

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/base/metrics/metricstest"
)

type withoutRuntimeConfig struct {
	runtimeapi.RuntimeServiceClient
}

func (withoutRuntimeConfig) RuntimeConfig(context.Context, *runtimeapi.RuntimeConfigRequest, ...grpc.CallOption) (*runtimeapi.RuntimeConfigResponse, error) {
	return nil, status.Error(codes.Unimplemented, "unknown method")
}

func TestARuntimeThatNamesNoDriverIsLosingSupport(t *testing.T) {
	metrics.RuntimeLosingSupport.Reset()
	flagged := metricstest.Growth("kubelet_cri_losing_support")
	if driver, err := CgroupDriver(t.Context(), withoutRuntimeConfig{}, "systemd"); err != nil || driver != "systemd" || flagged() != 1 {
		t.Errorf("got %q, %v; the metric is %v", driver, err, flagged())
	}
}
