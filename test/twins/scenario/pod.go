package scenario

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// Image, with a tag, holds the actor.
const Image = "registry.k8s.io/twins/actor"

// ConfigKey is the one key of the pod's ConfigMap, which has the pod's name.
const ConfigKey = "setting"

// PortsPerPod is how many ports a pod takes, from its first.
const PortsPerPod = 20

// Casting is a scenario as one pod plays it.
type Casting struct {
	Scenario
	Name      string
	FirstPort int // no other pod on the node's network has this pod's ports
}

// Port is where a container listens for a TCP probe, or with no kind for all HTTP requests.
func (s Casting) Port(container string, kind ProbeKind) int {
	_, place := s.Container(container)
	return s.FirstPort + 4*place + 1 + slices.Index(ProbeKinds, kind)
}

// Pod is what the API server is sent.
func (s Casting) Pod() *v1.Pod {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: s.Name, Namespace: metav1.NamespaceDefault},
		Spec: v1.PodSpec{
			NodeName: "node1", RestartPolicy: s.Policy, TerminationGracePeriodSeconds: &s.Grace,
			HostNetwork: s.HostNetwork, ShareProcessNamespace: &s.SharedPIDs, AutomountServiceAccountToken: &s.Token,
		},
	}
	volume := func(name string, source v1.VolumeSource) {
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
	}
	volume("marks", v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: "/run/marks"}})
	if s.Scratch {
		volume("scratch", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	}
	if s.Config == AsVolume || s.Config == AsSubPath {
		volume("config", v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: s.Name}}})
	}
	for _, c := range s.Containers {
		if RoleOf(c.Name) == Main {
			pod.Spec.Containers = append(pod.Spec.Containers, s.spec(c))
		} else {
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, s.spec(c))
		}
	}
	return pod
}

// Debugger is the container that Debug adds.
func (s Casting) Debugger(target string) v1.EphemeralContainer {
	return v1.EphemeralContainer{TargetContainerName: target, EphemeralContainerCommon: v1.EphemeralContainerCommon(s.actor(string(Ephemeral)))}
}

// Resources has a request and a limit of so many MiB.
func Resources(memory int64) v1.ResourceRequirements {
	amount := v1.ResourceList{v1.ResourceMemory: *resource.NewQuantity(memory<<20, resource.BinarySI)}
	return v1.ResourceRequirements{Requests: amount, Limits: amount}
}

func (s Casting) actor(name string) v1.Container {
	return v1.Container{
		Name: name, Image: Image + ":1", Command: []string{"/actor", "run"},
		Env:          []v1.EnvVar{{Name: "TWIN", Value: s.Name + " " + name}},
		VolumeMounts: []v1.VolumeMount{{Name: "marks", MountPath: "/m"}},
	}
}

func (s Casting) spec(c Container) v1.Container {
	spec := s.actor(c.Name)
	s.addVolumes(&spec)
	if RoleOf(c.Name) == Sidecar {
		c.Policy = v1.ContainerRestartPolicyAlways
	}
	if c.Policy != "" {
		spec.RestartPolicy = &c.Policy
	}
	if c.Rule != "" {
		spec.RestartPolicyRules = []v1.ContainerRestartRule{{Action: c.Rule, ExitCodes: &v1.ContainerRestartRuleOnExitCodes{
			Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: []int32{RuleCode},
		}}}
	}
	if c.Memory > 0 {
		spec.Resources = Resources(c.Memory)
	}
	if c.ResizeRestarts {
		spec.ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer}}
	}
	if c.LastWords == InLog {
		spec.TerminationMessagePolicy = v1.TerminationMessageFallbackToLogsOnError
	}
	spec.StartupProbe, spec.ReadinessProbe, spec.LivenessProbe = s.probe(c, Startup), s.probe(c, Readiness), s.probe(c, Liveness)
	if hooks := (v1.Lifecycle{PostStart: s.hook(c, c.PostStart, "postStart"), PreStop: s.hook(c, c.PreStop, "preStop")}); hooks != (v1.Lifecycle{}) {
		spec.Lifecycle = &hooks
	}
	return spec
}

func (s Casting) addVolumes(spec *v1.Container) {
	if s.Scratch {
		spec.VolumeMounts = append(spec.VolumeMounts, v1.VolumeMount{Name: "scratch", MountPath: "/scratch", SubPath: spec.Name})
	}
	switch s.Config {
	case AsVolume:
		spec.VolumeMounts = append(spec.VolumeMounts, v1.VolumeMount{Name: "config", MountPath: "/config"})
	case AsSubPath:
		spec.VolumeMounts = append(spec.VolumeMounts, v1.VolumeMount{Name: "config", MountPath: "/config/" + ConfigKey, SubPath: ConfigKey})
	case AsEnv:
		spec.Env = append(spec.Env, v1.EnvVar{Name: "SETTING", ValueFrom: &v1.EnvVarSource{
			ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: v1.LocalObjectReference{Name: s.Name}, Key: ConfigKey},
		}})
	}
}

func (s Casting) ask(c Container, via Handler, what string) (*v1.ExecAction, *v1.HTTPGetAction) {
	switch via {
	case Exec:
		return &v1.ExecAction{Command: []string{"/actor", "ask", what}}, nil
	case HTTP:
		return nil, &v1.HTTPGetAction{Path: "/" + what, Port: intstr.FromInt(s.Port(c.Name, ""))}
	default:
		return nil, nil
	}
}

func (s Casting) probe(c Container, kind ProbeKind) *v1.Probe {
	p, has := c.Probes[kind]
	if !has {
		return nil
	}
	probe := &v1.Probe{
		InitialDelaySeconds: p.Delay, PeriodSeconds: p.Period, FailureThreshold: p.Failures, SuccessThreshold: p.Successes,
		TimeoutSeconds: 10, // a slow machine is no failure
	}
	probe.Exec, probe.HTTPGet = s.ask(c, p.Via, string(kind))
	if p.Via == TCP {
		probe.TCPSocket = &v1.TCPSocketAction{Port: intstr.FromInt(s.Port(c.Name, kind))}
	}
	if p.Grace > 0 {
		probe.TerminationGracePeriodSeconds = &p.Grace
	}
	return probe
}

func (s Casting) hook(c Container, hook Hook, what string) *v1.LifecycleHandler {
	switch hook.Via {
	case "":
		return nil
	case Sleep:
		return &v1.LifecycleHandler{Sleep: &v1.SleepAction{Seconds: min(1, s.Grace)}}
	default:
		handler := &v1.LifecycleHandler{}
		handler.Exec, handler.HTTPGet = s.ask(c, hook.Via, what)
		if s.HostNetwork && hook.Via == HTTP { // upstream finds no address by itself
			handler.HTTPGet.Host = "127.0.0.1"
		}
		return handler
	}
}
