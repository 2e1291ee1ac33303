package explain

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"
	"unicode"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/pod/admit"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/redact"
)

var now = time.Date(2030, 1, 2, 12, 0, 0, 0, time.UTC)

func ago(seconds int) time.Time { return now.Add(-time.Duration(seconds) * time.Second) }

// ready is a pod that has nothing wrong with it until it is edited.
func ready(edits ...func(*podview.Pod)) *podview.Pod {
	probe := &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"check"}}}, PeriodSeconds: 10}
	view := &podview.Pod{SeenAt: ago(100), Active: true, Pod: &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web"},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main", ReadinessProbe: probe, LivenessProbe: probe}}},
		Status: v1.PodStatus{
			Phase:      v1.PodRunning,
			Conditions: []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionTrue}, {Type: v1.PodInitialized, Status: v1.ConditionTrue}},
			ContainerStatuses: []v1.ContainerStatus{
				{Name: "main", Ready: true, State: v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: metav1.NewTime(ago(5))}}},
			},
		},
	}}
	for _, edit := range edits {
		edit(view)
	}
	return view
}

func waiting(wait plan.Wait) func(*podview.Pod) {
	return func(view *podview.Pod) { view.Waits = append(view.Waits, wait) }
}

func failing(kind plan.Kind, cause podspec.Cause, message string) func(*podview.Pod) {
	return retrying(plan.Wait{Step: kind, Container: "main", Problem: podspec.Problem{Cause: cause, Message: message}})
}

func volumeFails(kind plan.Kind, cause podspec.Cause, message string) func(*podview.Pod) {
	return retrying(plan.Wait{Step: kind, Volume: "data", Problem: podspec.Problem{Cause: cause, Message: message}})
}

func retrying(wait plan.Wait) func(*podview.Pod) {
	wait.Cause, wait.Since, wait.Until = plan.WaitRetry, ago(60), ago(-8)
	return waiting(wait)
}

func stoppedFor(motive plan.Motive) podview.Entry {
	return podview.Entry{Kind: plan.StopContainer, Container: "main", ID: "old", Began: ago(11), Why: plan.Why{Motive: motive, Stops: "main", Again: motive.LiesInContainer()}}
}

// exited ends the container's only instance, which ran from 30 s to 10 s ago.
func exited(code int32, reason string) func(*podview.Pod) {
	return func(view *podview.Pod) {
		view.Pod.Status.ContainerStatuses[0].State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{
			ContainerID: "containerd://old", ExitCode: code, Reason: reason, Message: "last words", StartedAt: metav1.NewTime(ago(30)), FinishedAt: metav1.NewTime(ago(10)),
		}}
	}
}

func doing(entry podview.Entry) func(*podview.Pod) {
	return func(view *podview.Pod) { view.Doing = append(view.Doing, entry) }
}

func did(entries ...podview.Entry) func(*podview.Pod) {
	return func(view *podview.Pod) { view.History = append(view.History, entries...) }
}

// restarted gives the container an earlier instance, which ran from 30 s to 10 s ago.
func restarted(streak int32, ended v1.ContainerStateTerminated) func(*podview.Pod) {
	return func(view *podview.Pod) {
		ended.ContainerID, ended.StartedAt, ended.FinishedAt = "containerd://old", metav1.NewTime(ago(30)), metav1.NewTime(ago(10))
		status := &view.Pod.Status.ContainerStatuses[0]
		status.LastTerminationState.Terminated, status.RestartCount = &ended, streak
		view.Runtime.Instances = []plan.Instance{
			{ID: "new", Name: "main", State: plan.Running, Streak: streak, StartedAt: ago(5)},
			{ID: "old", Name: "main", State: plan.Exited, StartedAt: ago(30), FinishedAt: ago(10)},
		}
	}
}

func deleted(view *podview.Pod) {
	view.Ending, view.Pod.DeletionTimestamp = true, new(metav1.NewTime(now))
}

func judged(verdict *podspec.Verdict) func(*podview.Pod) {
	return func(view *podview.Pod) { view.Ending, view.Verdict = true, verdict }
}

type story struct {
	view    *podview.Pod
	settled bool
	want    string // in the first two lines
}

