package server

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
)

// doorman knows the tokens that begin with "good", until it revokes them, and allows their users everything.
type doorman struct {
	reviews atomic.Int64
	revoked atomic.Bool
}

func (d *doorman) ReviewToken(_ context.Context, token string) (authenticationv1.TokenReviewStatus, error) {
	d.reviews.Add(1)
	return authenticationv1.TokenReviewStatus{Authenticated: strings.HasPrefix(token, "good") && !d.revoked.Load(), User: user{Username: token}}, nil
}

func (*doorman) ReviewAccess(context.Context, authorizationv1.SubjectAccessReviewSpec) (authorizationv1.SubjectAccessReviewStatus, error) {
	return authorizationv1.SubjectAccessReviewStatus{Allowed: true}, nil
}

const tokenTTL = 5 * time.Second

func (d *doorman) door() http.Handler {
	options := AuthOptions{Tokens: true, TokenTTL: tokenTTL, AuthorizedTTL: tokenTTL, UnauthorizedTTL: tokenTTL}
	return newAuth(options, d, nil).guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
}

func from(address string) func(*http.Request) {
	return func(r *http.Request) { r.RemoteAddr = address + ":1" }
}

// flood has so many callers at one address try a new bad token as soon as they have an answer, until the test ends.
func flood(t *testing.T, door http.Handler, callers int) {
	var flooding sync.WaitGroup
	t.Cleanup(flooding.Wait)
	for caller := range callers {
		flooding.Go(func() {
			for try := 0; t.Context().Err() == nil; try++ {
				call(door, "GET /metrics", from("10.0.0.1"), bearer(fmt.Sprint("bad", caller, try)))
				time.Sleep(100 * time.Millisecond)
			}
		})
	}
}

func TestAFloodOfBadTokensLocksNobodyOutAndSparesTheAPIServer(t *testing.T) {
	for name, c := range map[string]struct {
		flooders       int
		token, address string
		within         time.Duration
	}{
		"known, at the flood's address": {1000, "good-known", "10.0.0.1", 0},
		"new, at another address":       {1000, "good-new", "10.0.0.2", 50 * time.Millisecond},
		"new, at the flood's address":   {100, "good-new", "10.0.0.1", 3 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				api := &doorman{}
				door, began := api.door(), time.Now()
				expect(t, door, map[string]string{"GET /metrics": "200"}, bearer("good-known"))
				flood(t, door, c.flooders)
				time.Sleep(tokenTTL + time.Second + time.Millisecond)
				asked := time.Now()
				expect(t, door, map[string]string{"GET /metrics": "200"}, from(c.address), bearer(c.token))
				if waited := time.Since(asked); waited > c.within {
					t.Errorf("waited %v", waited)
				}
				if got := api.reviews.Load(); float64(got) > 2+reviewBurst+reviewsPerSecond*time.Since(began).Seconds() {
					t.Errorf("%d reviews in %v", got, time.Since(began))
				}
			})
		})
	}
}

func TestAKnownCallerIsReviewedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := &doorman{}
		door := api.door()
		expect(t, door, map[string]string{"GET /metrics": "200"}, bearer("good"))
		api.revoked.Store(true)
		time.Sleep(tokenTTL)
		expect(t, door, map[string]string{"GET /metrics": "401", "GET /pods": "401"}, bearer("good"))
	})
}

func TestACallerWhoLeavesTheLineFailsNoOtherWithItsToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		door := new(doorman).door()
		flood(t, door, 100)
		time.Sleep(time.Second)
		impatient, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		go call(door, "GET /metrics", from("10.0.0.1"), bearer("good"), func(r *http.Request) { *r = *r.WithContext(impatient) })
		synctest.Wait()
		expect(t, door, map[string]string{"GET /metrics": "200"}, bearer("good"))
	})
}
