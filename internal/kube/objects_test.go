package kube_test

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/kube"
	"cleat/internal/kube/kubetest"
	"cleat/internal/pod/podspec"
)

var errForbidden = apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("no relationship found"))

func podUsing(uid types.UID, configMap string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: named(string(uid)), Spec: v1.PodSpec{ServiceAccountName: "default", Volumes: []v1.Volume{{
		VolumeSource: v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: configMap}}},
	}}}}
	pod.UID = uid
	return pod
}

func settings(value string) *v1.ConfigMap {
	return &v1.ConfigMap{ObjectMeta: named("settings"), Data: map[string]string{"key": value}}
}

// hold returns the count of change notices.
func hold(t *testing.T, objects *kube.Objects, pod *v1.Pod) *atomic.Int32 {
	var changes atomic.Int32
	objects.Hold(pod, func(podspec.Dependency) { changes.Add(1) })
	t.Cleanup(func() { objects.Release(pod.UID) })
	return &changes
}

func value(t *testing.T, objects *kube.Objects) string {
	synctest.Wait()
	found, err := objects.ConfigMapFor(t.Context(), podUsing("reader", ""), "settings")
	if apierrors.IsNotFound(err) {
		return "not found"
	} else if err != nil {
		return err.Error()
	}
	return found.Data["key"]
}

func TestPodsShareAWatchAndHearOfChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		client := server.Client()
		objects := kube.NewObjects(client)
		first, second := hold(t, objects, podUsing("1", "settings")), hold(t, objects, podUsing("2", "settings"))
		expect(t, "before it exists", value(t, objects), "not found")
		server.Put("configmaps", settings("a"))
		expect(t, "value", value(t, objects), "a")
		expect(t, "requests", verbs(server.Calls("configmaps")), "list watch")

		objects.Release("1")
		server.EndWatches()
		pass(5 * time.Second) // a list that shows nothing new is no change
		server.Delete("configmaps", "ns", "settings")
		expect(t, "after deletion", value(t, objects), "not found")
		expect(t, "notices to the first", first.Load(), 1)
		expect(t, "notices to the second", second.Load(), 2)

		objects.Release("2")
		synctest.Wait()
		expect(t, "watches left", client.State().Watches, 0)
		server.Put("configmaps", settings("b"))
		expect(t, "an object that nobody holds", value(t, objects), "b")
	})
}

func TestRefusalsAreRetriedAndNeverPassForAbsence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		server.Put("configmaps", settings("a"))
		objects, began := kube.NewObjects(server.Client()), time.Now()
		server.Refuse(func(kubetest.Call) error {
			if time.Since(began) < 50*time.Millisecond {
				return errForbidden
			}
			return nil
		})
		hold(t, objects, podUsing("1", "settings"))
		expect(t, "after a brief refusal", value(t, objects), "a")
		expect(t, "soon", time.Since(began) < 300*time.Millisecond, true)
		objects.Release("1")

		server.Refuse(func(kubetest.Call) error { return apierrors.NewNotFound(schema.GroupResource{}, "route") })
		changes := hold(t, objects, podUsing("2", "settings"))
		if got := value(t, objects); !strings.HasPrefix(got, "cannot read configmaps/ns/settings") {
			t.Errorf("got %q", got)
		}
		server.Refuse(nil)
		pass(5 * time.Second)
		expect(t, "notices of the late answer", changes.Load(), 1)
	})
}

func TestWatchesOfObjectsComeBackOneByOne(t *testing.T) {
	for name, outage := range map[string]time.Duration{"after an outage": time.Hour, "on another server": 0} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := kubetest.New(t)
				client := server.Client()
				objects := kube.NewObjects(client)
				for i := range 98 {
					hold(t, objects, podUsing(types.UID(strconv.Itoa(i)), strconv.Itoa(i)))
				}
				pass(time.Minute)
				if server.Stop(); outage > 0 {
					pass(outage)
				}
				server.Start()
				pass(5 * time.Second)
				if early := client.State().Watches; early > 30 {
					t.Errorf("%d watches are back within 5 s", early)
				}
				for i := range 10 {
					name := strconv.Itoa(i)
					server.Put("configmaps", &v1.ConfigMap{ObjectMeta: named(name)})
					server.Put("services", &v1.Service{ObjectMeta: named(name), Spec: v1.ServiceSpec{ClusterIP: "10.0.0.1"}})
					hold(t, objects, podUsing(types.UID("new-"+name), name))
					synctest.Wait()
					_, err := objects.ConfigMapFor(t.Context(), podUsing("reader", ""), name)
					services, _ := objects.Services(t.Context(), podUsing("reader", ""))
					expect(t, "a new pod sees the present", err == nil && len(services) == i+1, true)
				}
				pass(time.Minute)
				expect(t, "watches, without that of the Services", client.State().Watches, 99)
			})
		})
	}
}

func TestImmutableObjectsAreReadOncePerPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		objects := kube.NewObjects(server.Client())
		for _, version := range []string{"a", "b"} {
			frozen := settings(version)
			frozen.Immutable = new(true)
			server.Put("configmaps", frozen)
			hold(t, objects, podUsing(types.UID(version), "settings"))
			expect(t, "value", value(t, objects), version)
			expect(t, "requests", verbs(server.Calls("configmaps")), "list")
		}
	})
}

func TestAPodKeepsTheImmutableObjectThatItRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		objects := kube.NewObjects(server.Client())
		var pods []*v1.Pod
		for _, version := range []string{"first", "second"} {
			frozen := settings(version)
			frozen.Immutable = new(true)
			server.Put("configmaps", frozen)
			pods = append(pods, podUsing(types.UID(version), "settings"))
			hold(t, objects, pods[len(pods)-1])
			for _, pod := range pods {
				found, err := objects.ConfigMapFor(t.Context(), pod, "settings")
				if err != nil {
					t.Fatal(err)
				}
				expect(t, "value", found.Data["key"], string(pod.UID))
			}
		}
	})
}

func TestEveryKindOfReferenceIsWatched(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ref := func(name string) v1.LocalObjectReference { return v1.LocalObjectReference{Name: name} }
		pod := podUsing("1", "a")
		pod.Spec.RuntimeClassName, pod.Spec.ImagePullSecrets = new("b"), []v1.LocalObjectReference{ref("c"), {}}
		pod.Spec.InitContainers = []v1.Container{{EnvFrom: []v1.EnvFromSource{
			{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: ref("d")}}, {SecretRef: &v1.SecretEnvSource{LocalObjectReference: ref("e")}},
		}}}
		pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Env: []v1.EnvVar{
			{ValueFrom: &v1.EnvVarSource{ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: ref("f")}}},
			{ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: ref("g")}}},
		}}}}
		for _, source := range []v1.VolumeSource{
			{Secret: &v1.SecretVolumeSource{SecretName: "h"}},
			{CSI: &v1.CSIVolumeSource{NodePublishSecretRef: new(ref("i"))}},
			{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
				{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: ref("j")}}, {Secret: &v1.SecretProjection{LocalObjectReference: ref("k")}},
			}}},
		} {
			pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{VolumeSource: source})
		}
		server := kubetest.New(t)
		hold(t, kube.NewObjects(server.Client()), pod)
		synctest.Wait()
		watched := map[string][]string{}
		for _, call := range server.Calls() {
			if call.Verb == "watch" {
				watched[call.Resource] = append(watched[call.Resource], call.Name)
			}
		}
		for resource, want := range map[string]string{"configmaps": "a,d,f,j", "secrets": "c,e,g,h,i,k", "runtimeclasses": "b", "services": ",kubernetes"} {
			expect(t, resource, strings.Join(slices.Sorted(slices.Values(watched[resource])), ","), want)
		}
	})
}

func TestServices(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		for _, s := range [][3]string{
			{"default", "kubernetes", "10.0.0.1"}, {"default", "other", "10.0.0.2"}, {"ns", "web", "10.0.0.3"}, {"ns", "headless", "None"},
		} {
			server.Put("services", &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: s[0], Name: s[1]}, Spec: v1.ServiceSpec{ClusterIP: s[2]}})
		}
		objects := kube.NewObjects(server.Client())
		for _, c := range []struct {
			namespace string
			links     bool
			want      string
		}{{"ns", false, "kubernetes "}, {"ns", true, "kubernetes web "}, {"default", true, "kubernetes other "}} {
			pod := podUsing("1", "")
			pod.Namespace, pod.Spec.EnableServiceLinks = c.namespace, &c.links
			hold(t, objects, pod)
			services, err := objects.Services(t.Context(), pod)
			var got strings.Builder
			for _, service := range services {
				got.WriteString(service.Name + " ")
			}
			expect(t, "error", err, nil)
			expect(t, "services", got.String(), c.want)
		}
	})
}

