package sim

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/crispec"
	"cleat/test/sim/containerd"
)

// These are findings that no transcript can hold, because they need the worker or the fleet.

func wantConverged(t *testing.T, w *world) {
	t.Helper()
	if w.settle(Converges, w.whyNotConverged); w.Violation != nil {
		t.Error(w.Violation)
	}
}

func TestAManifestThatFlickersDuringAnOutageLeavesNoMirror(t *testing.T) {
	w, name := fullOf(t, 0), staticNames[0]
	pod := w.asManifest(w.plainPod(name))
	w.setManifest(name, pod)
	w.run(time.Minute)
	w.until[apiOutage] = w.Elapsed() + time.Minute
	w.setManifest(name, nil)
	w.setManifest(name, pod)
	w.setManifest(name, nil)
	wantConverged(t, w)
}

func TestAProbeThatFindsAJobFinishedDoesNotRunItAgain(t *testing.T) {
	w := fullOf(t, 0)
	pod := w.plainPod("job")
	pod.Spec.RestartPolicy = v1.RestartPolicyOnFailure
	pod.Spec.Containers[0].LivenessProbe = &v1.Probe{PeriodSeconds: 5}
	w.submit(pod)
	w.run(10 * time.Second)
	w.rates = map[Fault]float64{eventLost: 1}
	w.runtime.Exit(w.runtime.Containers[0], 0)
	w.rates = nil
	wantConverged(t, w)
	if phase := w.api.Pod("job").Status.Phase; phase != v1.PodSucceeded || w.Steps[plan.StartContainer] != 1 {
		t.Errorf("the pod is %s after %d starts", phase, w.Steps[plan.StartContainer])
	}
}

func TestAMirrorThatTheWatchNeverSawComesBack(t *testing.T) {
	for name, deleted := range map[string]bool{"deleted before the list": true, "made just after the list": false} {
		t.Run(name, func(t *testing.T) {
			w := fullOf(t, 0)
			w.agent.podStream = nil
			w.setManifest(staticNames[0], w.asManifest(w.plainPod(staticNames[0])))
			w.run(time.Minute)
			mirror := w.api.Pod(staticNames[0])
			if deleted {
				w.forceDelete(mirror)
			}
			w.agent.podStream = &stream{}
			w.agent.fleet.SetPods(podspec.SourceAPI, nil)
			if !deleted {
				w.agent.fleet.PodChanged(mirror)
			}
			w.run(time.Minute)
			crashOne(t, w, w.runtime.Containers[0])
			wantConverged(t, w)
			if replaced := w.api.Pod(mirror.Name).UID != mirror.UID; replaced != deleted {
				t.Errorf("the mirror was replaced: %v", replaced)
			}
		})
	}
}

func TestAFinishedPodWithoutARecordCostsNoOtherItsPlace(t *testing.T) {
	w := fullOf(t, 0)
	withPort := func(name string) *v1.Pod {
		pod := w.plainPod(name)
		pod.Spec.RestartPolicy, pod.Spec.Containers[0].Ports = v1.RestartPolicyNever, []v1.ContainerPort{{ContainerPort: 80, HostPort: 80}}
		return pod
	}
	w.submit(withPort("finished"))
	w.run(10 * time.Second)
	w.runtime.Exit(w.runtime.Containers[0], 0)
	w.run(10 * time.Second)
	w.damageRecord()
	w.StepClock(-time.Minute) // so that the newer pod sorts first
	w.submit(withPort("next"))
	wantConverged(t, w)
	if next := w.api.Pod("next"); next.Status.Phase != v1.PodRunning {
		t.Errorf("%v", status{next})
	}
}

func TestPressureCostsOnlyThePodThatCausedIt(t *testing.T) {
	for resource, squeeze := range map[string]func(*world, *containerd.Container, surge){
		"memory": func(w *world, c *containerd.Container, s surge) { w.memorySurges[c.ID] = s },
		"disk":   func(w *world, c *containerd.Container, s surge) { w.writes[uidOf(c.Sandbox)] = s },
	} {
		t.Run(resource, func(t *testing.T) {
			w := fullOf(t, 3)
			hog := w.runtime.Containers[1]
			squeeze(w, hog, surge{bytes: nodeCapacity - 4*gibibyte, until: forever})
			wantConverged(t, w)
			for _, pod := range w.api.List() {
				if evicted := pod.Status.Reason == podspec.ReasonEvicted; evicted != (pod.UID == uidOf(hog.Sandbox)) {
					t.Errorf("%v, when %v was the cause", status{pod}, hog)
				}
			}
		})
	}
}

