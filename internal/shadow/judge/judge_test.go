package judge

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/redact"
)

var epoch = time.Unix(1e9, 0)

func at(seconds int) time.Time { return epoch.Add(time.Duration(seconds) * time.Second) }

// node plays an upstream kubelet with one pod, which runs and is Ready.
type node struct {
	Look
	judge Pod
}

func newNode(policy v1.RestartPolicy) *node {
	pod := &v1.Pod{Spec: v1.PodSpec{RestartPolicy: policy, Containers: []v1.Container{{Name: "main", Image: "app"}}}}
	n := &node{judge: Pod{Patience: 30 * time.Second, New: true}, Look: Look{
		Pod: pod, Reported: true, Grant: plan.Grant{Allocation: plan.Allocate(pod, nil)}, Node: plan.NodeState{RuntimeName: "cri", MaxBackOff: 5 * time.Minute},
	}}
	n.Runtime.Sandboxes = []plan.Sandbox{{ID: "sandbox", Ready: true, IPs: []string{"10.0.0.1"}, CreatedAt: at(0)}}
	n.start(1)
	n.report()
	return n
}

func (n *node) start(when int) {
	attempt := int32(len(n.Runtime.Instances))
	n.Runtime.Instances = append([]plan.Instance{{
		ID: fmt.Sprint(attempt), SandboxID: "sandbox", Name: "main", Attempt: attempt, State: plan.Running,
		Hash: podspec.ContainerHash(&n.Pod.Spec.Containers[0]), CreatedAt: at(when), StartedAt: at(when),
	}}, n.Runtime.Instances...)
}

func (n *node) exit(when int, code int32) {
	n.Runtime.Instances = append([]plan.Instance{}, n.Runtime.Instances...)
	newest := &n.Runtime.Instances[0]
	newest.State, newest.ExitCode, newest.FinishedAt = plan.Exited, code, at(when)
}

// report writes the status that cleat would.
func (n *node) report() {
	s := &sight{Pod: &Pod{}, Look: n.Look}
	n.edit(func(pod *v1.Pod) { pod.Status = s.imagine(n.Runtime, v1.PodStatus{}, at(1), "").Memory.Status })
}

func (n *node) edit(change func(*v1.Pod)) {
	n.Pod = n.Pod.DeepCopy()
	change(n.Pod)
}

func (n *node) look(when int) (found string, outcome Outcome) {
	n.Now = at(when)
	outcome = n.judge.See(n.Look)
	for _, d := range outcome.Differences {
		found += fmt.Sprintf("%s: %s, %s%s; ", d.Field, d.Upstream, d.Cleat, map[bool]string{true: " (intended)"}[d.Intended != ""])
	}
	return found, outcome
}

func refusedForItsPort(n *node) {
	n.Runtime, n.judge.picture = plan.Runtime{}, plan.Runtime{}
	n.edit(func(p *v1.Pod) { p.Status = v1.PodStatus{Phase: v1.PodFailed, Reason: "NodePorts"} })
}

func TestWhatCountsAsADifference(t *testing.T) {
	for name, test := range map[string]struct {
		policy v1.RestartPolicy
		story  func(*node)
		// What is found at once, and what once all patience is over.
		atOnce, later string
	}{
		"nothing happens": {"Always", func(*node) {}, "", ""},
		"upstream is late, and catches up": {"Always", func(n *node) {
			n.exit(5, 1)
			n.look(6)
			n.start(8)
			n.look(9)
			n.report()
		}, "", ""},
		"a crash and a restart between two looks": {"OnFailure", func(n *node) { n.exit(5, 1); n.start(6); n.report() }, "", ""},
		"a new image restarts what would not be": {"Never", func(n *node) {
			n.edit(func(p *v1.Pod) { p.Spec.Containers[0].Image = "newer" })
			n.exit(5, 0)
			n.start(6)
			n.report()
		}, "", ""},
		"upstream restarts a success": {"OnFailure", func(n *node) { n.exit(5, 0); n.start(6); n.report() }, "run 2: starts it, does not start it; ", ""},
		"upstream never restarts":     {"Always", func(n *node) { n.exit(5, 1); n.report() }, "", "start: leaves it, starts it; "},
		"upstream never stops": {"Always", func(n *node) {
			n.edit(func(p *v1.Pod) { p.DeletionTimestamp = &metav1.Time{Time: at(5)} })
		}, "", "stop, as Deleted: leaves it, stops it; "},
		"upstream calls a failure a success": {"Never", func(n *node) {
			n.exit(5, 1)
			n.Runtime.Sandboxes = []plan.Sandbox{{ID: "sandbox", CreatedAt: at(0)}}
			n.report()
			n.edit(func(p *v1.Pod) { p.Status.Phase = v1.PodSucceeded })
		}, "phase: Succeeded, Failed; ", ""},
		"upstream shows another address": {"Always", func(n *node) {
			n.edit(func(p *v1.Pod) { p.Status.PodIPs[0].IP = "10.0.0.2" })
		}, "", `podIPs: {"ip":"10.0.0.2"}, {"ip":"10.0.0.1"}; `},
		"a reason is left over": {"Always", func(n *node) {
			n.edit(func(p *v1.Pod) { p.Status.Reason = "NodeLost" })
		}, "", "reason: NodeLost, (none) (intended); "},
		"upstream refuses it": {"Always", refusedForItsPort, "admission: refuses it: NodePorts, admits it; ", ""},
		"upstream refuses it for a pod that has just left": {"Always", func(n *node) {
			refusedForItsPort(n)
			n.RoomFreed = at(8)
		}, "admission: refuses it: NodePorts, admits it (intended); ", ""},
		"cleat would refuse it": {"Always", func(n *node) {
			n.Grant = plan.Grant{Verdict: podspec.Rejection{Reason: "PodFeatureUnsupported", Detail: "no such volume"}.Verdict()}
		}, "admission: admits it, refuses it: no such volume; ", ""},
	} {
		n := newNode(test.policy)
		if found, _ := n.look(2); found != "" {
			t.Fatalf("%s: at first: %s", name, found)
		}
		test.story(n)
		atOnce, _ := n.look(10)
		early, _ := n.look(39)
		if later, _ := n.look(1000); atOnce != test.atOnce || early != "" || later != test.later {
			t.Errorf("%s: found %q at once, %q within the patience and %q later; want %q and %q", name, atOnce, early, later, test.atOnce, test.later)
		}
	}
}

