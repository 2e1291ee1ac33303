package pki

import (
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

func TestAnUnknownKeyTypeIsRefused(t *testing.T) {
	if _, err := newKey("DSA"); err == nil {
		t.Error("it was accepted")
	}
}
