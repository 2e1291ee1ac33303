package image

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/image/credential"
)

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestPolicies(t *testing.T) {
	for _, c := range []struct {
		image          string
		policy         v1.PullPolicy
		reason, events string
		calls          int
	}{
		{"here", v1.PullIfNotPresent, "", "Pulled", 1},
		{"here", v1.PullNever, "", "Pulled", 1},
		{"here", v1.PullAlways, "", "Pulling Pulled", 3},
		{"new:1", v1.PullIfNotPresent, "", "Pulling Pulled", 3},
		{"new", v1.PullNever, "ErrImageNeverPull", "ErrImageNeverPull Failed", 1},
		{"private", v1.PullAlways, "ErrImagePull", "Pulling Failed Failed", 2},
		{"Not A Name", v1.PullAlways, "InvalidImageName", "InspectFailed Failed", 0},
		{"damaged", v1.PullIfNotPresent, "ImageInspectError", "InspectFailed Failed", 1},
		{"damaged", v1.PullAlways, "", "Pulling Pulled", 3},
		{"unreachable", v1.PullIfNotPresent, "ImageInspectError", "", 1},
		{"unsigned", v1.PullAlways, "SignatureValidationFailed", "Pulling Failed Failed", 2},
	} {
		n := newNode(t)
		n.add("here")
		what := fmt.Sprint(c.image, " ", c.policy)
		expect(t, what, n.start(t).try(t.Context(), c.image, c.policy), c.reason)
		expect(t, what, strings.Join(n.events, " "), c.events)
		expect(t, what, n.statuses+n.pulls, c.calls)
	}
}

func TestFailuresNameTheirCause(t *testing.T) {
	for _, c := range []struct {
		image  string
		policy v1.PullPolicy
		want   podspec.Cause
	}{
		{"new", v1.PullNever, podspec.ImageNotOnNode},
		{"private", v1.PullAlways, podspec.RegistryDenied},
		{"Not A Name", v1.PullAlways, podspec.ImageNameInvalid},
	} {
		_, err := newNode(t).start(t).Ensure(t.Context(), &v1.Pod{}, &v1.Container{Image: c.image, ImagePullPolicy: c.policy}, nil)
		expect(t, c.image, podspec.ProblemOf(err, "").Cause, c.want)
	}
}

func TestOnlyAMissingTagIsDefaulted(t *testing.T) {
	digest := "@sha256:" + strings.Repeat("a", 64)
	for given, want := range map[string]string{"a": "a:latest", "r:5000/a": "r:5000/a:latest", "a:1": "a:1", "a" + digest: "a" + digest} {
		n, err := parseName(given)
		expect(t, given, fmt.Sprint(n.tagged, " ", err), want+" <nil>")
	}
}

func TestOnlyMountedImageVolumesArePulled(t *testing.T) {
	n := newNode(t)
	pod := &v1.Pod{}
	for _, name := range []string{"a", "b"} {
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: v1.VolumeSource{Image: &v1.ImageVolumeSource{Reference: name}}})
	}
	got, err := n.start(t).Ensure(t.Context(), pod, &v1.Container{Image: "main", VolumeMounts: []v1.VolumeMount{{Name: "b"}}}, nil)
	expect(t, "images", fmt.Sprint(got.Ref, got.Volumes, err, n.pulls), "main-idmap[b:b-id] <nil> 2")
}

func TestAPullLastsAsLongAsItsLastUser(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		m := n.start(t)
		var leave [2]context.CancelFunc
		for i := range leave {
			var ctx context.Context
			ctx, leave[i] = context.WithCancel(t.Context())
			go func() { expect(t, "outcome", m.try(ctx, "slow", v1.PullAlways), "context canceled") }()
		}
		synctest.Wait()
		expect(t, "pulls for two pods", n.pulls, 1)
		expect(t, "another image meanwhile", m.try(t.Context(), "other", v1.PullAlways), "")
		for i, want := range []int{1, 0} {
			leave[i]()
			synctest.Wait()
			expect(t, "pulls under way", n.pulling, want)
		}
		close(n.release)
		expect(t, "a later pod", m.try(t.Context(), "slow", v1.PullAlways), "")
	})
}