func TestAnOverloadedUpstreamIsOnlyLate(t *testing.T) {
	n := newNode(v1.RestartPolicyAlways)
	n.look(2)
	n.exit(5, 1)
	n.start(6)
	n.look(7)
	if found, _ := n.look(120); found != "" {
		t.Errorf("after two minutes: %s", found)
	}
	if found, _ := n.look(300); !strings.Contains(found, "restartCount: (none), 1") {
		t.Errorf("after five: %s", found)
	}
}

func TestASwapThatWouldRestartIsNamedBeforeItsGraceIsOver(t *testing.T) {
	n := newNode(v1.RestartPolicyAlways)
	n.judge.New, n.Runtime.Instances[0].Hash = false, "of an old kubelet"
	_, early := n.look(2)
	if _, late := n.look(32); early.Restarts || !late.Restarts || !early.Again.Equal(at(32)) {
		t.Errorf("at first %+v, and then %+v", early, late)
	}
}

func TestRequests(t *testing.T) {
	c := &v1.Container{Name: "main", Env: []v1.EnvVar{{Name: "PLAIN", Value: "a"}}, EnvFrom: []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{}}}}
	config := func(pairs ...string) *runtimeapi.ContainerConfig {
		made := &runtimeapi.ContainerConfig{}
		for _, pair := range pairs {
			if key, value, _ := strings.Cut(pair, "="); key == "dir" {
				made.WorkingDir = value
			} else {
				made.Envs = append(made.Envs, &runtimeapi.KeyValue{Key: key, Value: []byte(value)})
			}
		}
		return made
	}
	for want, test := range map[string]struct {
		held, ours *runtimeapi.ContainerConfig
		steady     bool
	}{
		"[] 0":                          {config("A=1", "B=2"), config("B=2", "A=1"), true},
		"[envs[PLAIN].value a b] 0":     {config("PLAIN=a"), config("PLAIN=b"), true},
		"[envs[A] set (none)] 0":        {config("A=1"), config(), true},
		"[working_dir /a /b] 1":         {config("PLAIN=a", "dir=/a"), config("PLAIN=b", "dir=/b"), false},
		"[envs[PIN].value (4 bytes, ve": {config("PIN=1234"), config("PIN=4321"), true},
	} {
		r := Requests{Pod: &v1.Pod{}, Mask: redact.Mask{}, Steady: test.steady}
		r.Container(c, test.held, test.ours)
		var found []string
		for _, m := range r.Found {
			found = append(found, m.Field, m.Upstream, m.Cleat)
		}
		if got := fmt.Sprint(found, len(r.Unjudged)); !strings.HasPrefix(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestEachIntentIsInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/differences.md")
	for _, intent := range Intents {
		if !strings.Contains(string(manual), "\n| "+intent.Topic+" |") {
			t.Errorf("docs/differences.md has no row %q: %v", intent.Topic, err)
		}
	}
}

func TestTheReportOpensWithItsVerdict(t *testing.T) {
	r := NewReport("node1", epoch)
	r.Pods, r.Changes = 212, 3408
	for i := range 3 {
		r.Add("ns/web\x1b", Difference{Mismatch: Mismatch{Area: Request, Field: fmt.Sprintf("mounts[/%d].readonly", i), Upstream: "true", Cleat: absent}})
	}
	r.Add("ns/db", Difference{Mismatch: Mismatch{Area: Status, Field: "reason"}, Intended: "A topic"})
	const want = "node1: 212 pods and 3,408 changes seen in 6h; a swap would restart none; 1 difference, besides 1 intended.\n\n" +
		"Differences\n  ns/web\\x1b: request, mounts[/0].readonly (and 2 more like it)\n    upstream: true\n    cleat:    (none)\n"
	if report := r.Concluded(epoch.Add(6*time.Hour), nil); !strings.HasPrefix(report.Text(false), want) || report.Clean() {
		t.Error(report.Text(false))
	}
}
