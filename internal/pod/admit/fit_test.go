package admit

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"
)

func TestFit(t *testing.T) {
	claim := func(container string) Claim {
		return ClaimOf(decode[v1.Pod](t, "spec: {containers: [{"+container+"}]}"))
	}
	var used Usage
	used.Add(claim("resources: {requests: {cpu: 1500m, a.b/gpu: 1}}, ports: [{hostPort: 80}, {hostPort: 81, hostIP: 10.0.0.1}]"))
	allocatable := *decode[v1.ResourceList](t, "{pods: 2, cpu: 2, memory: 1Gi, a.b/gpu: 1}")
	for container, want := range map[string]string{
		"resources: {requests: {cpu: 500m, a.b/licence: 9}}": "fits",
		"resources: {requests: {cpu: 501m, memory: 2Gi}}":    "OutOfcpu Pod was rejected: Node didn't have enough resource: cpu, requested: 501, used: 1500, capacity: 2000",
		"resources: {requests: {cpu: 1e30}}":                 "OutOfcpu",
		"resources: {requests: {memory: 1e30}}":              "OutOfmemory",
		"resources: {requests: {a.b/gpu: 1}}":                "OutOfa.b/gpu",
		"resources: {requests: {hugepages-2Mi: 2Mi}}":        "OutOfhugepages-2Mi",
		"ports: [{hostPort: 80, protocol: UDP}]":             "fits",
		"ports: [{hostPort: 81, hostIP: 10.0.0.2}]":          "fits",
		"ports: [{hostPort: 80, hostIP: 10.0.0.2}]":          ReasonPorts,
		"ports: [{hostPort: 81, hostIP: 10.0.0.1}]":          ReasonPorts,
		"ports: [{hostPort: 81}]":                            ReasonPorts,
	} {
		got := "fits"
		if verdict := Fit(claim(container), &used, allocatable); verdict != nil {
			got = verdict.Reason + " " + verdict.Verdict().Message
		}
		if !strings.HasPrefix(got, want) {
			t.Errorf("%s: got %s, want %s", container, got, want)
		}
	}
	used.Add(Claim{})
	if verdict := Fit(Claim{}, &used, allocatable); verdict == nil || verdict.Reason != "OutOfpods" {
		t.Errorf("a third pod got %v", verdict)
	}
	if requested := used.Requested(); requested.Pods().Value() != 2 || requested.Cpu().String() != "1500m" {
		t.Errorf("got %v", requested)
	}
}

func TestWhatADriverSuppliesIsNotCounted(t *testing.T) {
	const spec = "spec: {containers: [{name: c, resources: {requests: {a.b/gpu: 1}}}]}"
	allocatable := *decode[v1.ResourceList](t, "{pods: 1, a.b/gpu: 0}")
	for status, fits := range map[string]bool{
		"{}": false, "{extendedResourceClaimStatus: {requestMappings: [{containerName: c, resourceName: a.b/gpu}]}}": true,
	} {
		if got := Fit(ClaimOf(decode[v1.Pod](t, "{"+spec+", status: "+status+"}")), &Usage{}, allocatable); (got == nil) != fits {
			t.Errorf("%s: got %v", status, got)
		}
	}
}

func sized(cpu, memory int64) Claim {
	return Claim{Requests: v1.ResourceList{
		v1.ResourceCPU: *resource.NewQuantity(cpu, resource.DecimalSI), v1.ResourceMemory: *resource.NewQuantity(memory, resource.BinarySI),
	}}
}

func TestOneLargeVictimIsBetterThanTwoSmall(t *testing.T) {
	var used Usage
	var candidates []Candidate
	for _, cpu := range []int64{1, 2, 3, 4} {
		used.Add(sized(cpu, 0))
		candidates = append(candidates, Candidate{UID: types.UID(fmt.Sprint(cpu)), Claim: sized(cpu, 0)})
	}
	if got, _ := Victims(sized(3, 0), &used, used.Requested(), candidates); !slices.Equal(got, []types.UID{"3"}) {
		t.Errorf("got %v", got)
	}
}

func TestAmongEqualPrioritiesTheLowerClassGoes(t *testing.T) {
	var used Usage
	var candidates []Candidate
	for class, cpu := range map[v1.PodQOSClass]int64{v1.PodQOSBestEffort: 0, v1.PodQOSBurstable: 2, v1.PodQOSGuaranteed: 3} {
		used.Add(sized(cpu, 0))
		candidates = append(candidates, Candidate{UID: types.UID(class), Claim: sized(cpu, 0), QOS: class})
	}
	allocatable := used.Requested()
	allocatable[v1.ResourcePods] = resource.MustParse("9")
	for cpu, want := range map[int64]string{2: "[Burstable]", 3: "[Guaranteed]", 5: "[Guaranteed Burstable]"} {
		if got, _ := Victims(sized(cpu, 0), &used, allocatable, candidates); fmt.Sprint(got) != want {
			t.Errorf("for %d CPUs: got %v, want %s", cpu, got, want)
		}
	}
}

func TestVictims(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := func() Claim {
			return sized(rapid.Int64Range(0, 9).Draw(t, "cpu"), rapid.Int64Range(0, 9).Draw(t, "memory"))
		}
		var used Usage
		candidates := make([]Candidate, rapid.IntRange(0, 8).Draw(t, "pods"))
		for i := range candidates {
			candidates[i] = Candidate{UID: types.UID(fmt.Sprint(i)), Claim: size(), Priority: rapid.Int32Range(0, 2).Draw(t, "priority")}
			used.Add(candidates[i].Claim)
		}
		claim, allocatable := size(), used.Requested()
		fitsWithout := func(gone func(Candidate) bool) bool {
			left := used.Clone()
			for _, c := range candidates {
				if gone(c) {
					left.Remove(c.Claim)
				}
			}
			return Fit(claim, left, allocatable) == nil
		}

		victims, enough := Victims(claim, &used, allocatable, candidates)
		if enough != fitsWithout(func(Candidate) bool { return true }) || !enough && victims != nil {
			t.Fatalf("got %v, %v", victims, enough)
		}
		if enough && !fitsWithout(func(c Candidate) bool { return slices.Contains(victims, c.UID) }) {
			t.Fatalf("%v do not make room", victims)
		}
		for _, victim := range candidates {
			if !slices.Contains(victims, victim.UID) {
				continue
			}
			if fitsWithout(func(c Candidate) bool { return slices.Contains(victims, c.UID) && c.UID != victim.UID }) {
				t.Fatalf("%s could be spared", victim.UID)
			}
			if fitsWithout(func(c Candidate) bool { return c.Priority < victim.Priority }) {
				t.Fatalf("lesser pods could stand in for %s", victim.UID)
			}
		}
		if again, _ := Victims(claim, &used, allocatable, rapid.Permutation(candidates).Draw(t, "order")); !slices.Equal(again, victims) {
			t.Fatalf("got %v, then %v", victims, again)
		}
	})
}
