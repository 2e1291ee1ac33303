package kube

import (
	"context"
	"encoding/json"
	"fmt"

	certificatesv1 "k8s.io/api/certificates/v1"
	certificatesv1beta1 "k8s.io/api/certificates/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/rest"
)

// certificateVersions are those in which a server may have trust bundles and pods' certificates, newest first.
var certificateVersions = []schema.GroupVersion{
	certificatesv1.SchemeGroupVersion, certificatesv1beta1.SchemeGroupVersion, {Group: certificatesv1.GroupName, Version: "v1alpha1"},
}

// addCertificates lets one Go type stand for a kind in every version, since their encodings agree. The beta request
// has the fields of them all.
func addCertificates(in schema.GroupVersion) func(*runtime.Scheme) error {
	return func(scheme *runtime.Scheme) error {
		scheme.AddKnownTypes(in, &certificatesv1.ClusterTrustBundle{}, &certificatesv1.ClusterTrustBundleList{},
			&certificatesv1beta1.PodCertificateRequest{}, &certificatesv1beta1.PodCertificateRequestList{})
		if in == certificatesv1.SchemeGroupVersion {
			scheme.AddKnownTypes(in, &certificatesv1.CertificateSigningRequest{}, &certificatesv1.CertificateSigningRequestList{})
		}
		metav1.AddToGroupVersion(scheme, in)
		return nil
	}
}

// CertificateVersions has a client for each version of certificates.k8s.io, newest first. A server that lacks a kind
// in one answers NotFound.
func (c *Client) CertificateVersions() (clients []*rest.RESTClient) {
	for _, in := range certificateVersions {
		clients = append(clients, c.groups[in])
	}
	return clients
}

// FirstSeenMinor is the minor version of the server, as it was when this first had an answer.
func (c *Client) FirstSeenMinor(ctx context.Context) (uint64, error) {
	if minor := c.minor.Load(); minor != 0 {
		return minor, nil
	}
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	var info version.Info
	var parsed *utilversion.Version
	answer, err := c.Core().Get().AbsPath("/version").SetHeader("Accept", runtime.ContentTypeJSON).DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(answer, &info)
	}
	if err == nil {
		parsed, err = utilversion.ParseGeneric(info.GitVersion)
	}
	if err != nil {
		return 0, fmt.Errorf("asking the API server for its version: %w", err)
	}
	c.minor.CompareAndSwap(0, uint64(parsed.Minor()))
	return c.minor.Load(), nil
}
