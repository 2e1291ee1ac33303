package podspec

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestIsExtended(t *testing.T) {
	for name, want := range map[string]bool{
		"example.com/gpu": true, "a/b": true,
		"cpu": false, "hugepages-2Mi": false, "kubernetes.io/batch-cpu": false, "deviceclass.resource.kubernetes.io/gpu": false,
		"requests.example.com/gpu": false, "example.com/g u": false, "a/b/c": false,
		strings.Repeat("a.", 124) + "com/gpu": false, // too long for a quota to name
	} {
		if got := IsExtended(v1.ResourceName(name)); got != want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