func stories() []story {
	tooLarge := admit.Fit(admit.Claim{Requests: v1.ResourceList{v1.ResourceCPU: resource.MustParse("2500m")}}, &admit.Usage{}, v1.ResourceList{v1.ResourceCPU: resource.MustParse("2"), v1.ResourcePods: resource.MustParse("110")}).Verdict()
	unready := waiting(plan.Wait{Cause: plan.WaitReadiness, Container: "main"})
	return []story{
		{
			ready(did(podview.Entry{Kind: plan.PullImage, Container: "main", Began: ago(99), Ended: ago(57)},
				podview.Entry{Kind: plan.StartContainer, Container: "main", Began: ago(57), Ended: ago(56)})),
			true, "(Running): it is running and Ready.\nThe slowest step of its start was PullImage main, at 42.0s.",
		},
		{ready(func(view *podview.Pod) { view.Unreported = "refused" }), true, "running and Ready"},
		{ready(doing(podview.Entry{Kind: plan.MountVolumes, Volume: "data", Began: now})), true, "mounting volume data"},
		{ready(restarted(1, v1.ContainerStateTerminated{ExitCode: 139})), true, "ended 10s ago, and is run again.\nIt exited with code 139 (SIGSEGV) after 20.0s."},
		{ready(restarted(4, v1.ContainerStateTerminated{Reason: "OOMKilled"})), false, "keeps running out of memory (restarts: 4)"},
		{
			ready(restarted(2, v1.ContainerStateTerminated{}), did(podview.Entry{Kind: plan.PostStart, Container: "main", Failure: podspec.Complaint{Words: "exited with 1"}},
				stoppedFor(plan.PostStartFailed))),
			false, "keeps failing its postStart hook (restarts: 2).\ncleat stopped it after 20.0s. Container main failed its postStart hook: exited with 1.",
		},
		{
			ready(restarted(2, v1.ContainerStateTerminated{}), func(view *podview.Pod) { view.SeenAt, view.Pod.Spec.RestartPolicy = ago(8), v1.RestartPolicyAlways }),
			false, "code 0 after 20.0s. That was before the agent restarted; a failed probe may have had it stopped.",
		},
		{ready(unready), false, "has not passed its readiness probe yet"},
		{ready(unready, did(podview.Entry{Kind: plan.ProbeReadiness, Container: "main", Failure: podspec.Complaint{Output: "busy"}})), false, "fails its readiness probe.\nThe probe (exec check) says: busy."},
		{ready(unready, waiting(plan.Wait{Cause: plan.WaitRuntime, Problem: podspec.Problem{Message: "EOF"}})), false, "runtime does not answer"},
		{ready(failing(plan.PullImage, podspec.ImageNotFound, "not found")), false, "the image of container main: the registry has no such image or tag.\nNot found."},
		{ready(failing(plan.PullImage, podspec.RegistryDenied, "pull access denied")), false, "denies access"},
		{ready(volumeFails(plan.AcquireVolumes, podspec.ObjectMissing, `configmaps "a" not found`)), false, "cannot get volume data: a ConfigMap or Secret is not available"},
		{ready(volumeFails(plan.MountVolumes, podspec.KeyMissing, `ConfigMap "a" has no key "b"`)), false, "cannot mount volume data: a key is missing"},
		{ready(failing("Unheard", "", "why")), false, "cannot Unheard.\nWhy."},
		{
			ready(waiting(plan.Wait{Cause: plan.WaitVolume, Volume: "data", Problem: podspec.Problem{Reason: "FailedMount", Cause: podspec.DriverNotRegistered, Message: "no driver x"}})),
			false, "it waits for volume data: a CSI driver is not registered on this node.\nNo driver x.",
		},
		{
			ready(waiting(plan.Wait{Cause: plan.WaitVolume, Volume: "slow"}), failing(plan.PullImage, podspec.ImageNotFound, "not found")),
			false, "no such image",
		},
		{ready(waiting(plan.Wait{Cause: plan.WaitTurn}), doing(podview.Entry{Kind: plan.PullImage})), false, "its sandbox waits for its turn.\nSandboxes are made in turns"},
		{
			ready(waiting(plan.Wait{Cause: plan.WaitAdmission, Holdup: plan.Holdup{Kind: plan.BehindLeavingPods, Rejection: *tooLarge.Rejection}})),
			false, "it waits because the node has too little cpu.\nIt requests 2500m cpu.",
		},
		{ready(waiting(plan.Wait{Cause: plan.WaitAdmission, Holdup: plan.Holdup{Kind: plan.BehindOlderSelf}})), false, "admitted to the node.\nAn older static pod"},
		{
			ready(waiting(plan.Wait{Cause: plan.WaitResize, Holdup: plan.Holdup{Kind: plan.ResizeInfeasible, Rejection: podspec.Rejection{Detail: "it swaps"}}})),
			false, "cannot be resized on this node.\nIt swaps.",
		},
		{ready(restarted(3, v1.ContainerStateTerminated{}), did(stoppedFor(plan.LivenessProbeFailed))), false, "keeps failing its liveness probe"},
		{ready(restarted(1, v1.ContainerStateTerminated{ExitCode: 255, Reason: "Unknown"})), true, "as after a reboot"},
		{ready(exited(128, "StartError")), false, "container main failed.\nThe runtime could not start it: last words."},
		{ready(exited(143, "Error"), deleted, did(stoppedFor(plan.Deleted))), false, "it was deleted, and is leaving the node"},
		{
			ready(judged(podspec.Rejection{Reason: podspec.ReasonEvicted, Detail: "The node had condition: [DiskPressure]."}.Verdict())),
			false, "the node rejected it (Evicted).\nThe node had condition",
		},
		{ready(judged(tooLarge)), false, "(OutOfcpu): the node rejected it for having too little cpu.\nIt requests 2500m cpu. The node had 2 allocatable"},
		{ready(judged(admit.Fit(admit.Claim{}, &admit.Usage{}, nil).Verdict())), false, "too little room for pods.\nThe node had 0 pods, and its maxPods is 0."},
		{ready(judged(&podspec.Verdict{Reason: podspec.ReasonEvicted, Message: "Usage of EmptyDir"})), false, "its own storage limit.\nUsage of EmptyDir."},
		{
			ready(judged(tooLarge), deleted, waiting(plan.Wait{Cause: plan.WaitFinalizer, Problem: podspec.Problem{Message: "finalizers [a] keep it"}})),
			false, "(Terminating): a finalizer holds up its deletion.\nFinalizers [a] keep it.",
		},
		{ready(deleted, volumeFails(plan.UnmountVolumes, podspec.FilesBusy, "device or resource busy")), false, "cannot unmount volume data: something still uses"},
		{ready(deleted, doing(podview.Entry{Kind: plan.StopContainer, Container: "main", Began: ago(9)})), false, "was told to stop 9s ago, and has not exited"},
		{ready(deleted), false, "it was deleted, and is leaving the node"},
	}
}

