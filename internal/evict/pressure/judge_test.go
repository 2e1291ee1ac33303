package pressure

import (
	"maps"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"pgregory.net/rapid"

	"cleat/internal/pod/podview/podtest"
)

func TestAHogCannotOutrunTheSampler(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const threshold = 100 << 20
		free := rapid.Int64Range(threshold, 1<<40).Draw(t, "free")
		perSecond := rapid.Float64Range(1<<28, memory.perSecond).Draw(t, "perSecond")
		j := NewJudge([]Threshold{{Signal: MemoryAvailable, Below: Amount{Number: threshold}, Hard: true}}, time.Minute)
		var elapsed time.Duration
		for {
			level := Level{Available: free - int64(elapsed.Seconds()*perSecond)}
			wait := j.Observe(time.Unix(1, 0).Add(elapsed), map[Signal]Level{MemoryAvailable: level})
			if _, acting := j.Urgent(false); acting {
				break
			}
			elapsed += wait
		}
		if late := elapsed.Seconds() - float64(free-threshold)/perSecond; late < 0 || late > 0.101 {
			t.Fatalf("noticed %.3f s after the crossing", late)
		}
	})
}

func TestAnUnknownSignalEvictsNothing(t *testing.T) {
	j := NewJudge([]Threshold{{Signal: ImageFSAvailable, Below: Amount{Number: 1}, Hard: true}}, time.Minute)
	wait := j.Observe(time.Unix(1, 0), nil)
	if _, acting := j.Urgent(true); acting || len(j.Conditions()) > 0 || wait != slowestSample {
		t.Errorf("acting %v, pressure %v, wait %v", acting, j.Conditions(), wait)
	}
}

func TestRank(t *testing.T) {
	pod := func(name string, priority int32, use, request int64) Candidate {
		return Candidate{Pod: podtest.Active(name, priority).Pod, Use: Use{Total: use}, Request: request}
	}
	for signal, test := range map[Signal]struct {
		pods []Candidate
		want string
	}{
		MemoryAvailable: {
			[]Candidate{pod("within", -5, 90, 90), pod("important", 9, 99, 1), pod("big", 0, 50, 45), pod("greedy", 0, 20, 1)},
			"greedy big important within",
		},
		NodeFSAvailable: {
			[]Candidate{pod("within", -5, 90, 90), pod("important", 9, 99, 1), pod("big", 0, 50, 45), pod("greedy", 0, 20, 1)},
			"greedy big important within",
		},
		NodeFSInodesFree: {[]Candidate{pod("important", 9, 99, 0), pod("few", 0, 1, 0), pod("many", 0, 5, 0)}, "many few important"},
		PIDAvailable:     {[]Candidate{pod("important", 9, 99, 0), pod("few", 0, 1, 0), pod("many", 0, 5, 0), pod("low", -1, 0, 0)}, "low many few important"},
	} {
		Rank(test.pods, signal)
		var names []string
		for _, c := range test.pods {
			names = append(names, c.Pod.Name)
		}
		if got := strings.Join(names, " "); got != test.want {
			t.Errorf("%s: %s, want %s", signal, got, test.want)
		}
	}
}

func TestTheVerdictSaysWhy(t *testing.T) {
	c := Candidate{Pod: podtest.Active("a", 0).Pod, Use: Use{Containers: map[string]int64{"main": 1 << 30}}}
	g := Gauge{Threshold: Threshold{Signal: MemoryAvailable, Below: Amount{Number: 100 << 20}}, Level: Level{Available: 1 << 20}}
	const want = "The node was low on resource: memory. Threshold quantity: 100Mi, available: 1Mi. " +
		"Container main was using 1Gi, request is 0, has larger consumption of memory. "
	if got := c.Verdict(g, -1); got.Message != want || got.Grace != nil || !got.Disruption {
		t.Errorf("got %+v", got)
	}
	annotations := map[string]string{"starved_resource": "memory", "offending_containers": "main", "offending_containers_usage": "1Gi"}
	if got := c.Verdict(g, -1).Annotations; !maps.Equal(got, annotations) {
		t.Errorf("annotations: %v", got)
	}
}

