package credential

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	v1 "k8s.io/api/core/v1"
	configv1 "k8s.io/kubelet/config/v1"
	protocol "k8s.io/kubelet/pkg/apis/credentialprovider/v1"

	"cleat/internal/base/metrics"
)

const (
	protocolGroup   = protocol.GroupName
	providerTimeout = time.Minute
	maxAnswerBytes  = 1 << 20
	maxLoggedBytes  = 1 << 10
)

// errNotForPod is no failure: a required annotation is how a workload opts in to a provider.
var errNotForPod = errors.New("the provider is not for this pod")

// provider is one plugin: a program that reads a request on its standard input and prints credentials.
type provider struct {
	configv1.CredentialProvider
	program string
	running singleflight.Group

	mu      sync.Mutex
	answers map[cacheKey]answer
}

type cacheKey struct {
	scope  string // a repository, a registry, or empty for all
	holder [sha256.Size]byte
}

type answer struct {
	ring    keyring
	expires time.Time
}

// question is a request, with who asks it. Pods with the same holder may share an answer.
type question struct {
	protocol.CredentialProviderRequest
	account *Owner
	holder  [sha256.Size]byte
}

func (p *provider) serves(repository string) bool {
	return slices.ContainsFunc(p.MatchImages, func(pattern string) bool { return matches(pattern, repository) })
}

func (p *provider) provide(ctx context.Context, objects Objects, pod *v1.Pod, repository string) (keyring, error) {
	q := &question{}
	q.APIVersion, q.Kind, q.Image = p.APIVersion, "CredentialProviderRequest", repository
	switch {
	case p.TokenAttributes == nil:
	case pod.Spec.ServiceAccountName != "":
		if err := p.identify(ctx, objects, pod, q); err != nil {
			return nil, err
		}
	case *p.TokenAttributes.RequireServiceAccount:
		return nil, fmt.Errorf("%w: it has no service account", errNotForPod)
	}
	if ring, ok := p.cached(q); ok {
		return ring, nil
	}
	// The run outlives a pod that stops waiting, because other pods may have joined it.
	run := p.running.DoChan(repository+string(q.holder[:]), func() (any, error) { return p.ask(context.WithoutCancel(ctx), q) })
	select {
	case result := <-run:
		ring, _ := result.Val.(keyring)
		return ring, result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (p *provider) identify(ctx context.Context, objects Objects, pod *v1.Pod, q *question) error {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	account, err := objects.ServiceAccount(ctx, pod.Namespace, pod.Spec.ServiceAccountName)
	if err != nil {
		return err
	}
	wanted := p.TokenAttributes
	q.account, q.ServiceAccountAnnotations = &Owner{account.UID, account.Namespace, account.Name}, map[string]string{}
	for _, key := range slices.Concat(wanted.RequiredServiceAccountAnnotationKeys, wanted.OptionalServiceAccountAnnotationKeys) {
		if value, ok := account.Annotations[key]; ok {
			q.ServiceAccountAnnotations[key] = value
		} else if slices.Contains(wanted.RequiredServiceAccountAnnotationKeys, key) {
			return fmt.Errorf("%w: service account %s lacks the annotation %s", errNotForPod, account.Name, key)
		}
	}
	if q.ServiceAccountToken, _, err = objects.Token(ctx, pod, wanted.ServiceAccountTokenAudience, nil); err != nil {
		return err
	}
	holder := fmt.Sprintf("%q %q", *q.account, q.ServiceAccountAnnotations)
	if wanted.CacheType == configv1.TokenServiceAccountTokenCacheType {
		holder += q.ServiceAccountToken
	}
	q.holder = sha256.Sum256([]byte(holder))
	return nil
}

func (q *question) scopes() map[protocol.PluginCacheKeyType]string {
	registry, _, _ := strings.Cut(q.Image, "/")
	return map[protocol.PluginCacheKeyType]string{
		protocol.ImagePluginCacheKeyType: q.Image, protocol.RegistryPluginCacheKeyType: registry, protocol.GlobalPluginCacheKeyType: "",
	}
}

func (p *provider) cached(q *question) (keyring, bool) {
	now := time.Now()
	registry, _, _ := strings.Cut(q.Image, "/")
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.answers, func(_ cacheKey, a answer) bool { return !now.Before(a.expires) })
	for _, scope := range []string{q.Image, registry, ""} {
		if a, ok := p.answers[cacheKey{scope, q.holder}]; ok {
			return a.ring, true
		}
	}
	return nil, false
}

func (p *provider) ask(ctx context.Context, q *question) (keyring, error) {
	response, err := p.run(ctx, q)
	if err != nil {
		return nil, err
	}
	scope, known := q.scopes()[response.CacheKeyType]
	if !known {
		return nil, errors.New("the answer's cacheKeyType must be Image, Registry or Global")
	}
	var ring keyring
	for pattern, auth := range response.Auth {
		if q.account != nil && auth.Password == q.ServiceAccountToken && p.TokenAttributes.CacheType != configv1.TokenServiceAccountTokenCacheType {
			return nil, errors.New("it returns the pod's own token, so its cacheType must be Token")
		}
		ring.add(pattern, Credential{Login: Login{Username: auth.Username, Password: auth.Password}, Account: q.account})
	}
	keep := p.DefaultCacheDuration
	if response.CacheDuration != nil {
		keep = response.CacheDuration
	}
	expires := time.Now().Add(keep.Duration)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.answers[cacheKey{scope, q.holder}] = answer{ring, expires}
	return ring, nil
}

func (p *provider) run(ctx context.Context, q *question) (*protocol.CredentialProviderResponse, error) {
	request, err := json.Marshal(q.CredentialProviderRequest)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, providerTimeout)
	defer cancel()
	var stdout, stderr capped
	command := exec.CommandContext(ctx, p.program, p.Args...) // the node's administrator names the program
	command.Stdin, command.Stdout, command.Stderr = bytes.NewReader(append(request, '\n')), &stdout, &stderr
	command.Env, command.WaitDelay = os.Environ(), time.Second
	for _, variable := range p.Env {
		command.Env = append(command.Env, variable.Name+"="+variable.Value)
	}
	began := time.Now()
	err = command.Run()
	metrics.ProviderDuration.WithLabelValues(p.Name).Observe(time.Since(began).Seconds())
	if err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		metrics.ProviderErrors.WithLabelValues(p.Name).Inc()
		complaint := string(stderr)
		if q.ServiceAccountToken != "" {
			complaint = strings.ReplaceAll(complaint, q.ServiceAccountToken, "(token)")
		}
		return nil, fmt.Errorf("%w: %.*s", errors.Join(ctx.Err(), err), maxLoggedBytes, complaint)
	}
	var response protocol.CredentialProviderResponse
	if json.Unmarshal(stdout, &response) != nil || response.Kind != "CredentialProviderResponse" || response.APIVersion != p.APIVersion {
		return nil, fmt.Errorf("the answer is not a CredentialProviderResponse of %s", p.APIVersion)
	}
	return &response, nil
}

// capped is a buffer that refuses to grow past maxAnswerBytes, which closes the writer's pipe.
type capped []byte

func (c *capped) Write(data []byte) (int, error) {
	if len(*c)+len(data) > maxAnswerBytes {
		return 0, errors.New("it printed more than 1 MiB")
	}
	*c = append(*c, data...)
	return len(data), nil
}
