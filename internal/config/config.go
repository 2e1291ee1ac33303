// Package config reads the kubelet's flags and KubeletConfiguration files. One table, in settings.go, says what
// cleat does with each setting; the flags, the defaults, most checks and the reference page all come from it.
package config

import (
	"log/slog"
	"maps"
	"net/netip"
	"net/url"
	"path/filepath"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/base/paths"
)

// Config is the agent's whole configuration, with defaults applied: a pointer field that has a default is never nil.
// Two defaults differ from upstream's: SerializeImagePulls and FailCgroupV1 are true only if someone said so.
type Config struct {
	FileSettings

	Layout   paths.Layout
	NodeName string // --hostname-override or the host's name, in lower case
	NodeIPs  []netip.Addr
	// NodeLabels is --node-labels.
	NodeLabels map[string]string

	Kubeconfig          string // empty: run static pods alone
	BootstrapKubeconfig string
	CertDir             string
	ExternalCloud       bool // --cloud-provider=external

	// AllocatableIgnoresEviction leaves the hard eviction thresholds out of the node's allocatable resources.
	AllocatableIgnoresEviction bool
	// RuntimeCgroups names the runtime's cgroup, for statistics.
	RuntimeCgroups string

	// PodSysctls is --pod-sysctls.
	PodSysctls map[string]string

	CredentialProviderConfig string
	CredentialProviderBinDir string

	// OfflineRecovery keeps on disk what pods need in order to start without an API server.
	OfflineRecovery bool

	// LockFile, if set, is held while the agent runs. With ExitOnLockContention it gives way to whoever opens that.
	LockFile             string
	ExitOnLockContention bool

	// Flags holds the flags as given, for /flagz. Secret values are masked.
	Flags map[string]string

	// LogLevel, if set, is the level of the default logger, which /debug/flags/v may change.
	LogLevel *slog.LevelVar

	// These flags only serve to work out the fields above.
	File, DropInDir, CloudProvider string
}

// FileSettings is what a configuration file can set.
type FileSettings struct {
	v1beta1.KubeletConfiguration `json:",inline"`
	// Cleat has the fields that upstream lacks. Its kubelet warns of them, and goes on.
	Cleat OwnSettings `json:"cleat"`
}

// OwnSettings is cleat's part of a file.
type OwnSettings struct {
	RecordingSize  *resource.QuantityValue `json:"recordingSize,omitempty"`
	KeepFailedLogs *bool                   `json:"keepFailedLogs,omitempty"`
}

// WithoutCredentials is the settings, fit to be shown to others.
func (s FileSettings) WithoutCredentials() FileSettings {
	if location, err := url.Parse(s.StaticPodURL); err != nil || location.User != nil || location.RawQuery != "" {
		s.StaticPodURL = masked
	}
	s.StaticPodURLHeader = maps.Clone(s.StaticPodURLHeader)
	for name := range s.StaticPodURLHeader {
		s.StaticPodURLHeader[name] = []string{masked}
	}
	return s
}

const masked = "(masked)"

// Default is the configuration of a file that sets nothing.
func Default(nodeName string, paths paths.Layout) *Config {
	c := &Config{Layout: paths, NodeName: nodeName, CertDir: filepath.Join(paths.Root, "pki")}
	c.PodLogsDir = paths.PodLogs
	c.EvictionHard = defaultEvictionHard()
	c.applyDefaults()
	return c
}

func (c *Config) applyDefaults() {
	c.APIVersion, c.Kind = v1beta1.SchemeGroupVersion.String(), kind
	if c.NodeStatusReportFrequency.Duration == 0 {
		c.NodeStatusReportFrequency = c.NodeStatusUpdateFrequency
	}
	for _, s := range settings {
		if field := s.in(c); s.initial != "" && field.IsValid() && field.IsZero() {
			_ = parse(field, []string{s.initial}) // a test parses every default
		}
	}
	if *c.PodPidsLimit < 0 {
		*c.PodPidsLimit = -1
	}
}

func defaultEvictionHard() map[string]string {
	return map[string]string{
		"memory.available": "100Mi",
		"nodefs.available": "10%", "nodefs.inodesFree": "5%",
		"imagefs.available": "15%", "imagefs.inodesFree": "5%",
	}
}
