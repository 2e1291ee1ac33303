package worker

import (
	"log/slog"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/base/sched"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/probe"
)

// outside holds the pod's one Secret, if the API server has answered, and collects its events and its log.
type outside struct {
	Objects
	podspec.Recorder
	secret *v1.Secret
	told   strings.Builder
}

func (o *outside) KnownSecret(_, _ string) (*v1.Secret, bool) { return o.secret, o.secret != nil }
func (o *outside) Pod(_ *v1.Pod, _, _, _, message string)     { o.told.WriteString(message + "\n") }

func TestNoFailureTellsASecret(t *testing.T) {
	holding := func(value string) *v1.Secret {
		return &v1.Secret{ObjectMeta: metav1.ObjectMeta{ResourceVersion: value}, Data: map[string][]byte{"key": []byte(value)}}
	}
	for name, c := range map[string]struct {
		atStart, now *v1.Secret
		want         string
	}{
		"it has just arrived":      {nil, holding("hunter2"), "no login for [secret]"},
		"it has changed since":     {holding("hunter2"), holding("another"), "no login for [secret]"},
		"the server has to answer": {nil, nil, ": [secret]"},
	} {
		o := &outside{secret: c.atStart}
		w := &Worker{env: &Env{Objects: o, Events: o, Scheduler: sched.NewReal(t.Context())}, log: slog.New(slog.NewTextHandler(&o.told, nil)), pod: &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: "web"},
			Spec:       v1.PodSpec{Volumes: []v1.Volume{{VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{}}}}},
		}}
		w.learnSecrets()
		o.secret = c.now

		complaint := podspec.Complaint{Words: "it failed", Output: "no login for hunter2"}
		hook := &plan.Failure{Problem: *complaint.Problem()}
		hook.Kind = plan.PostStart
		w.tellFailed(hook)
		w.tellProbed(&task{Attempt: &plan.Attempt{}}, probe.Result{Outcome: probe.Failed, Complaint: complaint})
		// The hook's event and line in the log, and the probe's event.
		if told := o.told.String(); strings.Contains(told, "hunter2") || strings.Count(told, c.want) != 3 {
			t.Errorf("%s:\n%s", name, told)
		}
	}
}

func (o *outside) Annotated(pod *v1.Pod, _ map[string]string, eventType, reason, message string) {
	o.Pod(pod, "", eventType, reason, message)
}
