package kube_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/base/retry"
	"cleat/internal/kube"
	"cleat/internal/kube/kubetest"
)

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Namespace: "ns", Name: name} }

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func verbs(calls []kubetest.Call) string {
	var all []string
	for _, call := range calls {
		all = append(all, call.Verb)
	}
	return strings.Join(all, " ")
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// followPods returns a function that tells what the handler has heard since it was last called.
func followPods(t *testing.T, client *kube.Client) func() string {
	var mu sync.Mutex
	var heard []string
	hear := func(what string, pods ...*v1.Pod) {
		mu.Lock()
		defer mu.Unlock()
		for _, pod := range pods {
			what += " " + pod.Name
			expect(t, "managed fields", len(pod.ManagedFields), 0)
		}
		heard = append(heard, what)
	}
	go kube.Follow(t.Context(), client, kube.Selection{Resource: "pods", Fresh: true}, kube.Handler[*v1.Pod]{
		Listed:  func(all []*v1.Pod) { hear("listed", all...) },
		Changed: func(pod *v1.Pod) { hear("changed", pod) },
		Deleted: func(pod *v1.Pod) { hear("deleted", pod) },
	})
	return func() string {
		synctest.Wait()
		mu.Lock()
		defer mu.Unlock()
		defer func() { heard = nil }()
		return strings.Join(heard, ", ")
	}
}

func TestFollowResumesAWatchAndListsAfterAGap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		managed := &v1.Pod{ObjectMeta: named("a")}
		managed.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: "someone"}}
		server.Put("pods", managed)
		client := server.Client()
		heard := followPods(t, client)
		expect(t, "at first", heard(), "listed a")
		expect(t, "version of a fresh list", server.Calls()[0].Version, "")

		server.EndWatches()
		server.Put("pods", managed)
		server.Put("pods", &v1.Pod{ObjectMeta: named("b")})
		server.Delete("pods", "ns", "a")
		pass(time.Second)
		expect(t, "after the watch ended", heard(), "changed a, changed b, deleted a")
		expect(t, "requests", verbs(server.Calls()), "watch")

		server.Stop()
		server.Delete("pods", "ns", "b")
		server.Put("pods", &v1.Pod{ObjectMeta: named("c")})
		pass(time.Hour)
		expect(t, "reachable in the outage", client.State().Reachable, false)
		server.Start()
		pass(4 * time.Second)
		expect(t, "after the outage", heard(), "listed c")
		expect(t, "reachable", client.State().Reachable, true)
		expect(t, "watches", client.State().Watches, 1)
	})
}

func TestAnOutageCostsTheSameWithManyWatches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		client := server.Client()
		for range 200 {
			followPods(t, client)
		}
		synctest.Wait()
		server.Stop()
		pass(10 * time.Second)
		server.Calls()
		pass(100 * time.Second)
		if n := len(server.Calls()); n < 30 || n > 100 {
			t.Errorf("%d attempts in 100 s, want about 50", n)
		}
		server.Start()
		pass(5 * time.Second)
		expect(t, "watches", client.State().Watches, 200)
	})
}

func TestFollowObeysAServerThatShedsLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		server.Refuse(func(kubetest.Call) error { return apierrors.NewTooManyRequests("busy", 20) })
		followPods(t, server.Client())
		pass(9 * time.Second)
		expect(t, "requests", verbs(server.Calls()), "list")
	})
}

func TestFollowStartsOverWhenHistoryHasGoneBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		server.Put("pods", &v1.Pod{ObjectMeta: named("a")})
		heard := followPods(t, server.Client())
		heard()
		refusedWatch := false
		server.Refuse(func(call kubetest.Call) error {
			if call.Version == "" || call.Verb == "watch" && refusedWatch {
				return nil
			}
			refusedWatch = true
			err := apierrors.NewTimeoutError("Too large resource version", 1)
			err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: metav1.CauseTypeResourceVersionTooLarge}}
			return err
		})
		server.EndWatches()
		pass(5 * time.Second)
		expect(t, "heard", heard(), "listed a")
	})
}

func TestBackoffDoublesToItsLimit(t *testing.T) {
	var got []time.Duration
	for _, failures := range []int{1, 2, 3, 4, 1 << 30} {
		got = append(got, retry.Delay(failures, 1, 5))
	}
	expect(t, fmt.Sprint(got), slices.Equal(got, []time.Duration{1, 2, 4, 5, 5}), true)
}
