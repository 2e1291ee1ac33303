// Package core tests what every node has to get right, on one real cluster.
package core

import (
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	. "cleat/test/cluster"
)

type scenario func(*testing.T, *Cluster)

func (s scenario) name() string {
	name := runtime.FuncForPC(reflect.ValueOf(s).Pointer()).Name()
	return name[strings.LastIndex(name, ".")+1:]
}

func TestCore(t *testing.T) {
	c := Start(t, Options{Config: "evictionPressureTransitionPeriod: 1s"})
	t.Run("together", func(t *testing.T) {
		for _, s := range []scenario{
			lostSandboxRerunsInitFirst, finishedPodGetsNoNewSandbox, neverPodFailsWithItsSandbox, onFailureRerunsOnlyTheUnfinished,
			phaseIsFinalOnlyOnceAllHaveStopped, steadyStatusIsNotWrittenButDriftIsRepaired, deletedPodTellsHowItEnded,
			readinessFollowsGates, busyWriterLosesNothingAndStarvesNothing, observedGenerationFollowsTheSpec,
			unguardedWriteLeavesATerminalPhase,
			mirrorComesBackAndPodIsUntouched, brokenManifestLeavesItsPodAlone,
			deploymentRollsOut, jobCompletes,
			kubectlLogs, kubectlExecAndCopy, kubectlAttach, kubectlPortForward, kubectlDebug,
		} {
			t.Run(s.name(), func(t *testing.T) {
				t.Parallel()
				s(t, c)
			})
		}
	})
	// Each of these disturbs the whole node, and puts it right again.
	for _, s := range []scenario{
		agentRestartShowsNowhere, nodeKeepsWhatOthersWrote, staticPodPreemptsOnlyOrdinaryPods, apiOutageIsCaughtUp,
		missingNetworkStopsOnlyPodsThatNeedIt, deadRuntimeMakesNodeNotReady, pressureEvictsNoProtectedPod,
	} {
		t.Run(s.name(), func(t *testing.T) { s(t, c) })
	}
}

// patchStatus merges into a pod's status, as another controller would.
func patchStatus(t *testing.T, c *Cluster, name, status string) *v1.Pod {
	t.Helper()
	pod, err := c.PodAPI().Patch(t.Context(), name, types.StrategicMergePatchType, []byte(`{"status": `+status+`}`), metav1.PatchOptions{}, "status")
	Must(t, err)
	return c.Pods.Wait(t, name, "shows the patch", func(p *v1.Pod) bool { return !older(p.ResourceVersion, pod.ResourceVersion) })
}

// older compares two decimal numbers.
func older(a, b string) bool { return len(a) < len(b) || len(a) == len(b) && a < b }

// stillRuns fails unless the runtime runs the container that this version of the pod names, and no other.
func stillRuns(t *testing.T, n *Node, pod *v1.Pod) {
	t.Helper()
	if live := n.Live(t, pod.Name); !slices.Equal(live, []string{ID(pod)}) {
		t.Errorf("%s runs %v, not %s", pod.Name, live, ID(pod))
	}
}

func wantMarks(t *testing.T, c *Cluster, name, want string) {
	t.Helper()
	if got := c.Marks(name); got != want {
		t.Errorf("/m/%s holds %q, not %q", name, got, want)
	}
}

// readyWhile is an edit: the pod is ready while the mark exists.
func readyWhile(mark string) func(*v1.Pod) {
	return func(p *v1.Pod) {
		p.Spec.Containers[0].ReadinessProbe = &v1.Probe{
			ProbeHandler:  v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"test", "-e", "/m/" + mark}}},
			PeriodSeconds: 1, TimeoutSeconds: 30, FailureThreshold: 1,
		}
	}
}

func notReady(p *v1.Pod) bool { return Condition(p, v1.PodReady).Status == v1.ConditionFalse }

// remove deletes pods that would otherwise cost CPU for the rest of the test.
func remove(t *testing.T, c *Cluster, names ...string) {
	t.Helper()
	for _, name := range names {
		c.Delete(t, name)
	}
	for _, name := range names {
		c.Pods.WaitGone(t, name)
	}
}
