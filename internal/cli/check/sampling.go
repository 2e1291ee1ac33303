package check

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
)

// samplingWindow covers a few of containerd's rounds.
const samplingWindow = 3 * time.Second

// checkSampling looks whether containerd samples every container for a kubelet, which cleat does not need.
func (s *survey) checkSampling(ctx context.Context) {
	reply, _ := s.runtime.Status(ctx, &runtimeapi.StatusRequest{Verbose: true}) // checkRuntime tells of a failure
	var config struct{ StatsCollectPeriod json.RawMessage }
	var period string
	// Releases that do not sample have no such setting, or a number of that name which means something else.
	if json.Unmarshal([]byte(reply.GetInfo()["config"]), &config) != nil || json.Unmarshal(config.StatsCollectPeriod, &period) != nil {
		return
	}
	if every, err := time.ParseDuration(period); err == nil && every >= time.Minute {
		s.saw("containerd samples its containers only every %s", period)
		return
	}
	before, began := runtimeCPU(), time.Now()
	sched.Sleep(ctx, samplingWindow)
	var used float64
	for pid, seconds := range runtimeCPU() {
		if earlier, ran := before[pid]; ran {
			used += seconds - earlier
		}
	}
	s.note(fmt.Sprintf("containerd samples every container each second, which cleat does not need. It and its shims now use %.0f millicores for %s; on a quiet node that is nearly all of what slower sampling saves",
		1000*used/time.Since(began).Seconds(), count(len(s.running), "pod")),
		"cleat-swap in --tune-runtime, or set stats_collect_period = '5m' as docs/performance.md shows.")
}

// runtimeCPU gives the seconds that containerd and each shim have used, by process.
func runtimeCPU() map[int]float64 {
	used := map[int]float64{}
	processes, _ := procfs.AllProcs()
	for _, process := range processes {
		if stat, err := process.Stat(); err == nil && (stat.Comm == "containerd" || strings.HasPrefix(stat.Comm, "containerd-shim")) {
			used[process.PID] = stat.CPUTime()
		}
	}
	return used
}
