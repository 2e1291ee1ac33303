package judge

import (
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// WaitKind is a stretch of time in which a pod waits for its agent alone, and which cleat ends as soon as it hears.
type WaitKind string

// The kinds of wait.
const (
	WaitStartShown WaitKind = "a container's start, until its status shows it"
	WaitExitShown  WaitKind = "a container's exit, until its status shows it"
	WaitRestart    WaitKind = "a first crash, until the next run is made"
	WaitFiles      WaitKind = "a change to a volume's source, until its files have it"
)

// Wait is one that upstream has caused.
type Wait struct {
	Kind WaitKind
	Took time.Duration
}

func (s *sight) measureWaits() {
	if !s.looked {
		return
	}
	if !equality.Semantic.DeepEqual(&s.status, s.upstream()) {
		s.Changes++
	}
	for c := range podspec.Containers(s.pod()) {
		was, is := statusOf(&s.status, c.Name), s.shown(c.Name)
		instance := s.Runtime.Newest(c.Name)
		if instance == nil {
			continue
		}
		hooked := c.Lifecycle != nil && c.Lifecycle.PostStart != nil
		isNews := is.ContainerID == s.Node.RuntimeName+"://"+instance.ID && (was.ContainerID != is.ContainerID || stateWords(was.State) != stateWords(is.State))
		switch {
		case isNews && is.State.Running != nil && !hooked:
			s.Waits = append(s.Waits, Wait{WaitStartShown, s.Now.Sub(instance.StartedAt)})
		case isNews && is.State.Terminated != nil && instance.State == plan.Exited && was.State.Waiting == nil:
			s.Waits = append(s.Waits, Wait{WaitExitShown, s.Now.Sub(instance.FinishedAt)})
		}
		for _, first := range s.Runtime.Instances {
			crashed := first.Name == c.Name && first.Attempt == 0 && first.State == plan.Exited && first.Hash == instance.Hash && first.SandboxID == instance.SandboxID
			if crashed && instance.Attempt == 1 && s.picture.Instance(instance.ID) == nil && c.ImagePullPolicy != v1.PullAlways {
				s.Waits = append(s.Waits, Wait{WaitRestart, instance.CreatedAt.Sub(first.FinishedAt)})
			}
		}
	}
}
