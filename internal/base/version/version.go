// Package version says which release this is, to people and to the programs that expect a kubelet.
package version

import "runtime/debug"

// The Kubernetes release whose kubelet cleat stands in for.
const (
	Major = "1"
	Minor = "37"
	Patch = "2"
)

// Cleat is cleat's own release. Packages take their version from this line.
const Cleat = "0.1.0"

// Kubernetes is what the Node and --version report: kubeadm and the control plane apply their skew rules to it.
const Kubernetes = "v" + Major + "." + Minor + "." + Patch + "+cleat." + Cleat

// commit is set by the Makefile, which asks git itself.
var commit string

// Commit names what the program was built from, with "-dirty" if that had been changed.
func Commit() string {
	if commit != "" {
		return commit
	}
	stamps := map[string]string{}
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range info.Settings {
			stamps[setting.Key] = setting.Value
		}
	}
	const digits = 12
	switch revision := stamps["vcs.revision"]; {
	case len(revision) < digits:
		return "unknown"
	case stamps["vcs.modified"] == "true":
		return revision[:digits] + "-dirty"
	default:
		return revision[:digits]
	}
}
