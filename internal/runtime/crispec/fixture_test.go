package crispec

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"

	"cleat/internal/base/paths"
	"cleat/internal/pod/podspec"
)

func testNode() *NodeSettings {
	memory := resource.MustParse("1000Mi")
	return &NodeSettings{
		Layout:        paths.Layout{Root: "/root", PodLogs: "/logs"},
		IPs:           []string{"192.0.2.1", "2001:db8::1"},
		ClusterDNS:    []string{"10.96.0.10"},
		ClusterDomain: "cluster.local",
		Capacity:      v1.ResourceList{"memory": memory},
		Allocatable:   v1.ResourceList{"memory": memory, "cpu": resource.MustParse("4")},
		CPUPeriod:     DefaultCPUPeriod,
		Runtime: &runtimeapi.StatusResponse{
			Features: &runtimeapi.RuntimeFeatures{SupplementalGroupsPolicy: true},
			RuntimeHandlers: []*runtimeapi.RuntimeHandler{
				{Features: &runtimeapi.RuntimeHandlerFeatures{UserNamespaces: true, RecursiveReadOnlyMounts: true}},
				{Name: "plain"},
			},
		},
	}
}

// testPod is shop/web with the spec given in YAML's flow style, without the outer braces.
func testPod(t *testing.T, spec string) Pod {
	t.Helper()
	pod := &v1.Pod{}
	if err := yaml.UnmarshalStrict([]byte("{metadata: {name: web, namespace: shop, uid: u1}, spec: {"+spec+"}}"), pod); err != nil {
		t.Fatal(err)
	}
	if len(pod.Spec.Containers) == 0 {
		pod.Spec.Containers = []v1.Container{{Name: "app"}}
	}
	return Pod{Pod: pod, IPs: []string{"10.0.0.5", "fd00::5"}}
}

// firstContainer builds the pod's first container, with each volume at /volumes/<name>.
func firstContainer(node *NodeSettings, pod Pod, instance Instance, facts ContainerFacts) (*runtimeapi.ContainerConfig, error) {
	instance.Container = &pod.Spec.Containers[0]
	for _, mount := range instance.Container.VolumeMounts {
		facts.Volumes = append(facts.Volumes, VolumeSource{HostPath: "/volumes/" + mount.Name})
	}
	return Container(node, pod, instance, facts)
}

// hasFields compares the top-level fields that want names, in flow style. Null stands for a field left at its zero.
func hasFields[T any](t *testing.T, value T, want string) {
	t.Helper()
	var got, wanted map[string]any
	text, err := json.Marshal(value)
	if err := errors.Join(err, json.Unmarshal(text, &got), yaml.Unmarshal([]byte("{"+want+"}"), &wanted)); err != nil {
		t.Fatal(err)
	}
	for key, field := range wanted {
		if !reflect.DeepEqual(got[key], field) {
			t.Errorf("%s is %v, want %v", key, got[key], field)
		}
	}
}

// failsAsWanted reports whether the case is over: it wanted a problem, which it writes as "!text", or got one.
func failsAsWanted(t *testing.T, err error, want string) bool {
	t.Helper()
	text, wantsProblem := strings.CutPrefix(want, "!")
	problem, isProblem := errors.AsType[*podspec.Problem](err)
	if wantsProblem && (!isProblem || !strings.Contains(problem.Message, text)) || !wantsProblem && err != nil {
		t.Errorf("got error %v, want %s", err, want)
	}
	return wantsProblem || err != nil
}
