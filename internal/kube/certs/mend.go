package certs

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"log/slog"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"cleat/internal/base/dirwatch"
)

// With a bootstrap kubeconfig in place, removing the client certificate asks for a new one, so nothing here undoes it.
// Without one, it would leave the node unable to start.

func clientStore(options ClientOptions) certStore {
	return certStore{options.CertDir, "kubelet-client"}
}

func canBootstrap(options ClientOptions) bool {
	_, _, err := readKubeconfig(options.BootstrapKubeconfig)
	return err == nil
}

// RelinkClient makes the link that the kubeconfig names again, if it is lost. Call it before NewClient.
func RelinkClient(options ClientOptions) {
	if _, _, err := readKubeconfig(options.Kubeconfig); err == nil || canBootstrap(options) {
		return
	}
	if err := clientStore(options).relink(); err != nil {
		slog.Warn("Cannot link the client certificate", "err", err)
	}
}

// KeepStored writes the certificate in use again if the kubeconfig is useless for the loss of its file.
// It returns when the context ends.
func (c *Client) KeepStored(ctx context.Context) {
	if !c.managed {
		return
	}
	dirwatch.Keep(ctx, c.files.dir, func() error {
		held := c.certificate.Load()
		if _, err := c.files.load(); err == nil || expired(held) {
			return nil
		}
		if _, _, err := readKubeconfig(c.options.Kubeconfig); err == nil || canBootstrap(c.options) {
			return nil
		}
		content, err := encodePair(held)
		if err != nil {
			return err
		}
		slog.Warn("Writing the lost client certificate again", "file", c.files.current())
		return c.files.save(content)
	})
}

func encodePair(pair *tls.Certificate) (content []byte, err error) {
	for _, der := range pair.Certificate {
		content = append(content, pem.EncodeToMemory(&pem.Block{Type: certutil.CertificateBlockType, Bytes: der})...)
	}
	key, err := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	return append(content, pem.EncodeToMemory(&pem.Block{Type: keyutil.PrivateKeyBlockType, Bytes: key})...), err
}
