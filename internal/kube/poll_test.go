package kube_test

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/kube"
	"cleat/internal/kube/kubetest"
)

func polling(t *testing.T, ttl time.Duration, test func(t *testing.T, server *kubetest.Server, objects *kube.Objects)) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		server.Put("configmaps", settings("a"))
		objects := kube.NewObjects(server.Client())
		objects.Poll(kube.Polling{Period: time.Minute, TTL: func() time.Duration { return ttl }})
		test(t, server, objects)
	})
}

func TestGetReadsAtEachUseAndNeverWatches(t *testing.T) {
	polling(t, 0, func(t *testing.T, server *kubetest.Server, objects *kube.Objects) {
		changes := hold(t, objects, podUsing("1", "settings"))
		expect(t, "value", value(t, objects), "a")
		server.Put("configmaps", settings("b"))
		expect(t, "at once", value(t, objects), "b")
		server.Put("configmaps", settings("c"))
		pass(90 * time.Second)
		expect(t, "notices to its volume", changes.Load(), 2)
		server.Delete("configmaps", "ns", "settings")
		expect(t, "after deletion", value(t, objects), "not found")
		for _, call := range server.Calls("configmaps") {
			expect(t, "verb and version", call.Verb+call.Version, "get")
		}
	})
}

func TestCacheServesOldPodsButReadsForANewOne(t *testing.T) {
	polling(t, 5*time.Minute, func(t *testing.T, server *kubetest.Server, objects *kube.Objects) {
		hold(t, objects, podUsing("1", "settings"))
		expect(t, "value", value(t, objects), "a")
		server.Put("configmaps", settings("b"))
		pass(4 * time.Minute)
		expect(t, "within the TTL", value(t, objects), "a")
		hold(t, objects, podUsing("2", "settings"))
		expect(t, "for a new pod", value(t, objects), "b")
		expect(t, "requests", verbs(server.Calls("configmaps")), "get get")
		server.Put("configmaps", settings("c"))
		pass(5 * time.Minute)
		expect(t, "past the TTL", value(t, objects), "c")
	})
}

func TestANewPodNeverGetsAnOldRead(t *testing.T) {
	for _, ttl := range []time.Duration{0, time.Hour} {
		polling(t, ttl, func(t *testing.T, server *kubetest.Server, objects *kube.Objects) {
			hold(t, objects, podUsing("1", "settings"))
			expect(t, "value", value(t, objects), "a")
			server.Stop()
			server.Put("configmaps", settings("b"))
			expect(t, "a running pod in an outage", value(t, objects), "a")
			changes := hold(t, objects, podUsing("2", "settings"))
			expect(t, "a new pod is refused", strings.HasPrefix(value(t, objects), "cannot read"), true)
			server.Start()
			pass(10 * time.Second)
			expect(t, "notices", changes.Load(), 1)
			expect(t, "after the outage", value(t, objects), "b")
		})
	}
}

func TestOnlyWhatAVolumeShowsIsReadAgain(t *testing.T) {
	polling(t, 0, func(t *testing.T, server *kubetest.Server, objects *kube.Objects) {
		pod := podUsing("1", "")
		pod.Spec.Containers = []v1.Container{{EnvFrom: []v1.EnvFromSource{{
			ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}},
		}}}}
		hold(t, objects, pod)
		pass(time.Hour)
		expect(t, "requests", verbs(server.Calls("configmaps")), "get")
	})
}

func TestTheNodeNamesTheTTL(t *testing.T) {
	for annotation, want := range map[string]time.Duration{"": time.Minute, "0": 0, "15": 15 * time.Second} {
		node := &v1.Node{}
		node.Annotations = map[string]string{v1.ObjectTTLAnnotationKey: annotation}
		expect(t, annotation, kube.CacheTTL(node), want)
	}
}