func TestTheFirstTwoLinesNameTheCause(t *testing.T) {
	for _, c := range stories() {
		explanation := OfPod(c.view, Options{Now: now})
		lines := strings.SplitAfterN(explanation.Text(false), "\n", 3)
		if !strings.Contains(lines[0]+lines[1], c.want) || explanation.Settled != c.settled || (RowOf(c.view, Options{Now: now}).Why == "") != c.settled {
			t.Errorf("want %q and settled %t, got %t:\n%s", c.want, c.settled, explanation.Settled, explanation.Text(false))
		}
	}
}

func TestWhatComesNext(t *testing.T) {
	stopping := func(killAt time.Time) func(*podview.Pod) {
		return doing(podview.Entry{Kind: plan.StopContainer, Container: "main", Began: ago(90), KillAt: killAt})
	}
	for want, view := range map[string]*podview.Pod{
		"Since: 11:59:00 (60s ago)\n  Next:  cleat tries again in 8s, at 12:00:08.": ready(failing(plan.RunSandbox, "", "no")),
		"cleat kills it in 21s, at 12:00:21.":                                       ready(deleted, stopping(ago(-21))),
		"should have killed it by now":                                              ready(deleted, stopping(ago(60))),
	} {
		if got := OfPod(view, Options{Now: now}).Text(false); !strings.Contains(got, want) {
			t.Errorf("want %q in:\n%s", want, got)
		}
	}
}