func TestLimitsOnPulls(t *testing.T) {
	for want, edit := range map[int]func(*node){
		1:  func(n *node) { n.options.SerializeImagePulls = true },
		3:  func(n *node) { n.options.MaxParallelImagePulls = 3 },
		10: func(*node) {}, // the burst
	} {
		synctest.Test(t, func(t *testing.T) {
			n := newNode(t)
			edit(n)
			m := n.start(t)
			var pods sync.WaitGroup
			for i := range 12 {
				pods.Go(func() { expect(t, "outcome", m.try(t.Context(), fmt.Sprint("slow", i), v1.PullAlways), "") })
			}
			synctest.Wait()
			expect(t, "pulls under way", n.pulling, want)
			close(n.release)
			pods.Wait()
		})
	}
}

func TestACachedPrivateImageStillNeedsCredentials(t *testing.T) {
	n, ctx := newNode(t), t.Context()
	m := n.start(t)
	expect(t, "the second secret", m.try(ctx, "private", v1.PullIfNotPresent, "wrong", "right"), "")
	for _, m := range []*Collector{m, n.start(t)} {
		expect(t, "no secret", m.try(ctx, "private", v1.PullIfNotPresent), "ErrImagePull")
		expect(t, "a wrong secret", m.try(ctx, "private", v1.PullIfNotPresent, "wrong"), "ErrImagePull")
		expect(t, "no secret and no pull", m.try(ctx, "private", v1.PullNever), "ErrImageNeverPull")
		expect(t, "by its ID", m.try(ctx, "private-id", v1.PullNever), "ErrImageNeverPull")
		expect(t, "the same login, and another spelling", m.try(ctx, "docker.io/library/private", v1.PullNever, "right-copy"), "")
	}
	path := filepath.Join(n.options.Root, pulledDir, recordKey("private-id"))
	if record, err := os.ReadFile(path); err != nil || strings.Contains(string(record), `"password"`) {
		t.Errorf("got the record %s, %v", record, err)
	}
	expect(t, "damaging the record", os.WriteFile(path, []byte("{"), 0o600), nil)
	expect(t, "a damaged record", n.start(t).try(ctx, "private", v1.PullNever), "ErrImageNeverPull")
}

func TestACrashDuringAPullOpensNothing(t *testing.T) {
	n := newNode(t)
	private, _ := parseName("private")
	expect(t, "intent", n.start(t).access.intend(private), nil)
	n.add("private")
	m := n.start(t)
	expect(t, "after the crash", m.try(t.Context(), "private", v1.PullNever), "ErrImageNeverPull")
	n.containers = []*runtimeapi.Container{{ImageRef: "private-id"}}
	expect(t, "settling", m.Reclaim(t.Context()), nil)
	m = n.start(t)
	expect(t, "intents left", len(m.access.pulling), 0)
	expect(t, "after settling", m.try(t.Context(), "private", v1.PullNever), "ErrImageNeverPull")
}

func TestPreloadedImagesByPolicy(t *testing.T) {
	for policy, want := range map[v1beta1.ImagePullCredentialsVerificationPolicy]int{
		v1beta1.NeverVerify: 0, v1beta1.NeverVerifyPreloadedImages: 0, v1beta1.NeverVerifyAllowlistedImages: 1, v1beta1.AlwaysVerify: 2,
	} {
		n := newNode(t)
		n.options.ImagePullCredentialsVerificationPolicy, n.options.PreloadedImagesVerificationAllowlist = policy, []string{"r.example/*"}
		m := n.start(t)
		for _, image := range []string{"r.example/a", "r.example.other/a", "r.example/a"} {
			n.add(image)
			m.try(t.Context(), image, v1.PullIfNotPresent)
		}
		expect(t, string(policy), n.pulls, want)
	}
}

func TestAnAllowlistOpensWhatItNames(t *testing.T) {
	for pattern, want := range map[string]string{"private": "", "docker.io/library/private": "ErrImageNeverPull", "docker.io/*": "ErrImageNeverPull"} {
		n := newNode(t)
		n.options.ImagePullCredentialsVerificationPolicy, n.options.PreloadedImagesVerificationAllowlist = v1beta1.NeverVerifyAllowlistedImages, []string{pattern}
		n.add("private")
		m := n.start(t)
		expect(t, pattern+", preloaded", m.try(t.Context(), "private:latest", v1.PullNever), want)
		expect(t, "another pod's pull", m.try(t.Context(), "private", v1.PullAlways, "right"), "")
		expect(t, pattern+", pulled", m.try(t.Context(), "private:latest", v1.PullNever), want)
	}
}

