package pki

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/kube/kubetest"
)

func TestAPanicInARequestFailsOnlyItsPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		server.Refuse(func(kubetest.Call) error { panic("a bug") })
		c := NewCertificates(server.Client(), "node", nil, func(types.UID) {})
		defer c.Close()
		pod := &v1.Pod{Spec: v1.PodSpec{ServiceAccountName: "default"}}
		pod.Namespace = "ns"
		if _, _, err := c.Credential(t.Context(), pod, "v", 0, &v1.PodCertificateProjection{}); !strings.Contains(fmt.Sprint(err), "a bug") {
			t.Errorf("got %v", err)
		}
	})
}
