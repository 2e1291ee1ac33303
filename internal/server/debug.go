package server

import (
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/http/pprof"
	"net/url"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/base/metrics"
	"cleat/internal/base/version"
)

// healthz answers to the upstream kubelet's names of checks, since monitors ask for them. Only syncloop can fail.
func (s *Server) healthz(w http.ResponseWriter, r *http.Request) error {
	checks, asked := []string{"ping", "log", "syncloop"}, r.PathValue("check")
	if asked != "" && !slices.Contains(checks, asked) {
		return refuse(http.StatusNotFound, "there is no health check named %q", asked)
	}
	included := asked == "" && !slices.Contains(r.URL.Query()["exclude"], "syncloop")
	if s.Health != nil && (included || asked == "syncloop") {
		if err := s.Health(); err != nil {
			metrics.HealthChecks.WithLabelValues("syncloop", "healthz", "error").Inc()
			return fmt.Errorf("[-]syncloop failed: %w", err)
		}
		metrics.HealthChecks.WithLabelValues("syncloop", "healthz", "success").Inc()
	}
	if asked == "" && r.URL.Query().Has("verbose") {
		return writeText(w, "[+]"+strings.Join(checks, " ok\n[+]")+" ok\nhealthz check passed\n")
	}
	return writeText(w, "ok")
}

func (s *Server) configz(w http.ResponseWriter, _ *http.Request) error {
	shown := *s.options.Configz
	shown.APIVersion, shown.Kind = v1beta1.SchemeGroupVersion.String(), "KubeletConfiguration"
	if location, err := url.Parse(shown.StaticPodURL); err == nil {
		shown.StaticPodURL = location.Redacted()
	}
	return writeJSON(w, map[string]*v1beta1.KubeletConfiguration{"kubeletconfig": &shown})
}

const notForMachines = "Warning: This endpoint is not meant to be machine parseable, has no formatting compatibility guarantees and is for debugging purposes only.\n\n"

func (s *Server) flagz(w http.ResponseWriter, _ *http.Request) error {
	var page strings.Builder
	page.WriteString("kubelet flagz\n" + notForMachines)
	for _, name := range slices.Sorted(maps.Keys(s.options.Flagz)) {
		fmt.Fprintf(&page, "%s=%s\n", name, s.options.Flagz[name])
	}
	return writeText(w, page.String())
}

func (s *Server) statusz(w http.ResponseWriter, _ *http.Request) error {
	return writeText(w, fmt.Sprintf("kubelet statusz\n%sStarted: %s\nUp: %s\nGo version: %s\nBinary version: %s\n", notForMachines,
		s.startedAt.Format(time.UnixDate), time.Since(s.startedAt).Round(time.Second), runtime.Version(), version.Kubernetes))
}

func profile(w http.ResponseWriter, r *http.Request) error {
	switch strings.TrimPrefix(r.URL.Path, "/debug/pprof/") {
	case "cmdline":
		return refuse(http.StatusNotFound, "the command line may hold credentials: see /flagz")
	case "profile":
		pprof.Profile(w, r)
	case "symbol":
		pprof.Symbol(w, r)
	case "trace":
		pprof.Trace(w, r)
	default:
		pprof.Index(w, r)
	}
	return nil
}

func (s *Server) setVerbosity(w http.ResponseWriter, r *http.Request) error {
	body, err := io.ReadAll(r.Body)
	verbosity, parseErr := strconv.ParseUint(strings.TrimSpace(string(body)), 10, 8)
	if err != nil || parseErr != nil {
		return refuse(http.StatusBadRequest, "the body must be a verbosity, such as 4")
	}
	s.LogLevel.Set(slog.LevelInfo - slog.Level(verbosity))
	return writeText(w, fmt.Sprintf("successfully set the verbosity to %d", verbosity))
}
