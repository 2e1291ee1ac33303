package stats

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/evict/pressure"
	"cleat/internal/hardware/inventory"
	"cleat/internal/host/machine"
	"cleat/internal/pod/podview"
)

// mostScrapes bounds the requests that one route serves at once. Each reads every pod's cgroups.
const mostScrapes = 8

// Volume is a volume that is set up for a pod.
type Volume struct {
	Name   string
	Plugin string // such as kubernetes.io/csi
	Claim  string // the PersistentVolumeClaim behind it, if any
	// Measure reads the volume's own file system. It is nil for a volume without one, and may hang.
	Measure func(ctx context.Context) (machine.Disk, error)
}

// Sources is what the routes know beyond the meter.
type Sources struct {
	Pods      podview.Lister
	Volumes   func(uid types.UID) []Volume
	Inventory func() *inventory.Inventory
	// Certificates counts pods' certificates by their signer and their state.
	Certificates func() map[[2]string]int64
	// Health is the check behind /healthz.
	Health func() error
}

type reporter struct {
	*Meter
	Sources
	rates          rates
	scans          chan struct{} // a slot for each scan that may run at once
	storage        cache[types.UID, pressure.Storage]
	volumes        cache[volumeKey, machine.Disk]
	allLayers      cache[struct{}, writableLayers]
	mounted        cache[string, machine.Disk]                 // by device number
	guests         cache[string, []*runtimeapi.ContainerStats] // by sandbox
	guestRates     rates
	diskMounts     diskMounts
	pause          cache[struct{}, string]
	lastPause      atomic.Pointer[string]
	cores, sockets func() int64
}

// Routes returns the handlers of the statistics routes, by http.ServeMux pattern.
func (m *Meter) Routes(sources Sources) map[string]http.Handler {
	r := &reporter{Meter: m, Sources: sources, scans: make(chan struct{}, 2)}
	r.storage.lifetime, r.volumes.lifetime = m.options.VolumeStatsAggPeriod, m.options.VolumeStatsAggPeriod
	if r.storage.lifetime < 0 { // which turns off the figures of volumes, and does not ask for more scans of the rest
		r.storage.lifetime = time.Minute
	}
	r.allLayers.lifetime, r.mounted.lifetime, r.pause.lifetime = r.storage.lifetime, r.storage.lifetime, r.storage.lifetime
	r.cores = sync.OnceValue(func() int64 { return distinctAmongCPUs("thread_siblings_list") })
	r.sockets = sync.OnceValue(func() int64 { return distinctAmongCPUs("physical_package_id") })
	r.guests.lifetime = time.Second
	process := prometheus.NewRegistry()
	process.MustRegister(collectors.NewGoCollector(collectors.WithGoCollectorRuntimeMetrics(collectors.MetricsAll)),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return map[string]http.Handler{
		"GET /stats/summary":    bounded(r.serveSummary),
		"GET /metrics":          scrape(r.agentMetrics, metrics.Main, process),
		"GET /metrics/resource": scrape(r.resourceMetrics),
		"GET /metrics/cadvisor": scrape(r.containerMetrics),
		"GET /metrics/probes":   scrape(func(_ context.Context, s *samples) { s.processStart() }, metrics.Probes),
		"GET /metrics/slis":     scrape(r.healthMetrics, metrics.SLIs),
	}
}

func bounded(serve http.HandlerFunc) http.Handler {
	slots := make(chan struct{}, mostScrapes)
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		select {
		case slots <- struct{}{}:
			defer func() { <-slots }()
			serve(w, request)
		default:
			w.Header().Set("Retry-After", "1")
			http.Error(w, "this route serves "+strconv.Itoa(mostScrapes)+" requests at once", http.StatusTooManyRequests)
		}
	})
}

// scrape serves what fill measures now, with what the registries have counted.
func scrape(fill func(context.Context, *samples), registries ...prometheus.Gatherer) http.Handler {
	return bounded(func(w http.ResponseWriter, request *http.Request) {
		s := &samples{}
		fill(request.Context(), s)
		var all prometheus.Gatherer = s
		if len(registries) > 0 {
			all = append(prometheus.Gatherers{s}, registries...)
		}
		w, done := compressing(w, request)
		defer done()
		promhttp.HandlerFor(all, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError, DisableCompression: true}).ServeHTTP(w, request)
	})
}

func (r *reporter) serveSummary(w http.ResponseWriter, request *http.Request) {
	brief := false
	if text := request.URL.Query().Get("only_cpu_and_memory"); text != "" {
		var err error
		if brief, err = strconv.ParseBool(text); err != nil {
			http.Error(w, "only_cpu_and_memory must be true or false", http.StatusBadRequest)
			return
		}
	}
	summary := r.summary(request.Context(), brief)
	w.Header().Set("Content-Type", "application/json")
	if err := json.NewEncoder(w).Encode(summary); err != nil {
		slog.Debug("Could not send the summary", "error", err)
	}
}

// startedAt is when this process began, near enough.
var startedAt = time.Now()
