package machine

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/evict/pressure"
)

type pairs = map[string]string

// fourCores has 8Gi of memory and, as read is called here, a disk of 100Gi.
func fourCores(changes pairs) fstest.MapFS {
	files := pairs{
		"sys/devices/system/cpu/online": "0-1,4-5\n",
		"proc/meminfo":                  "MemTotal:        8388608 kB\nMemFree: 1 kB\nSwapTotal:             0 kB\n",
		"proc/stat":                     "cpu 1 2 3\nbtime 1700000000\n",
		"proc/sys/kernel/pid_max":       "32768\n",
		"proc/sys/kernel/threads-max":   "60000\n",
		"etc/os-release":                "NAME=x\nPRETTY_NAME=\"Debian GNU/Linux 12\"\n",
	}
	maps.Copy(files, changes)
	root := fstest.MapFS{}
	for name, text := range files {
		root[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return root
}

func TestRead(t *testing.T) {
	const pool = "sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"
	swapOn := pairs{"proc/meminfo": "MemTotal: 8388608 kB\nSwapTotal: 1024 kB\n"}
	tests := map[string]struct {
		files       pairs
		edit        func(*Options)
		allocatable pairs
		forPods     pairs
		refusal     string
	}{
		"default thresholds are held back": {
			allocatable: pairs{"cpu": "4", "memory": "8092Mi", "ephemeral-storage": "90Gi", "pods": "110"},
			forPods:     pairs{"memory": "8Gi", "pid": "32768"},
		},
		"both reservations count": {
			edit: func(c *Options) {
				c.SystemReserved, c.KubeReserved = pairs{"cpu": "500m", "memory": "1Gi", "pid": "768"}, pairs{"cpu": "1", "ephemeral-storage": "1Gi"}
			},
			allocatable: pairs{"cpu": "2500m", "memory": "7068Mi", "ephemeral-storage": "89Gi"},
			forPods:     pairs{"memory": "7Gi", "pid": "32000"},
		},
		"a list of CPUs replaces reserved CPU": {
			edit:        func(c *Options) { c.ReservedSystemCPUs, c.KubeReserved = "4", pairs{"cpu": "2"} },
			allocatable: pairs{"cpu": "3"},
		},
		"huge pages are not memory": {files: pairs{pool: "512\n"}, allocatable: pairs{"hugepages-2Mi": "1Gi", "memory": "7068Mi"}},
		"a node in a container has its cgroup's limits": {
			files:   pairs{"sys/fs/cgroup/memory.max": "1073741824\n", "sys/fs/cgroup/pids.max": "500\n"},
			forPods: pairs{"memory": "1Gi", "pid": "500"},
		},
		"a cgroup without limits changes nothing": {
			files:   pairs{"sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n", "sys/fs/cgroup/pids/pids.max": "max\n"},
			forPods: pairs{"memory": "8Gi", "pid": "32768"},
		},
		"pods per core":     {edit: func(c *Options) { c.PodsPerCore = 10 }, allocatable: pairs{"pods": "40"}},
		"swap, allowed":     {files: swapOn, edit: func(c *Options) { c.FailSwapOn = false }},
		"swap":              {files: swapOn, refusal: "failSwapOn"},
		"too much reserved": {edit: func(c *Options) { c.KubeReserved = pairs{"memory": "8Gi"} }, refusal: "100Mi more memory"},
		"unknown resource":  {edit: func(c *Options) { c.KubeReserved = pairs{"gpu": "1"} }, refusal: `kubeReserved: "gpu"`},
		"negative":          {edit: func(c *Options) { c.SystemReserved = pairs{"cpu": "-1"} }, refusal: "systemReserved: cpu"},
		"offline CPU":       {edit: func(c *Options) { c.ReservedSystemCPUs = "2" }, refusal: "not among"},
		"unknown signal":    {edit: func(c *Options) { c.EvictionHard = pairs{"memory": "1"} }, refusal: `evictionHard: "memory"`},
		"endless amount":    {edit: func(c *Options) { c.EvictionHard = pairs{"pid.available": "1e-999999999"} }, refusal: "pid.available"},
		"share above 100":   {edit: func(c *Options) { c.EvictionHard = pairs{"pid.available": "101%"} }, refusal: "pid.available"},
		"negative share":    {edit: func(c *Options) { c.EvictionHard = pairs{"pid.available": "-1%"} }, refusal: "pid.available"},
		"empty amount":      {edit: func(c *Options) { c.EvictionHard = pairs{"pid.available": ""} }, refusal: "pid.available"},
		"negative reclaim":  {edit: func(c *Options) { c.EvictionMinimumReclaim = pairs{"pid.available": "-1"} }, refusal: "evictionMinimumReclaim"},
		"negative grace": {
			edit: func(c *Options) {
				c.EvictionSoft, c.EvictionSoftGracePeriod = pairs{"pid.available": "5"}, pairs{"pid.available": "-1s"}
			},
			refusal: "evictionSoftGracePeriod",
		},
		"soft without grace": {edit: func(c *Options) { c.EvictionSoft = pairs{"pid.available": "5"} }, refusal: "evictionSoftGracePeriod"},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			options := defaults()
			if test.edit != nil {
				test.edit(&options)
			}
			info, err := read(options, fourCores(test.files), 100<<30)
			if (err != nil) != (test.refusal != "") || (err != nil && !strings.Contains(err.Error(), test.refusal)) {
				t.Fatalf("error = %v, want %q", err, test.refusal)
			}
			if err == nil {
				expect(t, info.Allocatable, test.allocatable)
				expect(t, info.ForPods, test.forPods)
			}
		})
	}
}

