package podspec

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func TestContainerHashIsUpstreams(t *testing.T) {
	for want, c := range map[string]v1.Container{
		"8e45cbd0": {Name: "test_container", Image: "foo/image:v1"},
		"e220f96":  {Name: "web", Image: "nginx:1.27", Command: []string{"only the name and the image count"}},
	} {
		if got := ContainerHash(&c); got != want {
			t.Errorf("%s: got %s, want %s", c.Name, got, want)
		}
	}
}

func TestClassAndEnvelope(t *testing.T) {
	const full = `resources: {requests: {cpu: 1, memory: 100}, limits: {cpu: 1, memory: 100}}`
	for _, c := range []struct {
		spec     string
		class    v1.PodQOSClass
		envelope Envelope
	}{
		{`{containers: [{}]}`, v1.PodQOSBestEffort, Envelope{}},
		{`{containers: [{resources: {requests: {cpu: 0, example.com/gpu: 1}}}]}`, v1.PodQOSBestEffort, Envelope{}},
		{`{containers: [{` + full + `}], overhead: {cpu: 10m, memory: 5}}`, v1.PodQOSGuaranteed, Envelope{1010, 1010, 105, 105}},
		{`{containers: [{` + full + `}], initContainers: [{}]}`, v1.PodQOSBurstable, Envelope{CPURequest: 1000, MemoryRequest: 100}},
		{`{containers: [{` + full + `}], initContainers: [{` + full + `}]}`, v1.PodQOSGuaranteed, Envelope{1000, 1000, 100, 100}},
		{`{containers: [{` + full + `}], initContainers: [{restartPolicy: Always, ` + full + `}]}`, v1.PodQOSGuaranteed, Envelope{2000, 2000, 200, 200}},
		{`{containers: [{` + full + `}], ephemeralContainers: [{}]}`, v1.PodQOSGuaranteed, Envelope{1000, 1000, 100, 100}},
		{`{containers: [{}, {}], ` + full + `}`, v1.PodQOSGuaranteed, Envelope{1000, 1000, 100, 100}},
	} {
		pod := &v1.Pod{}
		if err := yaml.UnmarshalStrict([]byte(c.spec), &pod.Spec); err != nil {
			t.Fatal(err)
		}
		if class, envelope := QOS(pod), EnvelopeOf(pod); class != c.class || envelope != c.envelope {
			t.Errorf("%s: got %s %+v, want %s %+v", c.spec, class, envelope, c.class, c.envelope)
		}
	}
}

func TestProtection(t *testing.T) {
	for text, want := range map[string]bool{
		`{}`: false,
		`{metadata: {annotations: {kubernetes.io/config.source: api}}, spec: {priority: 1999999999}}`: false,
		`{metadata: {annotations: {kubernetes.io/config.source: file}}, spec: {priority: -1}}`:        true,
		`{spec: {priority: 2000000000}}`:                       true,
		`{spec: {priorityClassName: system-cluster-critical}}`: true,
		`{spec: {priorityClassName: important}}`:               false,
	} {
		pod := &v1.Pod{}
		if err := yaml.UnmarshalStrict([]byte(text), pod); err != nil {
			t.Fatal(err)
		}
		if got := IsProtected(pod); got != want {
			t.Errorf("%s: got %t", text, got)
		}
	}
}

func TestAPodHasStartedOnceAnyContainerWasCreated(t *testing.T) {
	waiting, created := []v1.ContainerStatus{{Name: "a"}}, []v1.ContainerStatus{{Name: "a"}, {Name: "b", ContainerID: "containerd://1"}}
	for name, c := range map[string]struct {
		status v1.PodStatus
		want   bool
	}{
		"no status":         {},
		"all waiting":       {status: v1.PodStatus{InitContainerStatuses: waiting, ContainerStatuses: waiting}},
		"an init container": {v1.PodStatus{InitContainerStatuses: created, ContainerStatuses: waiting}, true},
		"a main container":  {v1.PodStatus{ContainerStatuses: created}, true},
	} {
		if got := HasStarted(&v1.Pod{Status: c.status}); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
