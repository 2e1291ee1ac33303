package deviceplugin

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

func TestDevicesWhosePluginDoesNotReturn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := NewRegistry("", map[string][]string{"a.b/gpu": {"1", "0"}}, func() {})
		for _, step := range []struct {
			after time.Duration
			want  string
		}{{returnTime - 1, "1 2 2 Healthy"}, {1, "1 2 0 Unknown"}, {forgetTime, "0 0 0 Unknown"}} {
			time.Sleep(step.after)
			synctest.Wait()
			capacity, allocatable := r.Offers().Totals()
			got := fmt.Sprint(len(capacity), capacity.Name("a.b/gpu", "").Value(), allocatable.Name("a.b/gpu", "").Value(), " ", r.Offers()["a.b/gpu"].Health("0"))
			if got != step.want {
				t.Errorf("got %s, want %s", got, step.want)
			}
		}
	})
}

func TestBadRegistrationsAreRefused(t *testing.T) {
	server := &registrar{registry: NewRegistry(t.TempDir(), nil, nil), agent: t.Context()}
	for want, request := range map[string]*api.RegisterRequest{
		"must be a socket in": {Version: api.Version, ResourceName: "a.b/gpu", Endpoint: "../other.sock"},
		"does not speak":      {Version: "v0", ResourceName: "a.b/gpu", Endpoint: "s"},
		`"cpu" is not`:        {Version: api.Version, ResourceName: "cpu", Endpoint: "s"},
		`io/gpu" is not`:      {Version: api.Version, ResourceName: "kubernetes.io/gpu", Endpoint: "s"},
		`/g u" is not`:        {Version: api.Version, ResourceName: "a.b/g u", Endpoint: "s"},
	} {
		if _, err := server.Register(t.Context(), request); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
