package certs

import "crypto/x509"

// Certificate is the one that the node shows now. It is nil if the node has none, as with a token in its kubeconfig.
func (c *Client) Certificate() *x509.Certificate {
	if current := c.certificate.Load(); current != nil {
		return current.Leaf
	}
	return nil
}