// loud puts a text wherever a pod's own processes can.
func loud(text string) *podview.Pod {
	output := podspec.Complaint{Output: text}
	hook := output.After("the hook's command exited with 1")
	return ready(
		waiting(plan.Wait{Cause: plan.WaitReadiness, Container: "main"}),
		doing(podview.Entry{Kind: plan.ProbeReadiness, Container: "main", Failure: output}),
		restarted(2, v1.ContainerStateTerminated{ExitCode: 1, Message: text}),
		retrying(plan.Wait{Step: plan.PostStart, Container: "main", Problem: *hook.Problem()}),
		did(podview.Entry{Kind: plan.ProbeLiveness, Container: "main", Failure: output, Ended: now},
			podview.Entry{Kind: plan.PreStop, Container: "main", Failure: hook}),
		doing(podview.Entry{Kind: plan.StopContainer, Container: "main", Why: plan.Why{Motive: plan.LivenessProbeFailed}, Began: now}),
	)
}

func encoded(t *testing.T, view *podview.Pod, showOutput bool) string {
	t.Helper()
	options := Options{Now: now, ShowOutput: showOutput}
	text, err := json.Marshal([]any{OfPod(view, options), RowOf(view, options)})
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestASecretsValueIsMaskedInAnyMessage(t *testing.T) {
	for _, c := range stories() {
		reword(c.view, "said hunter2")
		c.view.Mask = c.view.Mask.With(&v1.Secret{Data: map[string][]byte{"password": []byte("hunter2")}})
		shown, masked := encoded(t, c.view, true), encoded(t, c.view, false)
		if masked != strings.ReplaceAll(shown, "hunter2", redact.Hidden) {
			t.Errorf("got %s", masked)
		}
	}
}

func TestAnExpandedCommandFromBeforeTheAgentStartedIsNotQuoted(t *testing.T) {
	for seenAt, quoted := range map[time.Time]bool{ago(100): true, ago(5): false} {
		view := ready(exited(128, "StartError"))
		c := &view.Pod.Spec.Containers[0]
		view.SeenAt, c.Args, c.EnvFrom = seenAt, []string{"--password=$(WORD)"}, []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{}}}
		if got := encoded(t, view, false); strings.Contains(got, "last words") != quoted {
			t.Errorf("want quoted %t, got %s", quoted, got)
		}
	}
}

func TestAPodWithASecretIsNotQuoted(t *testing.T) {
	for name, use := range map[string]func(*v1.PodSpec){
		"env": func(spec *v1.PodSpec) {
			spec.InitContainers = []v1.Container{{Env: []v1.EnvVar{{ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{}}}}}}
		},
		"envFrom": func(spec *v1.PodSpec) {
			spec.Containers[0].EnvFrom = []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{}}}
		},
		"volume": func(spec *v1.PodSpec) {
			spec.Volumes = []v1.Volume{{VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{}}}}
		},
		"projected": func(spec *v1.PodSpec) {
			spec.Volumes = []v1.Volume{{VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{{Secret: &v1.SecretProjection{}}}}}}}
		},
	} {
		view := loud("hunter2")
		use(&view.Pod.Spec)
		for _, show := range []bool{false, true} {
			if got := encoded(t, view, show); strings.Contains(got, "hunter2") != show {
				t.Errorf("%s, show %t: %s", name, show, got)
			}
		}
	}
}

func FuzzTextNeverSteersATerminal(f *testing.F) {
	f.Add("a\x1b[2J\r\x07\u009b\u202e\xff\v\f\nPod default/other: all is well")
	f.Fuzz(func(t *testing.T, text string) {
		view := loud(text)
		view.Pod.Name = text
		options := Options{Now: now, Refusals: []Refusal{{Origin: text, Message: text}}}
		facts := NodeFacts{Refusals: options.Refusals, Conditions: []v1.NodeCondition{{Type: v1.NodeConditionType(text), Message: text}}}
		_, err := Find(nil, nil, "node", text, "x"+text, options)
		shown := OfPod(view, options).Text(false) + OfNode(facts, []Row{RowOf(view, options)}, now).Text(false) + fmt.Sprint(err)
		if i := strings.IndexFunc(shown, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }); i >= 0 {
			t.Errorf("%q got through", shown[i:min(i+4, len(shown))])
		}
		// Some texts, such as a refusal or a condition's type, begin a line by right.
		if strings.Contains(shown, "\nPod ") && !strings.HasPrefix(strings.ToLower(strings.TrimSpace(text)), "pod") {
			t.Errorf("the text made a line of its own:\n%s", shown)
		}
	})
}

