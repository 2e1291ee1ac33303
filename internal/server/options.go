package server

import (
	"time"

	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/base/paths"
)

// Options are the settings of the kubelet API.
type Options struct {
	Layout paths.Layout

	// A port of 0 stays closed.
	EnableServer                    bool
	Address, HealthzBindAddress     string
	Port, ReadOnlyPort, HealthzPort int32
	TLS                             TLSOptions
	Auth                            AuthOptions

	// EnableDebuggingHandlers stands before all the routes that the others name.
	EnableDebuggingHandlers                           bool
	EnableSystemLogHandler, EnableSystemLogQuery      bool
	EnableProfilingHandler, EnableContentionProfiling bool
	EnableDebugFlagsHandler, EnableCheckpoints        bool
	NoFlagz, NoStatusz                                bool

	// Configz and Flagz are only shown, on the routes of those names. The flags' secret values must be masked.
	Configz *v1beta1.KubeletConfiguration
	Flagz   map[string]string
}

// TLSOptions are as the configuration spells them. What is empty is left to Go, but for a version of at least 1.2.
type TLSOptions struct {
	MinVersion       string
	CipherSuites     []string
	CurvePreferences []int32
}

// AuthOptions say who may call. The zero value takes client certificates alone, and has each call reviewed.
type AuthOptions struct {
	// NodeName is the object that a caller needs rights on.
	NodeName          string
	Anonymous, Tokens bool
	AlwaysAllow       bool
	// Coarse leaves nodes/proxy as the only right to the paths that it allows.
	Coarse bool
	// These say how long a review's answer is remembered.
	TokenTTL, AuthorizedTTL, UnauthorizedTTL time.Duration
}
