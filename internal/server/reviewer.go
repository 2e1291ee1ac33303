package server

import (
	"context"
	"errors"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"

	"cleat/internal/kube"
)

// Reviewer says whose a token is, and what a user may do.
type Reviewer interface {
	ReviewToken(ctx context.Context, token string) (authenticationv1.TokenReviewStatus, error)
	ReviewAccess(ctx context.Context, question authorizationv1.SubjectAccessReviewSpec) (authorizationv1.SubjectAccessReviewStatus, error)
}

// APIReviewer asks the API server, past the client's rate limit.
type APIReviewer struct{ Client *kube.Client }

// ReviewToken implements Reviewer.
func (r APIReviewer) ReviewToken(ctx context.Context, token string) (authenticationv1.TokenReviewStatus, error) {
	var reply authenticationv1.TokenReview
	err := r.Client.Authentication().Post().Resource("tokenreviews").Throttle(nil).
		Body(&authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}).Do(ctx).Into(&reply)
	return reply.Status, err
}

// ReviewAccess implements Reviewer.
func (r APIReviewer) ReviewAccess(ctx context.Context, question authorizationv1.SubjectAccessReviewSpec) (authorizationv1.SubjectAccessReviewStatus, error) {
	var reply authorizationv1.SubjectAccessReview
	err := r.Client.Authorization().Post().Resource("subjectaccessreviews").Throttle(nil).
		Body(&authorizationv1.SubjectAccessReview{Spec: question}).Do(ctx).Into(&reply)
	return reply.Status, err
}

// NoReviewer is for a node without an API server. Every review fails.
type NoReviewer struct{}

var errNoAPI = errors.New("the agent has no kubeconfig, so there is no API server to ask")

// ReviewToken implements Reviewer.
func (NoReviewer) ReviewToken(context.Context, string) (authenticationv1.TokenReviewStatus, error) {
	return authenticationv1.TokenReviewStatus{}, errNoAPI
}

// ReviewAccess implements Reviewer.
func (NoReviewer) ReviewAccess(context.Context, authorizationv1.SubjectAccessReviewSpec) (authorizationv1.SubjectAccessReviewStatus, error) {
	return authorizationv1.SubjectAccessReviewStatus{}, errNoAPI
}
