package deviceplugin

import (
	"strings"
	"testing"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

func TestBadRegistrationsAreRefused(t *testing.T) {
	server := &registrar{dir: t.TempDir(), agent: t.Context()}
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
