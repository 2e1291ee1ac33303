package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/cpuset"
	"pgregory.net/rapid"

	"cleat/internal/host/machine"
	"cleat/internal/pod/podspec"
)

// These tests use plain files. The cluster tests and the test machine use real cgroups, of both versions.

type files = map[string]string

func plainTree(t testing.TB, v2 bool, content files) *hierarchy {
	t.Helper()
	h := &hierarchy{root: t.TempDir(), v2: v2, controllers: []string{"cpu", "memory", "pids", "hugetlb"}, trees: []string{""}}
	if !v2 {
		h.trees = h.controllers
	}
	for name, text := range content {
		path := filepath.Join(h.root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return h
}

func manager(h *hierarchy, driver string, edit func(*Options)) *Manager {
	options := Options{
		CgroupsPerQOS: true, EnforceNodeAllocatable: []string{"pods"}, PodPidsLimit: -1,
		CPUCFSQuota: true, CPUCFSQuotaPeriod: 100 * time.Millisecond, MemoryQoS: true,
	}
	if edit != nil {
		edit(&options)
	}
	return newManager(options, &machine.Info{HugePages: map[int64]int64{2 << 20: 8 << 20}}, h, driver)
}

func podOf(class v1.PodQOSClass, uid types.UID) *v1.Pod {
	pod := &v1.Pod{Status: v1.PodStatus{QOSClass: class}, Spec: v1.PodSpec{Containers: []v1.Container{{}}}}
	pod.UID = uid
	return pod
}

func TestPodsAreWhereUpstreamPutsThem(t *testing.T) {
	tests := []struct {
		driver, root string
		class        v1.PodQOSClass
		want         string
	}{
		{"cgroupfs", "", v1.PodQOSGuaranteed, "/kubepods/poda-b"},
		{"cgroupfs", "/k8s", v1.PodQOSBestEffort, "/k8s/kubepods/besteffort/poda-b"},
		{"systemd", "/", v1.PodQOSGuaranteed, "/kubepods.slice/kubepods-poda_b.slice"},
		{"systemd", "", v1.PodQOSBurstable, "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_b.slice"},
		{"systemd", "/kubelet", v1.PodQOSGuaranteed, "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-poda_b.slice"},
	}
	for _, test := range tests {
		h := plainTree(t, true, files{test.want + "/cgroup.procs": ""})
		m := manager(h, test.driver, func(c *Options) { c.CgroupRoot = test.root })
		if got := m.Parent(podOf(test.class, "a-b")); got != test.want {
			t.Errorf("Parent = %s, want %s", got, test.want)
		}
		if got, err := m.Pods(); err != nil || !slices.Equal(got, []types.UID{"a-b"}) {
			t.Errorf("with %s, Pods = %v, %v", test.want, got, err)
		}
	}
}

func TestDaemonsArePlacedAsFarAsTheyCanBe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := plainTree(t, true, files{"cgroup.procs": "", "cgroup.subtree_control": "", "cgroup.controllers": "", "system/cgroup.procs": "", "file": ""})
		m := manager(h, "cgroupfs", func(o *Options) { o.CgroupsPerQOS, o.KubeletCgroups, o.SystemCgroups = false, "/file/agent", "/system" })
		if err := m.build(t.Context()); err != nil {
			t.Fatalf("with a kubeletCgroups that cannot be made: %v", err)
		}
		if err := os.WriteFile(filepath.Join(h.root, "cgroup.procs"), fmt.Append(nil, os.Getpid()), 0o600); err != nil {
			t.Fatal(err)
		}
		time.Sleep(61 * time.Second)
		if moved, err := m.Group("/system").Processes(); !slices.Equal(moved, []int{os.Getpid()}) {
			t.Errorf("a process that came later: got %v, %v", moved, err)
		}
	})
}

