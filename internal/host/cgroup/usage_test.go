package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestBothVersionsReadAlike(t *testing.T) {
	trees := map[string]*hierarchy{
		"v1": plainTree(t, false, files{
			"memory/a/memory.stat":           "rss 1\ninactive_file 1\ntotal_cache 40\ntotal_rss 60\ntotal_rss_huge 9\ntotal_mapped_file 7\ntotal_pgfault 5\ntotal_pgmajfault 2\ntotal_inactive_file 30\n",
			"memory/a/memory.usage_in_bytes": "110\n", "memory/a/memory.limit_in_bytes": "9223372036854771712\n",
			"cpuacct/a/cpuacct.usage": "2000000\n", "cpu/a/cpu.stat": "nr_periods 4\nnr_throttled 3\nthrottled_time 1000000\n",
			"blkio/a/blkio.throttle.io_serviced_recursive":      "8:0 Read 1\n8:0 Write 2\n8:0 Total 3\nTotal 3\n",
			"blkio/a/blkio.throttle.io_service_bytes_recursive": "8:0 Read 512\n8:0 Write 1024\n8:0 Total 1536\nTotal 1536\n",
			"memory/a/cgroup.procs":                             "0\n12\n",
		}),
		"v2": plainTree(t, true, files{
			"a/memory.stat":    "anon_thp 9\nanon 60\nfile_dirty 9\nfile_mapped 7\nfile 40\ninactive_file 30\npgfault 5\npgmajfault 2\n",
			"a/memory.current": "110\n", "a/memory.max": "max\n",
			"a/cpu.stat":     "usage_usec 2000\nnr_periods 4\nnr_throttled 3\nthrottled_usec 1000\n",
			"a/io.stat":      "8:0 rbytes=512 wbytes=1024 rios=1 wios=2 dbytes=0 dios=0\n",
			"a/cgroup.procs": "0\n12\n",
		}),
	}
	for name, h := range trees {
		t.Run(name, func(t *testing.T) {
			g, done := Group{h: h, path: "/a"}.Glance()
			defer done()
			if got, err := g.Memory(); err != nil || got != (Memory{110, 80, 60, 40, 7, 5, 2}) || g.MemoryLimit() != 0 {
				t.Errorf("Memory = %+v, %v; limit %d", got, err, g.MemoryLimit())
			}
			if got, err := g.CPU(); err != nil || got != 2*time.Millisecond {
				t.Errorf("CPU = %v, %v", got, err)
			}
			if got, err := g.Throttling(); err != nil || got != (Throttling{4, 3, time.Millisecond}) {
				t.Errorf("Throttling = %v, %v", got, err)
			}
			if got, err := g.IO(); err != nil || !maps.Equal(got, map[string]IO{"8:0": {1, 2, 512, 1024}}) {
				t.Errorf("IO = %v, %v", got, err)
			}
			if got, err := g.Processes(); err != nil || !slices.Equal(got, []int{12}) {
				t.Errorf("Processes = %v, %v; killing process 0 would kill the agent", got, err)
			}
		})
	}
}

func TestDetailsReadAlike(t *testing.T) {
	for name, h := range map[string]*hierarchy{
		"v1": plainTree(t, false, files{
			"cpuacct/a/cpuacct.stat": "user 3\nsystem 1\n", "cpu/a/cpu.shares": "2\n", "cpu/a/cpu.cfs_quota_us": "-1\n", "cpu/a/cpu.cfs_period_us": "100000\n",
			"memory/a/memory.max_usage_in_bytes": "90\n", "memory/a/memory.soft_limit_in_bytes": "9223372036854771712\n",
			"memory/a/memory.memsw.limit_in_bytes": "200\n", "memory/a/memory.failcnt": "4\n", "pids/a/pids.max": "50\n",
			"memory/a/memory.stat": "active_file 9\ntotal_active_file 6\ntotal_dirty 7\n", "memory/a/memory.kmem.usage_in_bytes": "5\n",
		}),
		"v2": plainTree(t, true, files{
			"a/cpu.stat": "user_usec 30000\nsystem_usec 10000\n", "a/cpu.weight": "1\n", "a/cpu.max": "max 100000\n",
			"a/memory.peak": "90\n", "a/memory.min": "0\n", "a/memory.swap.max": "200\n", "a/memory.events": "high 0\nmax 4\n", "a/pids.max": "50\n",
			"a/memory.stat": "kernel_stack 1\nkernel 5\ninactive_file 0\nactive_file 6\nfile_dirty 7\n",
		}),
	} {
		g := Group{h: h, path: "/a"}
		user, system := g.CPUModes()
		if got := fmt.Sprint(user, system, g.CPUSettings(), g.MemoryDetails(), g.TaskLimit()); got != "30ms 10ms {2 0 100000} {90 0 200 0 4 5 6 0 7 0 0 0 0 0} 50" {
			t.Errorf("%s: got %s", name, got)
		}
	}
}

func TestTheRootOfV2HasNoTotal(t *testing.T) {
	g := Group{h: plainTree(t, true, files{"memory.stat": "anon 60\nfile 40\ninactive_file 30\n"}), path: "/"}
	if got, err := g.Memory(); err != nil || got.WorkingSet != 70 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestPressure(t *testing.T) {
	g := Group{h: plainTree(t, true, files{"io.pressure": "some avg10=1.50 avg60=0.25 avg300=0.00 total=77\nfull avg10=0.00 avg60=0.00 avg300=0.10 total=7\n"}), path: "/"}
	if some, full, err := g.Pressure("io"); err != nil || some != (Stall{1.5, 0.25, 0, 77}) || full != (Stall{0, 0, 0.1, 7}) {
		t.Errorf("got %+v, %+v, %v", some, full, err)
	}
}

func FuzzCounters(f *testing.F) {
	f.Add("anon 1\nanon_thp 2\n8:0 rios=1")
	f.Fuzz(func(t *testing.T, text string) {
		parseIO(text)
		if got := counters("key_more 1\nkey 7\n" + text).get("key"); got != 7 {
			t.Errorf("got %d", got)
		}
	})
}

func TestAGlanceHoldsStillAndLeavesNothingOpen(t *testing.T) {
	g := Group{h: plainTree(t, true, files{"pids.current": "1\n"}), path: "/"}
	openFiles := func() int {
		entries, _ := os.ReadDir("/proc/self/fd")
		return len(entries)
	}
	before := openFiles()
	still, done := g.Glance()
	inner, innerDone := still.Glance()
	first, _ := inner.Tasks()
	innerDone()
	if err := g.write("pids.current", "2\n"); err != nil {
		t.Fatal(err)
	}
	second, _ := still.Tasks()
	_, missing := still.Swap()
	done()
	if now, _ := g.Tasks(); first != 1 || second != 1 || now != 2 || !errors.Is(missing, fs.ErrNotExist) || openFiles() != before {
		t.Errorf("read %d, %d and then %d; a missing file gave %v; %d files are open, were %d", first, second, now, missing, openFiles(), before)
	}
}

func TestFilesOfAnyLengthAreReadWhole(t *testing.T) {
	for _, count := range []int{0, 1, 255, 256, 511, 512, 513, 1025} {
		g := Group{h: plainTree(t, true, files{"cgroup.procs": strings.Repeat("1234567\n", count)}), path: "/"}
		if pids, err := g.Processes(); err != nil || len(pids) != count {
			t.Errorf("read %d of %d processes: %v", len(pids), count, err)
		}
	}
}
