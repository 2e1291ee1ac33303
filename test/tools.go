//go:build tools

// Package test keeps Kubernetes' end-to-end tests among this module's requirements.
package test

import _ "k8s.io/kubernetes/test/e2e" // built by harness/setup
