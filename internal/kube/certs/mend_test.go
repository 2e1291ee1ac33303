package certs

import (
	"context"
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
)

// keeping runs a keeper until the test ends.
func keeping(t *testing.T, keep func(context.Context)) {
	var running sync.WaitGroup
	running.Go(func() { keep(t.Context()) })
	t.Cleanup(running.Wait)
}

func awaitPair(t *testing.T, certFile, keyFile string) (pair *tls.Certificate) {
	t.Helper()
	must(t, wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) {
		pair, _ = loadPair(certFile, keyFile)
		return pair != nil, nil
	}))
	return pair
}

var damages = map[string]func(path string) error{
	"removed":  os.Remove,
	"emptied":  func(path string) error { return errors.Join(os.Remove(path), os.WriteFile(path, nil, 0o600)) },
	"a folder": func(path string) error { return errors.Join(os.Remove(path), os.Mkdir(path, 0o700)) },
}

func TestASelfSignedCertificateIsSignedAgainWhateverBefellIt(t *testing.T) {
	for name, damage := range damages {
		for _, file := range []string{"kubelet.crt", "kubelet.key"} {
			t.Run(file+" "+name, func(t *testing.T) {
				options := servingOptions(t)
				_, err := NewServing(options)
				must(t, errors.Join(err, damage(filepath.Join(options.CertDir, file)), CheckServing(options)))
				s, err := NewServing(options)
				must(t, err)
				keeping(t, s.KeepSelfSigned)
				for range 2 {
					if !awaitPair(t, s.own.certFile, s.own.keyFile).Leaf.Equal(served(t, s)) {
						t.Error("what is served is not what is stored")
					}
					must(t, os.Rename(options.CertDir, filepath.Join(t.TempDir(), "away")))
				}
			})
		}
	}
}

func TestTheClientCertificateOutlivesItsLinkAndItsFolder(t *testing.T) {
	for name, damage := range damages {
		t.Run(name, func(t *testing.T) {
			options := clientOptions(t)
			options.RotateCertificates, options.Kubeconfig = true, filepath.Join(t.TempDir(), "kubelet.conf")
			files := clientStore(options)
			must(t, files.save(signed(t, "node")))
			must(t, writeKubeconfig(options.Kubeconfig, &rest.Config{Host: "https://127.0.0.1:1"}, files.current()))
			must(t, damage(files.current()))
			RelinkClient(options)
			identity, err := NewClient(options)
			must(t, err)
			must(t, os.RemoveAll(options.CertDir))
			keeping(t, identity.KeepStored)
			if !awaitPair(t, files.current(), files.current()).Leaf.Equal(identity.Certificate()) {
				t.Error("another certificate was stored")
			}
		})
	}
}