func TestAUIDCannotNameAnotherGroup(t *testing.T) {
	m := manager(plainTree(t, true, nil), "systemd", nil)
	for _, uid := range []types.UID{"", "x/../../system.slice", "a_b", "a\nb"} {
		for _, err := range []error{m.SetPod(t.Context(), podOf(v1.PodQOSGuaranteed, uid), podspec.Envelope{}), m.RemovePod(t.Context(), uid)} {
			if err == nil || !strings.Contains(err.Error(), "cannot be part of") {
				t.Errorf("%q: %v", uid, err)
			}
		}
	}
}

func TestPodLimitsInFiles(t *testing.T) {
	sized := podspec.Envelope{CPURequest: 1000, CPULimit: 1505, MemoryRequest: 1 << 20, MemoryLimit: 3 << 20}
	tests := map[string]struct {
		v1       bool
		driver   string
		class    v1.PodQOSClass
		edit     func(*Options)
		envelope podspec.Envelope
		want     files
	}{
		"v2": {envelope: sized, edit: func(c *Options) { c.PodPidsLimit = 9 }, want: files{
			"cpu.weight": "39", "cpu.max": "150500 100000", "memory.max": "3145728", "pids.max": "9", "hugetlb.2MB.max": "4194304",
			"hugetlb.2MB.rsvd.max": "4194304",
		}},
		"v1": {v1: true, envelope: sized, want: files{
			"cpu/cpu.shares": "1024", "cpu/cpu.cfs_quota_us": "150500", "cpu/cpu.cfs_period_us": "100000", "pids/pids.max": "max",
			"memory/memory.limit_in_bytes": "3145728", "hugetlb/hugetlb.2MB.limit_in_bytes": "4194304",
		}},
		"v2 lifts limits":       {want: files{"cpu.weight": "1", "cpu.max": "max 100000", "memory.max": "max"}},
		"v1 lifts limits":       {v1: true, want: files{"cpu/cpu.cfs_period_us": "100000", "cpu/cpu.cfs_quota_us": "-1", "memory/memory.limit_in_bytes": "-1"}},
		"systemd rounds quotas": {driver: "systemd", envelope: sized, want: files{"cpu.max": "151000 100000"}},
		"quotas off":            {envelope: sized, edit: func(c *Options) { c.CPUCFSQuota = false }, want: files{"cpu.max": "max 100000"}},
		"own cores": {
			class: v1.PodQOSGuaranteed, envelope: sized, edit: func(c *Options) { c.StaticCPUPolicy = true },
			want: files{"cpu.max": "max 100000"},
		},
		"protected memory": {
			class: v1.PodQOSGuaranteed, envelope: sized, want: files{"memory.min": "1048576"},
			edit: func(c *Options) { c.MemoryReservationPolicy = v1beta1.TieredReservationMemoryReservationPolicy },
		},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			blank := files{}
			for name := range test.want {
				blank[name] = ""
			}
			m, pod := manager(plainTree(t, !test.v1, blank), test.driver, test.edit), podOf(test.class, "a")
			pod.Spec.Containers[0].Resources.Requests = v1.ResourceList{"cpu": resource.MustParse("1"), "hugepages-2Mi": resource.MustParse("4Mi")}
			_ = m.Group("/").set(m.podLimits(pod, test.envelope), false) // fails on the files that this case leaves out
			for name, want := range test.want {
				if got, _ := readFile(filepath.Join(m.h.root, name)); got != want {
					t.Errorf("%s = %q, want %q", name, got, want)
				}
			}
		})
	}
}

func TestALimitBelowUseIsRefused(t *testing.T) {
	g := Group{h: plainTree(t, true, files{"memory.max": "1000\n", "memory.current": "900\n", "memory.stat": "inactive_file 400\n"}), path: "/"}
	for wanted, fits := range map[int64]bool{0: true, 2000: true, 1000: true, 501: true, 500: false} {
		if err := g.checkRoom(wanted); (err == nil) != fits {
			t.Errorf("a limit of %d: %v", wanted, err)
		}
	}
}

