package core

import (
	"cmp"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"math/big"
	"os"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	. "cleat/test/cluster"
)

// Trust bundles and pods' certificates are the only kinds that a node uses in other versions before 1.37.
func TestAPIVersions(t *testing.T) {
	t.Parallel()
	release := cmp.Or(os.Getenv("KUBERNETES"), "1.37")
	bundles, requests, flags := "v1", "v1", ""
	if release < "1.37" {
		bundles, requests = "v1beta1", "v1beta1"
		flags = "--feature-gates=ClusterTrustBundle=true,ClusterTrustBundleProjection=true,PodCertificateRequest=true --runtime-config=certificates.k8s.io/v1beta1=true"
	}
	if release == "1.34" {
		requests, flags = "v1alpha1", flags+",certificates.k8s.io/v1alpha1=true"
	}
	c := Start(t, Options{APIFlags: flags})
	if version := c.Kubectl(t, "get", "--raw", "/version"); !strings.Contains(version, `"v`+release+".") {
		t.Fatalf("the server is not of %s: %s", release, version)
	}
	public, private, err := ed25519.GenerateKey(rand.Reader)
	Must(t, err)
	from := time.Now().Truncate(time.Second)
	// any: that is how crypto/x509 takes a public key.
	issue := func(key any) string {
		shape := &x509.Certificate{SerialNumber: big.NewInt(1), NotBefore: from, NotAfter: from.Add(2 * time.Hour), IsCA: true, BasicConstraintsValid: true}
		der, err := x509.CreateCertificate(rand.Reader, shape, shape, key, private)
		Must(t, err)
		return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	}
	showing := func(name string, source v1.VolumeProjection) {
		volume := v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{source}}}
		c.Create(t, Pod(name, "cat /pki/file >/m/"+name+"; "+Idle, HostNetwork, WithVolume("pki", volume)))
	}

	anchor := issue(public)
	c.Apply(t, fmt.Sprintf("{apiVersion: certificates.k8s.io/%s, kind: ClusterTrustBundle, metadata: {name: ours}, spec: {trustBundle: %q}}", bundles, anchor))
	showing("trusting", v1.VolumeProjection{ClusterTrustBundle: &v1.ClusterTrustBundleProjection{Name: new("ours"), Path: "file"}})
	Eventually(t, "the pod has the bundle", func() bool { return sameWords(c.Marks("trusting"), anchor) })

	for _, keyType := range []string{"RSA3072", "ECDSAP384", "ED25519"} {
		name := strings.ToLower(keyType)
		showing(name, v1.VolumeProjection{PodCertificate: &v1.PodCertificateProjection{SignerName: "example.test/pods", KeyType: keyType, CertificateChainPath: "file"}})
		resource := "podcertificaterequests." + requests + ".certificates.k8s.io"
		request, key := awaitRequest(t, c, resource, name)
		chain, at := issue(key), func(after time.Duration) string { return from.Add(after).UTC().Format(time.RFC3339) }
		c.Kubectl(t, "patch", resource, request, "--subresource=status", "--type=merge", "-p", fmt.Sprintf(
			`{"status": {"certificateChain": %q, "notBefore": %q, "beginRefreshAt": %q, "notAfter": %q,
			"conditions": [{"type": "Issued", "status": "True", "reason": "Asked", "message": "", "lastTransitionTime": %[2]q}]}}`,
			chain, at(0), at(time.Hour), at(2*time.Hour)))
		Eventually(t, "the pod has its certificate", func() bool { return sameWords(c.Marks(name), chain) })
	}
}

func sameWords(a, b string) bool {
	return strings.Join(strings.Fields(a), " ") == strings.Join(strings.Fields(b), " ")
}

func awaitRequest(t *testing.T, c *Cluster, resource, pod string) (name string, key any) {
	var list struct {
		Items []struct {
			Metadata struct{ Name string }
			Spec     struct{ PKIXPublicKey, StubPKCS10Request []byte }
		}
	}
	Eventually(t, "the node has asked for a certificate", func() bool {
		Must(t, json.Unmarshal([]byte(c.Kubectl(t, "get", resource, "--field-selector=spec.podName="+pod, "-o", "json")), &list))
		return len(list.Items) > 0
	})
	request := list.Items[0]
	if stub, err := x509.ParseCertificateRequest(request.Spec.StubPKCS10Request); err == nil {
		return request.Metadata.Name, stub.PublicKey
	}
	key, err := x509.ParsePKIXPublicKey(request.Spec.PKIXPublicKey)
	Must(t, err)
	return request.Metadata.Name, key
}
