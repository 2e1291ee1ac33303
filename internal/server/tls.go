package server

import (
	"crypto/tls"
	"fmt"
	"slices"
	"strings"
)

var tlsVersions = map[string]uint16{
	"":             tls.VersionTLS12,
	"VersionTLS10": tls.VersionTLS10,
	"VersionTLS11": tls.VersionTLS11,
	"VersionTLS12": tls.VersionTLS12,
	"VersionTLS13": tls.VersionTLS13,
}

func tlsConfig(options TLSOptions, certificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)) (*tls.Config, error) {
	minimum, known := tlsVersions[options.MinVersion]
	if !known {
		return nil, fmt.Errorf("tlsMinVersion: %q is not one of VersionTLS10, VersionTLS11, VersionTLS12 and VersionTLS13", options.MinVersion)
	}
	// The certificate is verified with each request, so that expiry and a new CA also apply to open connections.
	security := &tls.Config{GetCertificate: certificate, MinVersion: minimum, ClientAuth: tls.RequestClientCert}

	suites := append(tls.CipherSuites(), tls.InsecureCipherSuites()...)
	for _, name := range options.CipherSuites {
		// The ChaCha20 suites used to be named without their hash.
		i := slices.IndexFunc(suites, func(suite *tls.CipherSuite) bool {
			return suite.Name == name || strings.HasSuffix(name, "_POLY1305") && suite.Name == name+"_SHA256"
		})
		if i < 0 {
			return nil, fmt.Errorf("tlsCipherSuites: %q is not a cipher suite of Go's crypto/tls", name)
		}
		security.CipherSuites = append(security.CipherSuites, suites[i].ID)
	}
	for _, id := range options.CurvePreferences {
		curve := tls.CurveID(id)
		if int32(curve) != id || strings.HasPrefix(curve.String(), "CurveID(") {
			return nil, fmt.Errorf("tlsCurvePreferences: %d is not a CurveID of Go's crypto/tls", id)
		}
		security.CurvePreferences = append(security.CurvePreferences, curve)
	}
	return security, nil
}