func TestBooksMatchARecount(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var b qosRequests
		for range rapid.IntRange(0, 30).Draw(t, "changes") {
			e := entry{class: rapid.SampledFrom([]v1.PodQOSClass{"", v1.PodQOSBurstable, v1.PodQOSGuaranteed}).Draw(t, "class")}
			if e.class != "" {
				e.envelope = podspec.Envelope{CPURequest: rapid.Int64Range(0, 9).Draw(t, "cpu"), MemoryRequest: rapid.Int64Range(0, 9).Draw(t, "memory")}
			}
			b.put(types.UID(fmt.Sprint(rapid.IntRange(0, 4).Draw(t, "pod"))), e)
		}
		var recount sums
		for _, e := range b.pods {
			recount.add(e, 1)
		}
		if recount != b.sums {
			t.Fatalf("kept %+v, counted %+v", b.sums, recount)
		}
	})
}

func TestAChangeDuringAWriteIsWrittenToo(t *testing.T) {
	var b qosRequests
	if !b.beginWriting() {
		t.Fatal("the first caller is not the writer")
	}
	b.next()
	b.put("a", entry{v1.PodQOSBurstable, podspec.Envelope{CPURequest: 7}})
	if b.beginWriting() {
		t.Fatal("two callers write at once")
	}
	if s, more := b.next(); !more || s.burstableCPU != 7 {
		t.Fatalf("the writer got %+v, %v", s, more)
	}
	if _, more := b.next(); more || !b.beginWriting() {
		t.Fatal("the writer did not finish")
	}
}

func TestAStartGivesPodsEveryCPU(t *testing.T) {
	for static, want := range map[bool]string{false: "0-2,9", true: "0"} {
		content := files{"cgroup.subtree_control": "", "kubepods/cpuset.cpus": "0", "kubepods/besteffort/cpu.weight": ""}
		for _, group := range []string{"kubepods", "kubepods/burstable", "kubepods/besteffort"} {
			content[group+"/cgroup.subtree_control"] = ""
		}
		h := plainTree(t, true, content)
		h.controllers = append(h.controllers, "cpuset")
		m := manager(h, "cgroupfs", func(o *Options) { o.StaticCPUPolicy = static })
		m.machine.CPUs = cpuset.New(0, 1, 2, 9)
		if err := m.build(t.Context()); err != nil {
			t.Fatal(err)
		}
		if got, _ := m.Group("/kubepods").read("cpuset.cpus"); got != want {
			t.Errorf("with the static policy at %t: got %q, want %q", static, got, want)
		}
	}
}

func TestWhatSystemdIsTold(t *testing.T) {
	told := map[string]string{}
	for _, p := range properties([]limit{{control: allowedCPUs, cpus: "0-2,9"}, {control: memoryLow, value: 7}}, true) {
		told[p.Name] = fmt.Sprint(p.Value.Value())
	}
	for name, want := range map[string]string{"AllowedCPUs": "[7 2]", "MemoryLow": "7", "IOAccounting": "true"} {
		if told[name] != want {
			t.Errorf("%s = %q, want %q", name, told[name], want)
		}
	}
}

func TestAReservationIsProtectedWhateverThePolicyForPods(t *testing.T) {
	m := manager(plainTree(t, true, files{"daemons/memory.max": "", "daemons/memory.min": ""}), "cgroupfs", func(o *Options) {
		o.EnforceNodeAllocatable, o.KubeReservedCgroup = []string{"pods", "kube-reserved"}, "/daemons"
	})
	m.machine.KubeReserved = v1.ResourceList{"memory": resource.MustParse("1Mi")}
	err := m.enforceReservations(t.Context())
	if got, _ := m.Group("/daemons").read("memory.min"); got != "1048576" {
		t.Errorf("got %q, %v", got, err)
	}
}
