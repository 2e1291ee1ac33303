package certs

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"k8s.io/client-go/rest"
)

const cleanKubeconfig = `apiVersion: v1
kind: Config
current-context: c
contexts: [{name: c, context: {cluster: k, user: u}}]
clusters: [{name: k, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: u, user: {tokenFile: token}}]
`

func savedKubeconfig(t *testing.T, text string) string {
	t.Helper()
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "token"), []byte("t"), 0o600))
	must(t, syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o600))
	must(t, os.WriteFile(filepath.Join(dir, "kubelet.conf"), []byte(text), 0o600))
	return filepath.Join(dir, "kubelet.conf")
}

func TestAKubeconfigReadsTheSameHoweverItIsSaved(t *testing.T) {
	for name, text := range map[string]string{
		"clean":        cleanKubeconfig,
		"Windows":      "\ufeff" + strings.ReplaceAll(cleanKubeconfig, "\n", "\r\n"),
		"markers":      "---\n# nothing\n---\n" + cleanKubeconfig + "---\n",
		"repeated key": "current-context: old\n" + cleanKubeconfig,
	} {
		if api, _, err := readKubeconfig(savedKubeconfig(t, text)); err != nil || api.Host != "https://127.0.0.1:1" || api.BearerToken != "t" {
			t.Errorf("%s: got %v, %v", name, api, err)
		}
	}
}

func TestABadKubeconfigIsRefusedWithItsNameAndTheCause(t *testing.T) {
	for want, text := range map[string]string{
		"aliases expanded":         cleanKubeconfig + "a: &a " + strings.Repeat("x", 1<<20) + "\nb: [" + strings.Repeat("*a,", 20) + "]",
		"line 7: this is not UTF":  cleanKubeconfig + "# caf\xe9\n",
		"line 6: * begins":         strings.Replace(cleanKubeconfig, "tokenFile: token", "token: *s3cret", 1),
		"pipe: not a regular file": strings.Replace(cleanKubeconfig, "tokenFile: token", "tokenFile: pipe", 1),
		"it is empty":              "# nothing\n",
	} {
		path := savedKubeconfig(t, text)
		_, _, err := readKubeconfig(path)
		if err == nil || !strings.Contains(err.Error(), path) || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAByteOrderMarkHidesNoCertificate(t *testing.T) {
	options := servingOptions(t)
	path := filepath.Join(t.TempDir(), "pem")
	must(t, os.WriteFile(path, append([]byte("\ufeff"), signed(t, "marked")...), 0o600))
	options.TLSCertFile, options.TLSPrivateKeyFile, options.ClientCAFile = path, path, path
	s, err := NewServing(options)
	must(t, err)
	must(t, served(t, s).VerifyHostname("marked"))
}

func TestAByteOrderMarkHidesNothingThatAKubeconfigNames(t *testing.T) {
	path := savedKubeconfig(t, strings.NewReplacer(
		"tokenFile: token", "tokenFile: token, client-certificate: pem, client-key: pem",
		"server:", "certificate-authority: pem, server:").Replace(cleanKubeconfig))
	must(t, os.WriteFile(filepath.Join(filepath.Dir(path), "token"), []byte("\ufefft\r\n"), 0o600))
	must(t, os.WriteFile(filepath.Join(filepath.Dir(path), "pem"), append([]byte("\ufeff"), signed(t, "marked")...), 0o600))
	api, certificate, err := readKubeconfig(path)
	must(t, err)
	must(t, certificate.Leaf.VerifyHostname("marked"))
	_, err = rest.TransportFor(api)
	must(t, err)
	if api.BearerToken != "t" {
		t.Errorf("the token is %q", api.BearerToken)
	}
}
