package kube_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"cleat/internal/kube"
	"cleat/internal/kube/kubetest"
)

// insist repeats a request until it is served, as the most impatient caller would.
func insist(ctx context.Context, request func() *rest.Request) {
	for ctx.Err() == nil {
		attempt, cancel := context.WithTimeout(ctx, 15*time.Second)
		err := request().MaxRetries(0).Do(attempt).Error()
		cancel()
		if err == nil || apierrors.IsNotFound(err) {
			return
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func TestAnOverloadedServerIsSpared(t *testing.T) {
	status := func(c *kube.Client) *rest.Request {
		return c.Core().Put().Namespace("ns").Resource("pods").Name("a").SubResource("status")
	}
	for name, test := range map[string]struct {
		request func(*kube.Client) *rest.Request
		refusal error
		gap     time.Duration
	}{
		"status": {status, apierrors.NewTooManyRequests("busy", 20), 20 * time.Second},
		"token": {func(c *kube.Client) *rest.Request {
			return c.Core().Post().Namespace("ns").Resource("serviceaccounts").Name("a").SubResource("token").Body([]byte("{}"))
		}, apierrors.NewTimeoutError("busy", 7), 7 * time.Second},
		"read": {func(c *kube.Client) *rest.Request {
			return c.Storage().Get().Resource("csinodes").Name("a")
		}, apierrors.NewTooManyRequests("busy", 9), 9 * time.Second},
		"no Retry-After": {status, apierrors.NewServiceUnavailable("busy"), 5 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := kubetest.New(t)
				client := server.Client()
				var sent atomic.Int64
				server.Refuse(func(call kubetest.Call) error {
					if call.Resource == "leases" {
						return nil
					}
					sent.Add(1)
					return test.refusal
				})
				var callers sync.WaitGroup
				for range 100 {
					callers.Go(func() { insist(t.Context(), func() *rest.Request { return test.request(client) }) })
				}
				pass(30 * time.Second)
				sent.Store(0)
				pass(2 * time.Minute)
				if most := int64(2*time.Minute/test.gap) + 1; sent.Load() > most || sent.Load() < most/2 {
					t.Errorf("%d requests in two minutes, want about %d", sent.Load(), most)
				}

				began := time.Now()
				insist(t.Context(), func() *rest.Request { return client.Coordination().Put().Namespace("ns").Resource("leases").Name("a") })
				expect(t, "the lease's wait", time.Since(began), 0)
				server.Refuse(nil)
				callers.Wait()
				if took := time.Since(began); took > test.gap*5/4 {
					t.Errorf("all were served only %v after the overload", took)
				}
			})
		})
	}
}

func TestAWatchThatIsTurnedAwayWaitsAndDoesNotListAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		var last time.Time
		server.Refuse(func(call kubetest.Call) error {
			if call.Verb != "watch" {
				expect(t, "a list after a refusal", !last.IsZero(), false)
				return nil
			}
			expect(t, "too soon", time.Since(last) < 8*time.Second, false)
			last = time.Now()
			return apierrors.NewTooManyRequests("busy", 8)
		})
		go kube.Follow(t.Context(), server.Client(), kube.Selection{Resource: "nodes", Name: "a"}, kube.Handler[*v1.Node]{Listed: func([]*v1.Node) {}})
		pass(5 * time.Minute)
		expect(t, "it keeps trying", len(server.Calls()) > 20, true)
	})
}