func TestTokensAreCachedRefreshedAndOutlastAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		objects, pod := kube.NewObjects(server.Client()), podUsing("1", "")
		hold(t, objects, pod)
		token := func() (string, time.Duration, error) {
			got, refreshAt, err := objects.Token(t.Context(), pod, "vault", new(int64(1000)))
			return got, time.Until(refreshAt), err
		}
		first, wait, err := token()
		if err != nil || wait < 780*time.Second || wait > 800*time.Second {
			t.Fatalf("refresh in %v, error %v", wait, err)
		}
		again, _, _ := token()
		expect(t, "cached", again, first)
		calls := server.Calls("serviceaccounts")
		if len(calls) != 1 || !strings.Contains(calls[0].Body, `"uid":"1"`) || !strings.Contains(calls[0].Body, `["vault"]`) {
			t.Errorf("requests: %v", calls)
		}

		server.Stop()
		pass(900 * time.Second)
		again, wait, _ = token()
		expect(t, "while still valid", again == first && wait > 0 && wait < time.Minute, true)
		pass(101 * time.Second)
		_, _, err = token()
		expect(t, "an error once it has expired", err != nil, true)
		server.Start()
		again, _, err = token()
		expect(t, "refreshed", err == nil && again != first, true)
	})
}

func TestWithoutAServerReadsFailClearly(t *testing.T) {
	objects, pod := kube.NoObjects{}, podUsing("1", "settings")
	_, configMap := objects.ConfigMapFor(t.Context(), pod, "settings")
	_, services := objects.Services(t.Context(), podUsing("reader", ""))
	_, _, token := objects.Token(t.Context(), pod, "", nil)
	for _, err := range []error{configMap, services, token} {
		expect(t, "ErrNoServer", errors.Is(err, kube.ErrNoServer), true)
	}
}

func TestServicesAreWatchedOnlyWhileContainersStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		client := server.Client()
		objects, pod := kube.NewObjects(client), podUsing("1", "")
		hold(t, objects, pod)
		starts := func(want int) {
			t.Helper()
			services, err := objects.Services(t.Context(), pod)
			expect(t, "error", err, nil)
			expect(t, "services", len(services), want)
		}
		starts(0)
		pass(2 * time.Minute)
		expect(t, "watches at rest", client.State().Watches, 1)
		server.Put("services", &v1.Service{ObjectMeta: named("web"), Spec: v1.ServiceSpec{ClusterIP: "10.0.0.1"}})
		starts(1)
		pass(2 * time.Minute)
		server.Stop()
		starts(1)
	})
}

func TestRenewingAWatchTakesOneRequestAndMissesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := kubetest.New(t)
		objects, pod := kube.NewObjects(server.Client()), podUsing("1", "settings")
		server.Put("configmaps", &v1.ConfigMap{ObjectMeta: named("settings")})
		hold(t, objects, pod)
		afterABreak := func(meanwhile func()) (requests int, err error) {
			pass(time.Minute)
			server.Calls()
			server.EndWatches()
			meanwhile()
			pass(time.Minute)
			_, err = objects.ConfigMapFor(t.Context(), pod, "settings")
			return len(server.Calls("configmaps")), err
		}
		if requests, err := afterABreak(func() {}); requests != 1 || err != nil {
			t.Errorf("with no change: %d requests, %v", requests, err)
		}
		if _, err := afterABreak(func() { server.Delete("configmaps", pod.Namespace, "settings") }); !apierrors.IsNotFound(err) {
			t.Errorf("after a deletion: %v", err)
		}
		if requests, err := afterABreak(func() { server.Put("configmaps", &v1.ConfigMap{ObjectMeta: named("settings")}) }); requests != 1 || err != nil {
			t.Errorf("after its return: %d requests, %v", requests, err)
		}
	})
}
