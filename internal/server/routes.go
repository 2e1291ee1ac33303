package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
)

// subresources says which subresources of the Node allow a path, by its first segment, in the order to try them.
func subresources(path string) []string {
	switch first := firstSegment(path); first {
	case "pods", "runningpods":
		return []string{"pods", "proxy"}
	case "healthz", "configz":
		return []string{first, "proxy"}
	case "stats", "metrics", "checkpoint", "statusz":
		return []string{first}
	case "logs":
		return []string{"log"}
	case "flagz":
		return []string{"configz"}
	}
	return []string{"proxy"}
}

// firstSegment takes a path or a pattern of http.ServeMux.
func firstSegment(path string) string {
	_, rest, _ := strings.Cut(path, "/")
	first, _, _ := strings.Cut(rest, "/")
	return first
}

func (s *Server) healthHandler() http.Handler {
	mux := http.NewServeMux()
	s.routeHealth(mux)
	return mux
}

func (s *Server) readOnlyHandler() http.Handler {
	mux := http.NewServeMux()
	s.routeReadOnly(mux)
	return measured("readonly", mux)
}

func (s *Server) secureHandler() http.Handler {
	mux := http.NewServeMux()
	s.routeReadOnly(mux)
	s.routeDebugging(mux)
	for pattern, handler := range s.Routes {
		if !isReadOnly(pattern) {
			mux.Handle(pattern, handler)
		}
	}
	return s.auth.guard(measured("readwrite", mux))
}

func isReadOnly(pattern string) bool {
	first := firstSegment(pattern)
	return first == "metrics" || first == "stats"
}

func (s *Server) routeHealth(mux *http.ServeMux) {
	mux.Handle("GET /healthz", handler(s.healthz))
	mux.Handle("GET /healthz/{check...}", handler(s.healthz))
}

func (s *Server) routeReadOnly(mux *http.ServeMux) {
	s.routeHealth(mux)
	mux.Handle("GET /pods", handler(s.pods))
	mux.Handle("GET /pods/{$}", handler(s.pods))
	for pattern, handler := range s.Routes {
		if isReadOnly(pattern) {
			mux.Handle(pattern, handler)
		}
	}
}

func (s *Server) routeDebugging(mux *http.ServeMux) {
	route := func(serve handler, patterns ...string) {
		for _, pattern := range patterns {
			mux.Handle(pattern, enabledBy("enableDebuggingHandlers", s.options.EnableDebuggingHandlers, serve))
		}
	}
	const pod, podWithUID = "/{namespace}/{pod}", "/{namespace}/{pod}/{uid}"
	const container, containerWithUID = pod + "/{container}", podWithUID + "/{container}"
	for _, method := range []string{"GET", "POST"} {
		route(s.stream(s.exec), method+" /exec"+container, method+" /exec"+containerWithUID)
		route(s.stream(s.attach), method+" /attach"+container, method+" /attach"+containerWithUID)
		route(s.stream(s.portForward), method+" /portForward"+pod, method+" /portForward"+podWithUID)
		route(enabledBy("enableSystemLogHandler", s.options.EnableSystemLogHandler, s.stream(s.systemLog)), method+" /logs/")
	}
	route(s.stream(s.containerLogs), "GET /containerLogs"+container)
	route(s.stream(s.run), "POST /run"+container, "POST /run"+containerWithUID)
	route(enabledBy("the feature gate ContainerCheckpoint", s.options.EnableCheckpoints, s.checkpoint), "POST /checkpoint"+container)
	route(s.runningPods, "GET /runningpods", "GET /runningpods/{$}")
	route(s.configz, "GET /configz")
	route(enabledBy("the feature gate ComponentFlagz", !s.options.NoFlagz, s.flagz), "GET /flagz")
	route(enabledBy("the feature gate ComponentStatusz", !s.options.NoStatusz, s.statusz), "GET /statusz")
	route(enabledBy("enableProfilingHandler", s.options.EnableProfilingHandler, profile), "GET /debug/pprof/", "POST /debug/pprof/symbol")
	route(enabledBy("enableDebugFlagsHandler", s.options.EnableDebugFlagsHandler && s.LogLevel != nil, s.setVerbosity), "PUT /debug/flags/v")
}

func enabledBy(setting string, enabled bool, serve handler) handler {
	if enabled {
		return serve
	}
	return func(http.ResponseWriter, *http.Request) error {
		return refuse(http.StatusMethodNotAllowed, "this endpoint is disabled by %s", setting)
	}
}

// stream counts a request against the limit of those that may stay open.
func (s *Server) stream(serve handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		select {
		case s.streams <- struct{}{}:
			defer func() { <-s.streams }()
			return serve(w, r)
		default:
			return refuse(http.StatusTooManyRequests, "this node already has %d streams open, which is its limit", cap(s.streams))
		}
	}
}

// handler returns an error only if it has not begun its response.
type handler func(http.ResponseWriter, *http.Request) error

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := h(w, r)
	if err == nil {
		return
	}
	status := http.StatusInternalServerError
	if refused, ok := errors.AsType[*refusalError](err); ok {
		status = refused.status
	}
	if status == http.StatusTooManyRequests {
		w.Header().Set("Retry-After", "1")
	}
	// Unlike http.Error this adds no newline, since the API server puts the text inside its own message.
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	fmt.Fprint(w, err)
}

type refusalError struct {
	status  int
	message string
}

func (r *refusalError) Error() string { return r.message }

func refuse(status int, format string, args ...any) error {
	return &refusalError{status, fmt.Sprintf(format, args...)}
}

func writeJSON[T any](w http.ResponseWriter, value T) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(encoded) // If the client has gone, there is nobody to tell.
	return nil
}

func writeText(w http.ResponseWriter, text string) error {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	fmt.Fprint(w, text)
	return nil
}
