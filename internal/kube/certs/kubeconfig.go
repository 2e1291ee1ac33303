package certs

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"cleat/internal/base/store"
	"cleat/internal/base/yamlfile"
)

// readKubeconfig also returns the file's client certificate, which is nil if it has other credentials.
func readKubeconfig(path string) (*rest.Config, *tls.Certificate, error) {
	reader := yamlfile.Reader{Repeated: func(warning string) { slog.Warn("A kubeconfig repeats a key", "file", path, "where", warning) }}
	documents, err := reader.ReadFile(path)
	if err != nil {
		return nil, nil, fmt.Errorf("kubeconfig: %w", err)
	}
	if len(documents) == 0 {
		return nil, nil, fmt.Errorf("kubeconfig %s: it is empty", path)
	}
	if len(documents) > 1 {
		slog.Warn("Only the first document of a kubeconfig counts", "file", path)
	}
	api, certificate, err := parseKubeconfig(path, documents[0])
	if err != nil {
		return nil, nil, fmt.Errorf("kubeconfig %s: %w", path, err)
	}
	return api, certificate, nil
}

func parseKubeconfig(path string, document []byte) (*rest.Config, *tls.Certificate, error) {
	file, err := clientcmd.Load(document)
	if err != nil {
		return nil, nil, err
	}
	for _, cluster := range file.Clusters {
		cluster.LocationOfOrigin = path
	}
	for _, user := range file.AuthInfos {
		user.LocationOfOrigin = path
	}
	if err := errors.Join(clientcmd.ResolveLocalPaths(file), readNamedFiles(file)); err != nil {
		return nil, nil, err
	}
	api, err := clientcmd.NewNonInteractiveClientConfig(*file, "", &clientcmd.ConfigOverrides{}, nil).ClientConfig()
	if err != nil {
		return nil, nil, err
	}
	loaded := rest.CopyConfig(api) // client-go reloads only the files that it has not been given the content of
	// An empty certificate file is a damaged one, not a sign of other credentials.
	if err := rest.LoadTLSFiles(loaded); err != nil || len(loaded.CertData) == 0 && api.CertFile == "" {
		return api, nil, err
	}
	certificate, err := tls.X509KeyPair(loaded.CertData, loaded.KeyData)
	return api, &certificate, err
}

// readNamedFiles comes before client-go, which would wait on a pipe, read a file of any size, and take a byte-order
// mark for content.
func readNamedFiles(file *clientcmdapi.Config) (err error) {
	current := file.Contexts[file.CurrentContext]
	if current == nil {
		return nil
	}
	if cluster := file.Clusters[current.Cluster]; cluster != nil {
		err = readNamed(&cluster.CertificateAuthority, &cluster.CertificateAuthorityData)
	}
	if user := file.AuthInfos[current.AuthInfo]; user != nil {
		token := []byte(user.Token)
		err = errors.Join(err, readNamed(&user.ClientCertificate, &user.ClientCertificateData),
			readNamed(&user.ClientKey, &user.ClientKeyData), readNamed(&user.TokenFile, &token))
		user.Token = string(bytes.TrimSpace(token))
	}
	return err
}

// readNamed leaves the file to client-go, which reloads it, unless that would misread it. Then its text takes its place.
func readNamed(path *string, inline *[]byte) error {
	text, err := yamlfile.ReadText(*path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // whether it may be missing is for client-go to say
	} else if err != nil {
		return err
	}
	saved, err := os.ReadFile(*path)
	if err == nil && !bytes.Equal(saved, text) {
		*path, *inline = "", text
	}
	return err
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
