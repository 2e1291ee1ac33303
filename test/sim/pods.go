package sim

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/test/sim/apiserver"
	"cleat/test/sim/containerd"
)

const (
	nodeName  = "node"
	namespace = "default"
	// The node's allocatable millicores, and a hundredth as many GiB. Protected pods ask for so little that together
	// they always fit.
	fullNode, shrunkNode = 2000, 1600
	protectedSize        = 500

	// ruleCode is the exit code that restart rules match. Only a fault makes a container exit with it.
	ruleCode = 42
	gateType = v1.PodConditionType("example.com/gate")

	storyAnnotation = "sim/story"
)

var (
	apiNames    = []string{"p0", "p1", "p2", "p3"}
	staticNames = []string{"st0", "st1"}
)

func pick[T any](w *world, choices ...T) T { return choices[w.Rand.IntN(len(choices))] }

// amounts puts memory on the scale of CPU, so that either is as likely to run out.
func amounts(millicores, memory int64) size {
	return size{v1.ResourceCPU: millicores, v1.ResourceMemory: memory * gibibyte / 100}
}

// resources gives a limited container twice the memory that it requests.
func resources(requests size, limited bool) v1.ResourceRequirements {
	given := v1.ResourceRequirements{Requests: requests.list()}
	if limited {
		given.Limits = size{v1.ResourceMemory: 2 * requests[v1.ResourceMemory]}.list()
	}
	return given
}

// plainPod has one container that runs for good.
func (w *world) plainPod(name string) *v1.Pod {
	key := fmt.Sprint(name, ".", len(w.stories))
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Annotations: map[string]string{storyAnnotation: key}},
		Spec: v1.PodSpec{
			NodeName: nodeName, RestartPolicy: v1.RestartPolicyAlways, TerminationGracePeriodSeconds: new(int64(30)),
			Containers: []v1.Container{{Name: "a", Image: "image", Command: containerd.Program{Seconds: containerd.Forever}.Command()}},
		},
	}
	w.stories[key] = &story{pod: pod, born: w.age(), grounds: map[string]bool{}, takenBack: map[string]bool{}, shownCounts: map[string]int32{}}
	return pod
}

func (w *world) randomPod(name string, protected bool) *v1.Pod {
	pod := w.plainPod(name)
	spec := &pod.Spec
	spec.RestartPolicy = pick(w, v1.RestartPolicyAlways, v1.RestartPolicyAlways, v1.RestartPolicyOnFailure, v1.RestartPolicyNever)
	spec.TerminationGracePeriodSeconds = new(pick[int64](w, 0, 2, 10, 30))
	spec.HostNetwork = w.Chance(0.15)
	spec.Containers = nil
	for _, name := range []string{"i", "j"}[:pick(w, 0, 0, 1, 1, 2)] {
		spec.InitContainers = append(spec.InitContainers, w.randomContainer(pod, name, pick(w, podspec.Init, podspec.Init, podspec.Sidecar)))
	}
	for _, name := range []string{"a", "b"}[:pick(w, 1, 1, 2)] {
		spec.Containers = append(spec.Containers, w.randomContainer(pod, name, podspec.Main))
	}
	spec.Volumes = append(spec.Volumes, configMapVolume(debugVolume))
	if w.Chance(0.2) {
		spec.Containers[0].EnvFrom = []v1.EnvFromSource{{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: configMaps[1]}}}}
	}
	for _, name := range configMaps[:pick(w, 0, 1, 1, 2)] {
		spec.Volumes = append(spec.Volumes, configMapVolume(name))
		for c := range podspec.Containers(pod) {
			c.VolumeMounts = append(c.VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name, SubPath: pick(w, "", "", "key")})
		}
	}
	if protected {
		spec.Containers[0].Resources.Requests = amounts(protectedSize, protectedSize).list()
		askForGPUs(w.someContainer(pod), pick[int64](w, 0, 0, 1))
		return pod
	}
	if w.Chance(0.8) {
		limited := w.Chance(0.5)
		for c := range podspec.Containers(pod) {
			byMemory := slices.ContainsFunc(c.ResizePolicy, func(p v1.ContainerResizePolicy) bool { return p.ResourceName == v1.ResourceMemory })
			c.Resources = resources(amounts(pick[int64](w, 100, 300, 600), pick[int64](w, 100, 300, 600)), limited || byMemory)
		}
	}
	w.askForHardware(pod)
	if w.Chance(0.2) {
		spec.Containers[0].Ports = []v1.ContainerPort{{ContainerPort: 80, HostPort: 80, Protocol: v1.ProtocolTCP}}
	}
	if w.Chance(0.2) {
		scratch := &v1.EmptyDirVolumeSource{SizeLimit: resource.NewQuantity(scratchLimit, resource.BinarySI)}
		spec.Volumes = append(spec.Volumes, v1.Volume{Name: scratchVolume, VolumeSource: v1.VolumeSource{EmptyDir: scratch}})
	}
	if w.Chance(0.07) {
		spec.ActiveDeadlineSeconds = new(1 + w.Rand.Int64N(60))
	}
	if w.Chance(0.15) {
		spec.ReadinessGates = []v1.PodReadinessGate{{ConditionType: gateType}}
	}
	if w.Chance(0.2) {
		pod.Finalizers = []string{"example.com/hold"}
	}
	return pod
}

