//go:build tools

// Package test keeps Kubernetes' end-to-end tests among this module's requirements.
package test

import (
	_ "k8s.io/kubernetes/test/e2e" // both are built by harness/setup
	_ "k8s.io/kubernetes/test/e2e_node"
)
