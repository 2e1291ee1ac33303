// Package credential finds what a pod may show a registry: its pull secrets, the node's Docker configuration,
// and the answers of credential provider plugins. No error or log line of this package holds a credential.
package credential

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
)

const apiTimeout = 30 * time.Second

// Credential is one way to log in to a registry. With neither Secret nor Account, it is open to every pod.
type Credential struct {
	Login
	Secret  *Owner
	Account *Owner // the service account whose token a provider exchanged for it
}

// Login is what the registry is shown.
type Login struct {
	Username      string `json:"username,omitempty"`
	Password      string `json:"password,omitempty"`
	Email         string `json:"email,omitempty"`
	IdentityToken string `json:"identitytoken,omitempty"`
	RegistryToken string `json:"registrytoken,omitempty"`
}

// Owner is the API object that a credential came from.
type Owner struct {
	UID             types.UID
	Namespace, Name string
}

// Hash identifies a login as the upstream kubelet's pull records do.
func (l Login) Hash() string {
	encoded, _ := json.Marshal(l) //nolint:errchkjson // strings always encode, and only the digest leaves
	sum := sha256.Sum256(encoded)
	return hex.EncodeToString(sum[:])
}

// Restricted reports whether only some pods have the credential.
func (c Credential) Restricted() bool { return c.Secret != nil || c.Account != nil }

// Objects gives the API objects that credentials are made from.
type Objects interface {
	Secret(ctx context.Context, namespace, name string) (*v1.Secret, error)
	ServiceAccount(ctx context.Context, namespace, name string) (*v1.ServiceAccount, error)
	Token(ctx context.Context, pod *v1.Pod, audience string, expirationSeconds *int64) (string, time.Time, error)
}

// Options say where the node's own credentials are.
type Options struct {
	// Root is the agent's folder, where Docker's files are looked for first.
	Root                                               string
	CredentialProviderConfig, CredentialProviderBinDir string
	// ServiceAccountTokens lets providers ask for pods' tokens.
	ServiceAccountTokens bool
}

// Finder looks credentials up.
type Finder struct {
	objects   Objects
	nodeFiles []string
	providers []*provider
	// complaint is what was last wrong with the node's files, so that it is logged once and not at each pull.
	complaint atomic.Value
}

// NewFinder reads and checks the providers' configuration. It runs none of them.
func NewFinder(options Options, objects Objects) (*Finder, error) {
	providers, err := readProviders(options)
	if err != nil {
		return nil, err
	}
	home, _ := os.UserHomeDir() // without one, the working directory is searched twice
	return &Finder{objects: objects, providers: providers, nodeFiles: []string{
		filepath.Join(options.Root, "config.json"), "config.json", filepath.Join(home, ".docker/config.json"), "/.docker/config.json",
		filepath.Join(options.Root, ".dockercfg"), ".dockercfg", filepath.Join(home, ".dockercfg"), "/.dockercfg",
	}}, nil
}

// Found is the outcome of a search.
type Found struct {
	Credentials []Credential // in the order to try them
	// Failures tells the pod's owner of each source that was left out. The image may well be public,
	// so they matter only if the pull fails.
	Failures []string
}

// Find returns the credentials for a fully qualified repository.
func (f *Finder) Find(ctx context.Context, pod *v1.Pod, repository string) Found {
	secrets, failures := f.fromSecrets(ctx, pod)
	found := Found{Credentials: append(secrets.match(repository), f.fromNode().match(repository)...), Failures: failures}
	for _, p := range f.providers {
		if !p.serves(repository) {
			continue
		}
		ring, err := p.provide(ctx, f.objects, pod, repository)
		switch {
		case errors.Is(err, errNotForPod):
			slog.Debug("Passing over a credential provider", "provider", p.Name, "pod", podspec.FullName(pod), "why", err)
		case err != nil && ctx.Err() == nil:
			slog.Warn("A credential provider failed", "provider", p.Name, "image", repository, "pod", podspec.FullName(pod), "err", err)
			found.Failures = append(found.Failures,
				fmt.Sprintf("Credential provider %q failed; the node's log says why. Attempting to pull the image may not succeed.", p.Name))
		}
		found.Credentials = append(found.Credentials, ring.match(repository)...)
	}
	return found
}

func (f *Finder) fromSecrets(ctx context.Context, pod *v1.Pod) (ring keyring, failures []string) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	for _, reference := range pod.Spec.ImagePullSecrets {
		if reference.Name == "" {
			continue
		}
		secret, err := f.objects.Secret(ctx, pod.Namespace, reference.Name)
		if err == nil {
			err = ring.addSecret(secret)
		}
		if err != nil {
			failures = append(failures, fmt.Sprintf(
				"Unable to retrieve some image pull secrets (%s); attempting to pull the image may not succeed: %v", reference.Name, err))
		}
	}
	return ring, failures
}

// fromNode reads the first of the node's Docker files that can be used.
func (f *Finder) fromNode() (ring keyring) {
	var faults error
	for _, path := range f.nodeFiles {
		err := ring.addNodeFile(path)
		if err == nil {
			break
		}
		if !errors.Is(err, fs.ErrNotExist) {
			faults = errors.Join(faults, err)
		}
	}
	if complaint := fmt.Sprint(faults); f.complaint.Swap(complaint) != complaint && faults != nil {
		slog.Warn("Ignoring a file of the node's registry credentials", "err", faults)
	}
	return ring
}
