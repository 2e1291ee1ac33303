package shadow

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/procfs"

	"cleat/internal/shadow/judge"
)

// meter has the kubelet's process and the shadow's, as they were when the comparison began.
type meter struct {
	began          time.Time
	upstream, self procfs.ProcStat
}

func newMeter(process string) *meter {
	pid, _ := strconv.Atoi(filepath.Base(process))
	return &meter{time.Now(), statOf(pid), statOf(os.Getpid())}
}

// statOf is zero for a process that is not there.
func statOf(pid int) (stat procfs.ProcStat) {
	if process, err := procfs.NewProc(pid); err == nil {
		stat, _ = process.Stat()
	}
	return stat
}

func (m *meter) cost(before procfs.ProcStat) *judge.Cost {
	now := statOf(before.PID)
	if now.PID == 0 || now.Starttime != before.Starttime {
		return nil
	}
	return &judge.Cost{Millicores: 1000 * (now.CPUTime() - before.CPUTime()) / time.Since(m.began).Seconds(), ResidentBytes: int64(now.ResidentMemory())}
}

func (m *meter) withCosts(report judge.Report) judge.Report {
	report.Upstream, report.Shadow = m.cost(m.upstream), *cmp.Or(m.cost(m.self), &judge.Cost{})
	return report
}

// serve shows counts alone. A report has values from pods' specs, which not everybody who can reach the node may read.
func serve(address string, current func() judge.Report) (stop func(), err error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--metrics: %w", err)
	}
	registry, mux := prometheus.NewRegistry(), http.NewServeMux()
	registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) { collect(current(), out) }))
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	server := &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second}
	go func() { _ = server.Serve(listener) }() // It ends with stop.
	return func() { _ = server.Close() }, nil
}

func collect(r judge.Report, out chan<- prometheus.Metric) {
	add := func(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("cleat_shadow_"+name, help, nil, labels), kind, value)
	}
	add(prometheus.CounterValue, "pods_total", "Pods seen.", float64(r.Pods), nil)
	add(prometheus.CounterValue, "changes_total", "Changes seen in pods' status and containers.", float64(r.Changes), nil)
	add(prometheus.GaugeValue, "would_restart_pods", "Running pods of which a swap would stop something.", float64(len(r.WouldRestart)), nil)
	for intended, entries := range map[string][]judge.Entry{"true": r.Intended, "false": r.Differences} {
		for _, area := range []judge.Area{judge.Decision, judge.Status, judge.Request, judge.File, judge.Cgroup} {
			times := 0
			for _, entry := range entries {
				if entry.Area == area {
					times += entry.Times
				}
			}
			add(prometheus.CounterValue, "differences_total", "Differences found.", float64(times), prometheus.Labels{"area": string(area), "intended": intended})
		}
	}
	var waited float64
	for _, sum := range r.Waits {
		waited += sum.Seconds
	}
	add(prometheus.CounterValue, "upstream_wait_seconds_total", "Time that pods have waited for the kubelet alone.", waited, nil)
	for process, cost := range map[string]*judge.Cost{"upstream": r.Upstream, "shadow": &r.Shadow} {
		if labels := (prometheus.Labels{"process": process}); cost != nil {
			add(prometheus.GaugeValue, "cpu_cores", "Mean use of CPU since the comparison began.", cost.Millicores/1000, labels)
			add(prometheus.GaugeValue, "resident_memory_bytes", "Resident memory.", float64(cost.ResidentBytes), labels)
		}
	}
}
