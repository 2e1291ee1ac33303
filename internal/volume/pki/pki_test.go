package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"strings"
	"testing"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func blocks(names ...string) string {
	var text strings.Builder
	for _, name := range names {
		text.Write(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: []byte(name)}))
	}
	return text.String()
}

func TestAnchors(t *testing.T) {
	one := func(name, signer, stage, text string) *bundle {
		return &bundle{
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"stage": stage}},
			Spec:       certificatesv1.ClusterTrustBundleSpec{SignerName: signer, TrustBundle: text},
		}
	}
	all := []*bundle{
		one("live", "a.example/s", "live", "# a comment\r\n"+strings.ReplaceAll(blocks("2", "1"), "\n", "\r\n")),
		one("next", "a.example/s", "next", blocks("3", "2")),
		one("other", "b.example/s", "live", blocks("4")),
	}
	type source = v1.ClusterTrustBundleProjection
	signer, live := new("a.example/s"), &metav1.LabelSelector{MatchLabels: map[string]string{"stage": "live"}}
	for name, test := range map[string]struct {
		source        source
		want, wantErr string
	}{
		"by name":           {source: source{Name: new("other")}, want: blocks("4")},
		"by labels":         {source: source{SignerName: signer, LabelSelector: live}, want: blocks("1", "2")},
		"empty selects all": {source: source{SignerName: signer, LabelSelector: &metav1.LabelSelector{}}, want: blocks("1", "2", "3")},
		"nil selects none":  {source: source{SignerName: signer}, wantErr: `signer "a.example/s"`},
		"missing":           {source: source{Name: new("absent")}, wantErr: `"absent" not found`},
		"optional":          {source: source{Name: new("absent"), Optional: new(true)}},
	} {
		got, err := anchors(all, &test.source)
		if string(got) != test.want || (err == nil) != (test.wantErr == "") || err != nil && !strings.Contains(err.Error(), test.wantErr) {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestKeyMatchesItsOlderProof(t *testing.T) {
	for _, keyType := range []string{"RSA3072", "ECDSAP256", "ECDSAP384", "ECDSAP521", "ED25519"} {
		private, err := newKey(keyType)
		if err != nil {
			t.Fatal(err)
		}
		request := certificateRequest{}
		request.Spec.PodUID = "uid"
		if err := proveAsBefore(private, &request.Spec); err != nil {
			t.Fatal(err)
		}
		encoded, proof := request.Spec.PKIXPublicKey, request.Spec.ProofOfPossession //nolint:staticcheck // older servers have only these
		public, err := x509.ParsePKIXPublicKey(encoded)
		digest, holds := sha256.Sum256([]byte("uid")), false
		switch public := public.(type) {
		case *rsa.PublicKey:
			holds = public.Equal(private.Public()) && rsa.VerifyPSS(public, crypto.SHA256, digest[:], proof, nil) == nil
		case *ecdsa.PublicKey:
			holds = public.Equal(private.Public()) && ecdsa.VerifyASN1(public, digest[:], proof)
		case ed25519.PublicKey:
			holds = public.Equal(private.Public()) && ed25519.Verify(public, []byte("uid"), proof)
		}
		if !holds {
			t.Errorf("%s: the proof is not of this key (%v)", keyType, err)
		}
	}
}

func TestAnUnknownKeyTypeIsRefused(t *testing.T) {
	if _, err := newKey("DSA"); err == nil {
		t.Error("it was accepted")
	}
}
