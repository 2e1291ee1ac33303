package kube

import (
	"context"
	"fmt"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/pod/podspec"
)

const (
	tokenRetry = 20 * time.Second
	// So many quick retries take about 1.5 s, in which the server's caches learn of a pod that was just bound.
	tokenAttempts = 7
)

type tokenKey struct {
	Audience string `json:"audience,omitempty"`
	Seconds  int64  `json:"seconds,omitempty"` // 0 for the server's default
}

type token struct {
	tokenKey
	podspec.TokenLife
	Value string `json:"value"`
}

// Token returns a token of the pod's service account, bound to the pod, and when to ask again. An empty audience
// means the API server. If a refresh fails, the old token is returned for as long as it is valid.
func (o *Objects) Token(ctx context.Context, pod *v1.Pod, audience string, expirationSeconds *int64) (string, time.Time, error) {
	key := tokenKey{Audience: audience}
	if expirationSeconds != nil {
		key.Seconds = *expirationSeconds
	}
	var old token
	o.mu.Lock()
	h := o.pods[pod.UID]
	if h != nil {
		old = h.tokens[key]
	}
	o.mu.Unlock()
	now := time.Now()
	if !old.IsDue(now) {
		return old.Value, old.RefreshAt, nil
	}
	usable := old.Serves(now, o.keep != nil)
	if usable && o.Away() {
		return old.Value, now.Add(sched.Jitter(tokenRetry)), nil
	}

	fresh, err := o.requestToken(ctx, pod, key)
	if err != nil {
		if usable {
			return old.Value, time.Now().Add(sched.Jitter(tokenRetry)), nil
		}
		return "", time.Time{}, fmt.Errorf("cannot get a token for service account %s/%s: %w", pod.Namespace, pod.Spec.ServiceAccountName, err)
	}
	if h != nil {
		o.mu.Lock()
		h.tokens[key] = fresh
		o.mu.Unlock()
	}
	if o.keep != nil {
		o.keep(tokensPrefix + string(pod.UID))
	}
	return fresh.Value, fresh.RefreshAt, nil
}

func (o *Objects) requestToken(ctx context.Context, pod *v1.Pod, key tokenKey) (token, error) {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID},
	}}
	if key.Audience != "" {
		request.Spec.Audiences = []string{key.Audience}
	}
	if key.Seconds != 0 {
		request.Spec.ExpirationSeconds = &key.Seconds
	}
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	for attempt := 1; ; attempt++ {
		var reply authenticationv1.TokenRequest
		err := o.client.Core().Post().Namespace(pod.Namespace).Resource("serviceaccounts").Name(pod.Spec.ServiceAccountName).
			SubResource("token").Body(request).Do(ctx).Into(&reply)
		if err == nil {
			return newToken(key, &reply, time.Now()), nil
		}
		transient := apierrors.IsForbidden(err) || apierrors.IsNotFound(err)
		if !transient || attempt == tokenAttempts || !sched.Sleep(ctx, sched.Jitter(retry.Delay(attempt, firstRetry, quickRetry))) {
			return token{}, err
		}
	}
}

// newToken counts from the lifetime that the server granted, so a node whose clock is off still refreshes in time.
func newToken(key tokenKey, reply *authenticationv1.TokenRequest, now time.Time) token {
	life := reply.Status.ExpirationTimestamp.Sub(now)
	if reply.Spec.ExpirationSeconds != nil {
		life = time.Duration(*reply.Spec.ExpirationSeconds) * time.Second
	}
	age := min(life/5*4, podspec.LongestTokenAge)
	return token{key, podspec.TokenLife{RefreshAt: now.Add(age - sched.Jitter(age/100)), Expires: now.Add(life)}, reply.Status.Token}
}
