// Package version says which release this is, to people and to the programs that expect a kubelet.
package version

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