func TestWhomTheVerdictBlames(t *testing.T) {
	asks := v1.ResourceRequirements{Requests: v1.ResourceList{v1.ResourceMemory: resource.MustParse("10")}}
	for name, test := range map[string]struct {
		signal Signal
		own    *v1.ResourceRequirements
		uses   map[string]int64
		want   string
	}{
		"nobody":          {MemoryAvailable, nil, map[string]int64{"main": 10}, ""},
		"init container":  {MemoryAvailable, nil, map[string]int64{"init": 11}, "Container init was using 11, request is 10, has larger consumption of memory. "},
		"the pod itself":  {MemoryAvailable, &asks, nil, "Pod a was using 20, request is 10, has larger consumption of memory. "},
		"not requestable": {PIDAvailable, &asks, map[string]int64{"main": 11}, ""},
	} {
		pod := podtest.Active("a", 0).Pod
		pod.Spec = v1.PodSpec{
			Resources: test.own, InitContainers: []v1.Container{{Name: "init", Resources: asks}}, Containers: []v1.Container{{Name: "main", Resources: asks}},
		}
		verdict := Candidate{Pod: pod, Use: Use{Total: 20, Containers: test.uses}}.Verdict(Gauge{Threshold: Threshold{Signal: test.signal}}, -1)
		if _, got, _ := strings.Cut(verdict.Message, "available: 0. "); got != test.want {
			t.Errorf("%s: %q", name, verdict.Message)
		}
	}
}

func TestWhatCountsAgainstALimit(t *testing.T) {
	limits := v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceEphemeralStorage: resource.MustParse("10")}}
	pod := &v1.Pod{Spec: v1.PodSpec{
		InitContainers: []v1.Container{{Name: "init", Resources: limits}, {Name: "sidecar", Resources: limits, RestartPolicy: new(v1.ContainerRestartPolicyAlways)}},
		Containers:     []v1.Container{{Name: "main", Resources: limits}},
	}}
	layer := func(n int64) ContainerStorage { return ContainerStorage{Layer: Size{Bytes: n}} }
	type uses = map[string]ContainerStorage
	for name, test := range map[string]struct {
		storage Storage
		want    string
	}{
		"a sidecar has its own limit":        {Storage{Containers: uses{"sidecar": layer(11)}}, "ephemeralcontainerfs.limit"},
		"an init container has the pod's":    {Storage{Containers: uses{"init": layer(20)}}, ""},
		"and no more":                        {Storage{Containers: uses{"init": layer(21)}}, "ephemeralpodfs.limit"},
		"what has ended counts for nothing":  {Storage{Containers: uses{"main": {Layer: Size{Bytes: 21}, Logs: Size{Bytes: 21}, Ended: true}}}, ""},
		"a layer on a disk of its own":       {Storage{Containers: uses{"main": layer(20)}, LayersApart: true}, ""},
		"counts for the pod all the same":    {Storage{Containers: uses{"main": layer(21)}, LayersApart: true}, "ephemeralpodfs.limit"},
		"and logs still count for their own": {Storage{Containers: uses{"main": {Logs: Size{Bytes: 11}}}, LayersApart: true}, "ephemeralcontainerfs.limit"},
	} {
		if got, _ := Excess(pod, test.storage); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestExcess(t *testing.T) {
	ten := resource.MustParse("10")
	limits := v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceEphemeralStorage: ten}}
	pod := &v1.Pod{Spec: v1.PodSpec{
		Containers: []v1.Container{{Name: "a", Resources: limits}, {Name: "b", Resources: limits}},
		Volumes:    []v1.Volume{{Name: "scratch", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: &ten}}}},
	}}
	size := func(n int64) Size { return Size{Bytes: n} }
	for want, storage := range map[string]Storage{
		"":                            {Volumes: map[string]Size{"scratch": size(10)}, Other: size(10)},
		`"scratch" exceeds the limit`: {Volumes: map[string]Size{"scratch": size(11)}},
		"nested more than":            {TooDeep: []string{"scratch"}},
		"total limit of containers":   {Other: size(21)},
		"Container b exceeded":        {Containers: map[string]ContainerStorage{"b": {Layer: size(6), Logs: size(5)}}},
	} {
		got := ""
		if _, verdict := Excess(pod, storage); verdict != nil {
			got = verdict.Message
		}
		if !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