func expect(t *testing.T, got v1.ResourceList, want pairs) {
	t.Helper()
	for name, text := range want {
		if quantity := got[v1.ResourceName(name)]; !quantity.Equal(resource.MustParse(text)) {
			t.Errorf("%s = %s, want %s", name, &quantity, text)
		}
	}
}

func TestSystemInfo(t *testing.T) {
	info, err := read(defaults(), fourCores(nil), 1<<30)
	if err != nil {
		t.Fatal(err)
	}
	if disk := info.Capacity.StorageEphemeral().String(); disk != "1073741824" {
		t.Errorf("the disk's size is spelled %s", disk)
	}
	if _, shown := info.Allocatable[PIDs]; shown || info.System.OSImage != "Debian GNU/Linux 12" || info.BootTime.Unix() != 1700000000 {
		t.Errorf("got %+v", info)
	}
}

func TestThresholdsComeInOrderOfUrgency(t *testing.T) {
	options := defaults()
	options.EvictionHard = pairs{"nodefs.available": "5%", "memory.available": "1Ki", "imagefs.available": "0%", "pid.available": "100%"}
	options.EvictionSoft, options.EvictionSoftGracePeriod = pairs{"memory.available": "2Ki"}, pairs{"memory.available": "1m"}
	options.EvictionMinimumReclaim = pairs{"nodefs.available": "1k"}
	want := []pressure.Threshold{
		{Signal: pressure.MemoryAvailable, Below: pressure.Amount{Number: 1024}, Hard: true},
		{Signal: pressure.AllocatableMemoryAvailable, Below: pressure.Amount{Number: 1024}, Hard: true},
		{Signal: pressure.NodeFSAvailable, Below: pressure.Amount{Percent: 5}, Hard: true, MinReclaim: pressure.Amount{Number: 1000}},
		{Signal: pressure.MemoryAvailable, Below: pressure.Amount{Number: 2048}, Grace: time.Minute},
	}
	if got, err := thresholds(options); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %+v, %v\nwant %+v", got, err, want)
	}
}

func FuzzParseAmount(f *testing.F) {
	for _, seed := range []string{"100Mi", "7.5%", "NaN%", "-1", "9e99", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if amount, ok := parseAmount(text); ok && (amount.Of(1000) < 0 || amount.Of(1000)+amount.Of(1000) < 0) {
			t.Errorf("%q gives %+v", text, amount)
		}
	})
}

func defaults() Options {
	return Options{
		LocalStorageCapacityIsolation: true, FailSwapOn: true, MaxPods: 110, EnforcesAllocatable: true,
		EvictionHard: pairs{"memory.available": "100Mi", "nodefs.available": "10%", "nodefs.inodesFree": "5%", "imagefs.available": "15%"},
	}
}
