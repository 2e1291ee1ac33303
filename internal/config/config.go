// Package config reads the kubelet's flags and KubeletConfiguration files.
package config

import (
	"net/netip"

	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/layout"
)

// Config is the agent's whole configuration, with defaults applied: a pointer field that has a default is never nil.
type Config struct {
	v1beta1.KubeletConfiguration

	Layout   layout.Layout
	NodeName string // --hostname-override or the host's name, in lower case
	NodeIPs  []netip.Addr
	// NodeLabels is --node-labels.
	NodeLabels map[string]string

	Kubeconfig          string // empty: run static pods alone
	BootstrapKubeconfig string
	CertDir             string
	ExternalCloud       bool // --cloud-provider=external

	CredentialProviderConfig string
	CredentialProviderBinDir string

	// OfflineRecovery keeps on disk what pods need in order to start without an API server.
	OfflineRecovery bool
	// Embedded is set by `cleat run`: no machine-wide setting may be touched, and no TCP port opened.
	Embedded bool

	// Flags holds the flags as given, for /flagz. Secret values are masked.
	Flags map[string]string
}
