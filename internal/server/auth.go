package server

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
)

type user = authenticationv1.UserInfo

const authenticatedGroup = "system:authenticated"

var (
	anonymous = user{Username: "system:anonymous", Groups: []string{"system:unauthenticated"}}

	verbs = map[string]string{
		http.MethodGet: "get", http.MethodHead: "get", http.MethodPost: "create",
		http.MethodPut: "update", http.MethodPatch: "patch", http.MethodDelete: "delete",
	}

	errUnauthorized = refuse(http.StatusUnauthorized, "Unauthorized")
)

// auth decides who a caller is and whether the call is allowed. Whatever it cannot establish, it refuses.
type auth struct {
	options     AuthOptions
	reviewer    Reviewer
	clientCAs   func() *x509.CertPool
	tokens      *reviews[user]
	permissions *reviews[struct{}]
}

func newAuth(options AuthOptions, reviewer Reviewer, clientCAs func() *x509.CertPool) *auth {
	return &auth{
		options: options, reviewer: reviewer, clientCAs: clientCAs,
		tokens:      newReviews[user](options.TokenTTL, options.TokenTTL),
		permissions: newReviews[struct{}](options.AuthorizedTTL, options.UnauthorizedTTL),
	}
}

func (a *auth) guard(next http.Handler) http.Handler {
	return handler(func(w http.ResponseWriter, r *http.Request) error {
		caller, err := a.authenticate(r)
		if err == nil {
			err = a.authorize(r, caller)
		}
		if err != nil {
			slog.Debug("Refused a request", "from", r.RemoteAddr, "method", r.Method, "path", r.URL.Path, "err", err)
			return err
		}
		r.Header.Del("Authorization") // Some requests are passed on to the runtime.
		next.ServeHTTP(w, r)
		return nil
	})
}

// authenticate never takes a caller with bad credentials for an anonymous one.
func (a *auth) authenticate(r *http.Request) (user, error) {
	var roots *x509.CertPool
	if a.clientCAs != nil {
		roots = a.clientCAs()
	}
	certified := roots != nil && r.TLS != nil && len(r.TLS.PeerCertificates) > 0
	if certified {
		if caller, ok := certificateUser(r.TLS.PeerCertificates, roots); ok {
			return caller, nil
		}
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if token = strings.TrimSpace(token); strings.EqualFold(scheme, "Bearer") && token != "" && a.options.Tokens {
		return a.tokenUser(r, token)
	}
	if certified || !a.options.Anonymous {
		return user{}, errUnauthorized
	}
	return anonymous, nil
}

func certificateUser(chain []*x509.Certificate, roots *x509.CertPool) (user, bool) {
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	for _, intermediate := range chain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	subject := chain[0].Subject
	if _, err := chain[0].Verify(options); err != nil || subject.CommonName == "" {
		return user{}, false
	}
	return authenticated(user{Username: subject.CommonName, Groups: subject.Organization}), true
}

func authenticated(caller user) user {
	if caller.Username != anonymous.Username && !slices.Contains(caller.Groups, authenticatedGroup) {
		caller.Groups = append(slices.Clip(caller.Groups), authenticatedGroup)
	}
	return caller
}

func (a *auth) tokenUser(r *http.Request, token string) (user, error) {
	caller, valid, err := a.tokens.ask(r, sha256.Sum256([]byte(token)), func(ctx context.Context) (user, bool, error) {
		status, err := a.reviewer.ReviewToken(ctx, token)
		return authenticated(status.User), status.Authenticated, err
	})
	switch {
	case err != nil:
		return user{}, reviewFailure("Authentication error", err)
	case !valid:
		return user{}, errUnauthorized
	}
	return caller, nil
}

func (a *auth) authorize(r *http.Request, caller user) error {
	if a.options.AlwaysAllow {
		return nil
	}
	verb, known := verbs[r.Method]
	if !known {
		return refuse(http.StatusMethodNotAllowed, "Method Not Allowed")
	}
	choices := subresources(r.URL.Path)
	if a.options.Coarse {
		choices = choices[len(choices)-1:]
	}
	about := fmt.Sprintf("(user=%s, verb=%s, resource=nodes, subresource(s)=%v)", caller.Username, verb, choices)
	var failure error
	for _, subresource := range choices {
		allowed, err := a.allowed(r, caller, verb, subresource)
		if err != nil {
			failure = err // The next subresource may have a remembered answer.
		} else if allowed {
			return nil
		}
	}
	if failure != nil {
		return reviewFailure("Authorization error "+about, failure)
	}
	return refuse(http.StatusForbidden, "Forbidden %s", about)
}

func (a *auth) allowed(r *http.Request, caller user, verb, subresource string) (bool, error) {
	question := authorizationv1.SubjectAccessReviewSpec{
		User: caller.Username, UID: caller.UID, Groups: caller.Groups, Extra: map[string]authorizationv1.ExtraValue{},
		ResourceAttributes: &authorizationv1.ResourceAttributes{
			Verb: verb, Version: "v1", Resource: "nodes", Subresource: subresource, Name: a.options.NodeName,
		},
	}
	for key, values := range caller.Extra {
		question.Extra[key] = authorizationv1.ExtraValue(values)
	}
	key, err := json.Marshal(question)
	if err != nil {
		return false, err
	}
	_, allowed, err := a.permissions.ask(r, sha256.Sum256(key), func(ctx context.Context) (struct{}, bool, error) {
		status, err := a.reviewer.ReviewAccess(ctx, question)
		return struct{}{}, status.Allowed && !status.Denied, err
	})
	return allowed, err
}

// reviewFailure keeps the API server's address and errors from a caller who may be anyone.
func reviewFailure(message string, err error) error {
	switch {
	case errors.Is(err, errTooManyReviews):
		return refuse(http.StatusTooManyRequests, "%s: %v", message, err)
	case errors.Is(err, errNoAPI):
		return fmt.Errorf("%s: %w", message, err)
	}
	return fmt.Errorf("%s: the API server gave no answer to the review", message)
}