func TestAnAllowlistNamesOnlyRepositories(t *testing.T) {
	for pattern, valid := range map[string]bool{
		"r.example/a": true, "r.example:5000/a/*": true, "a": true,
		"": false, "*": false, "/*": false, "r.example/": false, "r.example/a*": false, "r.example/*/a": false,
		"r.example/a:1": false, "r.example/a ": false, "r.example/a@sha256:" + strings.Repeat("a", 64): false,
	} {
		_, err := openAccess(Options{Root: t.TempDir(), PreloadedImagesVerificationAllowlist: []string{pattern}})
		expect(t, pattern, err == nil, valid)
	}
}

func TestWhatProvesAccess(t *testing.T) {
	secret := func(uid types.UID, password string) credential.Credential {
		return credential.Credential{Login: credential.Login{Password: password}, Secret: &credential.Owner{UID: uid, Namespace: "ns", Name: "s"}}
	}
	account := func(uid types.UID) credential.Credential {
		return credential.Credential{Account: &credential.Owner{UID: uid, Namespace: "ns", Name: "a"}}
	}
	for what, c := range map[string]struct {
		pulledWith, has credential.Credential
		want            bool
	}{
		"a Secret that was rotated":      {secret("1", "old"), secret("1", "new"), true},
		"another Secret of that name":    {secret("1", "old"), secret("2", "new"), false},
		"the same account":               {account("1"), account("1"), true},
		"another account of that name":   {account("1"), account("2"), false},
		"an account, and not the Secret": {secret("1", "old"), account("1"), false},
		"an image that all may pull":     {credential.Credential{}, secret("1", "any"), true},
	} {
		n := newNode(t)
		image, m := n.add("private"), n.start(t)
		private, _ := parseName("private")
		expect(t, what, m.access.grant(image.GetId(), private, c.pulledWith), nil)
		expect(t, what, m.access.allows(image, private, func() []credential.Credential { return []credential.Credential{c.has} }), c.want)
	}
}

func TestTooLittleToCollectIsAnEvent(t *testing.T) {
	n := newNode(t)
	for i := range 9 {
		n.add(fmt.Sprint("pinned", i)).Pinned = true
	}
	expect(t, "collecting", n.start(t).collect(t.Context()), nil)
	expect(t, "events", strings.Join(n.events, " "), "FreeDiskSpaceFailed")
}

func TestCollectionTakesTheLeastRecentlyUsedAndNothingNeeded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, ctx := newNode(t), t.Context()
		c := n.start(t)
		for _, image := range []string{"pause", "running", "mounted", "waiting"} {
			n.add(image)
		}
		n.add("pinned").Pinned = true
		n.containers = []*runtimeapi.Container{{ImageRef: "running-id"}}
		n.pods = []*podview.Pod{{Active: true, Pod: &v1.Pod{Spec: v1.PodSpec{InitContainers: []v1.Container{{Image: "waiting"}}}}}}
		const needed = "mounted pause pinned running waiting"
		for _, image := range []string{"b", "a", "c"} {
			c.try(ctx, image, v1.PullAlways)
			time.Sleep(time.Hour)
		}
		expect(t, "collecting", c.collect(ctx), nil)
		expect(t, "at 80%", n.held(), "a b c "+needed)
		c.try(ctx, "d", v1.PullAlways)
		time.Sleep(time.Minute)
		expect(t, "collecting", c.collect(ctx), nil)
		expect(t, "at 90%", n.held(), "a c d "+needed)
		expect(t, "reclaiming", c.Reclaim(ctx), nil)
		expect(t, "all but the young", n.held(), "d "+needed)

		c.options.ImageMaximumGCAge = time.Hour
		c.knowsAllPods = func() bool { return false }
		time.Sleep(2 * time.Hour)
		expect(t, "collecting", c.collect(ctx), nil)
		expect(t, "while some pods are unknown", n.held(), "d "+needed)
		c.knowsAllPods = func() bool { return true }
		running, stop := context.WithTimeout(ctx, 2*time.Hour)
		defer stop()
		c.Run(running)
		expect(t, "by age", n.held(), needed)
		expect(t, "records left", len(c.access.keys()), 0)
	})
}