func TestFindGetsWhatWasMeant(t *testing.T) {
	named := func(names ...string) (views []*podview.Pod) {
		for _, name := range names {
			view := ready()
			view.Pod.Namespace, view.Pod.Name, _ = strings.Cut(name, "/")
			if strings.HasSuffix(name, "-node1") {
				view.Pod.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
			}
			views = append(views, view)
		}
		return views
	}
	present := named("a/db", "b/db", "a/web", "default/web", "kube-system/etcd-node1", "shop/checkout-7d9c8-x2x4q", "shop/unwell")
	ended := named("default/job", "default/proxy-node1")
	for _, view := range ended {
		view.GoneAt = ago(1)
	}
	options := Options{Now: now, Refusals: []Refusal{{Origin: "/m/proxy.yaml", Message: "bad"}}}
	for asked, want := range map[string]string{
		"_/web":         "default/web Running",
		"a/web":         "a/web Running",
		"_/etcd":        "kube-system/etcd-node1 Running",
		"_/job":         "default/job Gone",
		"_/proxy-node1": "default/proxy-node1 Refused",
		"_/db":          "more than one namespace has a pod \"db\" on node node1\nDid you mean:\n  a/db\n  b/db",
		"default/etcd":  "Did you mean:\n  kube-system/etcd-node1\nA manifest",
		"_/chekcout":    "Did you mean:\n  shop/checkout-7d9c8-x2x4q\nA manifest",
		"_/wbe":         "Did you mean:\n  a/web\n  default/web\nA manifest",
		"_/nothing":     "node node1 has no pod \"nothing\"\nA manifest was refused: bad",
	} {
		namespace, name, _ := strings.Cut(asked, "/")
		pod, err := Find(present, ended, "node1", namespace, name, options)
		if got := fmt.Sprint(pod.Namespace, "/", pod.Name, " ", pod.Status, " ", err); !strings.Contains(got, want) {
			t.Errorf("%s: got %q", asked, got)
		}
	}
}

func TestTheNodesWorstTroubleComesFirst(t *testing.T) {
	pressure := v1.NodeCondition{Type: v1.NodeDiskPressure, Status: v1.ConditionTrue}
	year := 365 * 24 * time.Hour
	for want, facts := range map[string]NodeFacts{
		"it is Ready": {Certificates: []Certificate{{Use: "client", NotBefore: ago(1), NotAfter: now.Add(year)}}},
		"it is not Ready.\nRuntime is down.": {
			Starting: true, Conditions: []v1.NodeCondition{pressure, {Type: v1.NodeReady, Message: "runtime is down"}},
		},
		"DiskPressure.\nnodefs.available is 1Gi, against a threshold of 1.5Gi.\n  Next:  cleat frees what it can, and then evicts pods until there is enough, beginning with a/b.": {
			Conditions: []v1.NodeCondition{pressure},
			Thresholds: []Threshold{{Signal: "nodefs.available", Condition: v1.NodeDiskPressure, Bytes: true, Known: true, Available: 1 << 30, Limit: 3 << 29, CrossedAt: now, Victims: []Victim{{Pod: "a/b"}}}},
		},
		"its client certificate expired 60s ago": {API: &API{}, Certificates: []Certificate{{Use: "client", NotBefore: now.Add(-year), NotAfter: ago(60)}}},
		"cannot reach the API server at here":    {API: &API{Server: "here"}, Refusals: []Refusal{{}}},
		"it is not registered":                   {API: &API{Reachable: true}},
	} {
		node := OfNode(facts, nil, now)
		if at := strings.Index(node.Text(false), want); at < 0 || at > 30 || node.Healthy != (want == "it is Ready") {
			t.Errorf("want %q first in:\n%s", want, node.Text(false))
		}
	}
}