// randomContainer makes one that, left alone, comes to rest: it exits only if it would not be restarted for that.
func (w *world) randomContainer(pod *v1.Pod, name string, role podspec.Role) v1.Container {
	c := v1.Container{Name: name, Image: "image"}
	switch {
	case role == podspec.Sidecar:
		c.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	case w.Chance(0.12):
		c.RestartPolicy = new(pick(w, v1.ContainerRestartPolicyNever, v1.ContainerRestartPolicyOnFailure))
	}
	if c.RestartPolicy != nil && w.Chance(0.4) {
		c.RestartPolicyRules = []v1.ContainerRestartRule{{
			Action:    pick(w, v1.ContainerRestartRuleActionRestart, v1.ContainerRestartRuleActionRestartAllContainers),
			ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: []int32{ruleCode}},
		}}
	}
	program := containerd.Program{Seconds: pick(w, 0, 1, 5, 20), ExitCode: pick[int32](w, 0, 0, 0, 1), Deaf: w.Chance(0.3)}
	again := apiserver.Restarts(pod, &c, program.ExitCode)
	if role == podspec.Init {
		if again {
			program.ExitCode = 0
		}
		c.Command = program.Command()
		return c
	}
	if again || w.Chance(0.4) {
		program.Seconds = containerd.Forever
	}
	c.Command = program.Command()
	w.addProbesAndHooks(&c)
	if pod.Spec.RestartPolicy != v1.RestartPolicyNever && w.Chance(0.2) {
		c.ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: pick(w, v1.ResourceCPU, v1.ResourceMemory), RestartPolicy: v1.RestartContainer}}
	}
	return c
}

func (w *world) addProbesAndHooks(c *v1.Container) {
	for _, probe := range []**v1.Probe{&c.StartupProbe, &c.ReadinessProbe, &c.LivenessProbe} {
		if w.Chance(0.2) {
			*probe = &v1.Probe{InitialDelaySeconds: pick[int32](w, 0, 3), PeriodSeconds: 5}
		}
	}
	c.Lifecycle = &v1.Lifecycle{}
	for _, hook := range []**v1.LifecycleHandler{&c.Lifecycle.PostStart, &c.Lifecycle.PreStop} {
		if w.Chance(0.15) {
			*hook = &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: pick[int64](w, 0, 1, 5)}}
		}
	}
}

// submit creates a pod whose name is free.
func (w *world) submit(template *v1.Pod) *v1.Pod {
	pod, err := w.api.Create(template)
	if err != nil {
		panic(err)
	}
	w.note("user", "creates %v", spec{pod})
	return pod
}

func (w *world) createNamed(name string) string {
	system := name == apiNames[0] && w.Chance(0.4)
	pod := w.randomPod(name, system)
	w.storage.addVolumes(pod)
	w.furnish(pod)
	if system {
		pod.Spec.Priority, w.storyOf(pod.Annotations).protected = new(int32(podspec.SystemPriority)), true
	}
	return string(w.submit(pod).UID)
}

func (w *world) createPod() string {
	if name := pick(w, apiNames...); w.api.Pod(name) == nil {
		return w.createNamed(name)
	}
	return nothing
}

// createStuckPod makes a pod that needs nothing which others could be waiting for.
func (w *world) createStuckPod() {
	uid := w.submit(w.plainPod("stuck")).UID
	w.After(w.Between(0, 2*time.Second), func() {
		w.stuck = uid
		w.count(stuckPod, string(uid))
	})
}

// asManifest gives a static pod its identity, as the agent's source of manifests would.
func (w *world) asManifest(pod *v1.Pod) *v1.Pod {
	digest := pod.Annotations[storyAnnotation]
	if pod.UID = types.UID(digest); w.Chance(0.25) {
		pod.UID = types.UID(pod.Name + ".pinned")
	}
	w.storyOf(pod.Annotations).protected = true
	pod.Annotations[podspec.SourceAnnotation] = podspec.SourceFile
	pod.Annotations[podspec.ManifestAnnotation] = digest
	pod.Annotations[podspec.HashAnnotation] = string(pod.UID)
	return pod
}