// Under faults anything may take long, so the seeded rules cannot say how soon a wait has to end.
func TestABackOffEndsWithItsCause(t *testing.T) {
	const long = 4 * time.Minute // every back-off has grown past the time allowed below
	crashLoop := func(w *world) {
		for range 5 {
			w.Run(long, func() bool { return w.alive(w.api.Pod("pod").UID) != nil })
			w.runtime.Exit(w.alive(w.api.Pod("pod").UID), 1)
		}
		w.run(time.Second)
	}
	edit := func(change func(*v1.Container)) func(*world) {
		return func(w *world) {
			w.api.Update("pod", func(pod *v1.Pod) {
				pod.Generation++
				change(&pod.Spec.Containers[0])
			})
		}
	}
	for name, test := range map[string]struct {
		fail, mend func(*world)
		within     time.Duration
	}{
		"the ConfigMap appears": {
			func(w *world) { w.hideConfigMap("settings", long); w.run(long - time.Millisecond) }, func(*world) {}, 3 * time.Second,
		},
		"the image turns up": {
			func(w *world) { w.until[registryDown] = time.Hour; w.run(long) }, func(w *world) { w.images["image"] = true }, 12 * time.Second,
		},
		"the image is changed": {crashLoop, edit(func(c *v1.Container) { c.Image = "newer" }), 2 * time.Second},
		"the pod is resized":   {crashLoop, edit(func(c *v1.Container) { c.Resources = resources(amounts(300, 300), true) }), 2 * time.Second},
		"the node reboots":     {crashLoop, func(w *world) { w.reboot(false); w.run(w.until[powerOff] - w.Elapsed()) }, 3 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			w := fullOf(t, 0)
			pod := w.plainPod("pod")
			pod.Spec.Volumes = []v1.Volume{configMapVolume("settings")}
			pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "settings", MountPath: "/settings"}}
			pod.Spec.Containers[0].Resources = resources(amounts(100, 100), true)
			uid := w.submit(pod).UID
			if test.fail(w); w.alive(uid) != nil {
				t.Fatal("the container runs before its cause is mended")
			}
			test.mend(w)
			if w.run(test.within); w.alive(uid) == nil || w.Violation != nil {
				t.Errorf("%v: %v", status{w.api.Pod("pod")}, w.Violation)
			}
		})
	}
}

func TestTheRuntimeHearsOfASandboxsNewSize(t *testing.T) {
	w := fullOf(t, 0)
	pod := w.plainPod("growing")
	pod.Spec.Overhead, pod.Spec.Containers[0].Resources.Requests = size{v1.ResourceCPU: 250}.list(), size{v1.ResourceCPU: 100}.list()
	w.submit(pod)
	w.run(10 * time.Second)
	w.api.Update(pod.Name, func(stored *v1.Pod) {
		stored.Generation++
		stored.Spec.Containers[0].Resources.Requests = size{v1.ResourceCPU: 500}.list()
	})
	w.run(10 * time.Second)
	if got := w.runtime.Sandboxes[0].Resized; got.GetCpuShares() != crispec.CPUShares(500) || w.Violation != nil {
		t.Errorf("it was told %v; %v", got, w.Violation)
	}
}

func TestADebugContainerNeedsARunningTargetOnlyToJoinItsProcesses(t *testing.T) {
	for _, shared := range []bool{false, true} {
		w := fullOf(t, 0)
		pod := w.plainPod("crashing")
		pod.Spec.ShareProcessNamespace, pod.Spec.Containers[0].Command = &shared, containerd.Program{ExitCode: 1}.Command()
		w.submit(pod)
		w.run(90 * time.Second)
		w.api.Update(pod.Name, func(stored *v1.Pod) {
			stored.Generation++
			stored.Spec.EphemeralContainers = []v1.EphemeralContainer{{TargetContainerName: "a", EphemeralContainerCommon: v1.EphemeralContainerCommon{
				Name: "shell", Image: "image", Command: containerd.Program{Seconds: containerd.Forever}.Command(),
			}}}
		})
		w.run(10 * time.Second)
		if runs := w.api.Pod(pod.Name).Status.EphemeralContainerStatuses[0].State.Running != nil; runs != shared || w.Violation != nil {
			t.Errorf("with shared processes %t, it runs: %t; %v", shared, runs, w.Violation)
		}
	}
}