func TestAPanicInAPullFailsOnlyThatPull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, ctx := newNode(t), t.Context()
		n.options.SerializeImagePulls = true
		m := n.start(t)
		expect(t, "the pull", m.try(ctx, "buggy", v1.PullAlways, "right"), "ErrImagePull")
		expect(t, "another pod's, which needs the slot", m.try(ctx, "other", v1.PullAlways), "")
		expect(t, "what it left, without the secret", m.try(ctx, "buggy", v1.PullNever), "ErrImageNeverPull")
		expect(t, "pulls still marked", len(m.access.pulling), 0)
	})
}

func TestAMissingPullSecretIsAWarningOnlyIfThePullFails(t *testing.T) {
	for image, want := range map[string]string{"public": "Pulling Pulled", "private": "Pulling Failed Failed FailedToRetrieveImagePullSecret"} {
		n := newNode(t)
		n.start(t).try(t.Context(), image, v1.PullAlways, "missing")
		expect(t, image, strings.Join(n.events, " "), want)
	}
}

func TestOnlyARepeatedFailureOfCollectionIsAnEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t)
		c := n.start(t)
		ctx, stop := context.WithCancel(t.Context())
		outcomes := []error{os.ErrClosed, nil, os.ErrClosed, os.ErrClosed, nil}
		c.diskUsage = func(string) (uint64, uint64, error) {
			outcome := outcomes[0]
			if outcomes = outcomes[1:]; len(outcomes) == 0 {
				stop()
			}
			return 100, 100, outcome
		}
		c.Run(ctx)
		expect(t, "events", strings.Join(n.events, " "), "ImageGCFailed")
	})
}

func TestCollectionComesEveryFiveMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newNode(t).start(t)
		ctx, stop := context.WithTimeout(t.Context(), 16*time.Minute)
		defer stop()
		began := time.Now()
		var passes []string
		c.diskUsage = func(string) (uint64, uint64, error) {
			passes = append(passes, time.Since(began).String())
			return 100, 100, nil
		}
		c.Run(ctx)
		expect(t, "passes", strings.Join(passes, " "), "5m0s 10m0s 15m0s")
	})
}

func TestOnlyWhatAPodHasRunIsReusedAndSpared(t *testing.T) {
	n, ctx := newNode(t), t.Context()
	n.gc.ImageMinimumGCAge = 0
	n.add("till") // the pod ran this before its tag moved on
	n.add("private")
	n.add("unused")
	m, c := n.start(t), &v1.Container{Image: "private", ImagePullPolicy: v1.PullAlways}
	n.pods = []*podview.Pod{{
		Provisional: true, Pod: &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{*c}}},
		Marks: map[string]plan.Marks{"": {Images: plan.Pulled{"private": "till-id"}}},
	}}
	expect(t, "reclaiming", m.Reclaim(ctx), nil)
	expect(t, "what a pod needs to come back", n.held(), "private till")
	for ran, want := range map[string]string{"till-id": "till-id", "gone-id": "", "": ""} {
		images, found, err := m.Reuse(ctx, &v1.Pod{}, c, nil, plan.Pulled{"private": ran})
		expect(t, "after "+ran, fmt.Sprint(images.Ref, found, err), fmt.Sprint(want, want != "", nil))
	}
	expect(t, "pulls", n.pulls, 0)
}

func TestQueuedPullsShareAnOutageOfTheirRegistry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pulls, began := newPulls(Options{SerializeImagePulls: true, OfflineRecovery: true}), time.Now()
		var waiting sync.WaitGroup
		for i, registry := range []string{"a", "a", "a", "b"} {
			waiting.Go(func() {
				_, _, err := pulls.join(t.Context(), fmt.Sprint(i), registry, func(context.Context) (*runtimeapi.Image, error) {
					time.Sleep(30 * time.Second)
					return nil, &podspec.Problem{Cause: podspec.RegistryUnreachable}
				})
				expect(t, "the cause", podspec.ProblemOf(err, "").Cause, podspec.RegistryUnreachable)
			})
		}
		waiting.Wait()
		expect(t, "one wait for each registry", time.Since(began), time.Minute)
	})
}
