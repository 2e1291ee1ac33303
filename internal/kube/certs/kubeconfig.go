package certs

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"cleat/internal/base/store"
)

// readKubeconfig also returns the file's client certificate, which is nil if it has other credentials.
func readKubeconfig(path string) (*rest.Config, *tls.Certificate, error) {
	api, certificate, err := parseKubeconfig(path)
	if err != nil {
		return nil, nil, fmt.Errorf("kubeconfig %s: %w", path, err)
	}
	return api, certificate, nil
}

func parseKubeconfig(path string) (*rest.Config, *tls.Certificate, error) {
	file, err := clientcmd.LoadFromFile(path)
	if err != nil {
		return nil, nil, err
	}
	if err := clientcmd.ResolveLocalPaths(file); err != nil {
		return nil, nil, err
	}
	api, err := clientcmd.NewNonInteractiveClientConfig(*file, "", &clientcmd.ConfigOverrides{}, nil).ClientConfig()
	if err != nil {
		return nil, nil, err
	}
	loaded := rest.CopyConfig(api) // client-go reloads only the files that it has not been given the content of
	if err := rest.LoadTLSFiles(loaded); err != nil || len(loaded.CertData) == 0 {
		return api, nil, err
	}
	certificate, err := tls.X509KeyPair(loaded.CertData, loaded.KeyData)
	return api, &certificate, err
}

// writeKubeconfig names the bootstrap file's cluster, and the link to the current certificate.
func writeKubeconfig(path string, bootstrap *rest.Config, pem string) error {
	cluster := &clientcmdapi.Cluster{
		Server: bootstrap.Host, TLSServerName: bootstrap.ServerName, InsecureSkipTLSVerify: bootstrap.Insecure,
		CertificateAuthority: bootstrap.CAFile, CertificateAuthorityData: bootstrap.CAData,
	}
	content, err := clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"default-cluster": cluster},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"default-auth": {ClientCertificate: pem, ClientKey: pem}},
		Contexts:       map[string]*clientcmdapi.Context{"default-context": {Cluster: "default-cluster", AuthInfo: "default-auth", Namespace: "default"}},
		CurrentContext: "default-context",
	})
	if err == nil {
		err = os.MkdirAll(filepath.Dir(path), 0o755)
	}
	if err != nil {
		return err
	}
	return store.WriteFile(path, content, 0o600)
}
