package manifest

import (
	"fmt"
	"math"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

func (k *checker) containers(at *field.Path, pod *v1.Pod, volumes map[string]*v1.Volume) {
	names, hostPorts := map[string]bool{}, map[string]bool{}
	for i := range pod.Spec.InitContainers {
		at, c := at.Child("initContainers").Index(i), &pod.Spec.InitContainers[i]
		k.unique(at.Child("name"), c.Name, names)
		k.container(at, c, pod, volumes, map[string]bool{})
		if ptr.Deref(c.RestartPolicy, "") != v1.ContainerRestartPolicyAlways {
			k.forbid(c.Lifecycle != nil || c.StartupProbe != nil || c.ReadinessProbe != nil || c.LivenessProbe != nil,
				at, "an init container can have probes and hooks only with restartPolicy: Always")
		}
	}
	for i := range pod.Spec.Containers {
		at, c := at.Child("containers").Index(i), &pod.Spec.Containers[i]
		k.unique(at.Child("name"), c.Name, names)
		k.container(at, c, pod, volumes, hostPorts)
	}
}

func (k *checker) container(at *field.Path, c *v1.Container, pod *v1.Pod, volumes map[string]*v1.Volume, hostPorts map[string]bool) {
	k.spelt(at.Child("name"), c.Name, validation.IsDNS1123Label)
	k.require(c.Image != "", at.Child("image"))
	k.forbid(strings.TrimSpace(c.Image) != c.Image, at.Child("image"), "must not begin or end with a space")
	oneOf(k, at.Child("imagePullPolicy"), &c.ImagePullPolicy, v1.PullAlways, v1.PullIfNotPresent, v1.PullNever)
	oneOf(k, at.Child("terminationMessagePolicy"), &c.TerminationMessagePolicy, v1.TerminationMessageReadFile, v1.TerminationMessageFallbackToLogsOnError)
	k.ports(at.Child("ports"), c.Ports, pod.Spec.HostNetwork, hostPorts)
	k.environment(at, c, volumes)
	k.mounts(at, c, volumes)
	k.resources(at.Child("resources"), &c.Resources)
	k.restarts(at, c)
	if c.SecurityContext != nil {
		k.containerSecurity(at.Child("securityContext"), c.SecurityContext, &pod.Spec)
	}
	k.probe(at.Child("startupProbe"), c.StartupProbe, 1)
	k.probe(at.Child("livenessProbe"), c.LivenessProbe, 1)
	k.probe(at.Child("readinessProbe"), c.ReadinessProbe, math.MaxInt32)
	if c.Lifecycle != nil {
		k.hook(at.Child("lifecycle", "postStart"), c.Lifecycle.PostStart, &pod.Spec)
		k.hook(at.Child("lifecycle", "preStop"), c.Lifecycle.PreStop, &pod.Spec)
	}
}

func (k *checker) ports(at *field.Path, ports []v1.ContainerPort, hostNetwork bool, hostPorts map[string]bool) {
	names := map[string]bool{}
	for i, port := range ports {
		at := at.Index(i)
		between(k, at.Child("containerPort"), &port.ContainerPort, 1, math.MaxUint16)
		between(k, at.Child("hostPort"), &port.HostPort, 0, math.MaxUint16)
		oneOf(k, at.Child("protocol"), &port.Protocol, v1.ProtocolTCP, v1.ProtocolUDP, v1.ProtocolSCTP)
		k.forbid(hostNetwork && port.HostPort != port.ContainerPort, at.Child("hostPort"), "must equal containerPort with hostNetwork")
		if port.Name != "" {
			k.spelt(at.Child("name"), port.Name, validation.IsValidPortName)
			k.unique(at.Child("name"), port.Name, names)
		}
		if port.HostIP != "" {
			k.address(at.Child("hostIP"), port.HostIP)
		}
		if port.HostPort != 0 {
			k.unique(at.Child("hostPort"), fmt.Sprintf("%s:%d/%s", port.HostIP, port.HostPort, port.Protocol), hostPorts)
		}
	}
}

func (k *checker) environment(at *field.Path, c *v1.Container, volumes map[string]*v1.Volume) {
	k.noReference(len(c.EnvFrom) > 0 && !k.hasObjects, at.Child("envFrom"))
	for i, from := range c.EnvFrom {
		k.envFrom(at.Child("envFrom").Index(i), &from)
	}
	for i, env := range c.Env {
		at := at.Child("env").Index(i)
		k.spelt(at.Child("name"), env.Name, func(name string) []string {
			if strings.Contains(name, "=") {
				return nil // reported below, since what follows the sign may be a secret
			}
			return validation.IsRelaxedEnvVarName(name)
		})
		k.forbid(strings.Contains(env.Name, "="), at.Child("name"), "must not contain '='")
		from := env.ValueFrom
		if from == nil {
			continue
		}
		at = at.Child("valueFrom")
		k.forbid(env.Value != "", at, "cannot be used with value")
		exactlyOne(k, at, from, "source")
		if ref := from.ConfigMapKeyRef; ref != nil {
			k.objectKey(at.Child("configMapKeyRef"), ref.Name, ref.Key)
		}
		if ref := from.SecretKeyRef; ref != nil {
			k.objectKey(at.Child("secretKeyRef"), ref.Name, ref.Key)
		}
		k.downward(at, from.FieldRef, from.ResourceFieldRef,
			"spec.nodeName", "spec.serviceAccountName", "status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs")
		if file := from.FileKeyRef; file != nil {
			at, volume := at.Child("fileKeyRef"), volumes[file.VolumeName]
			k.forbid(volume == nil || volume.EmptyDir == nil, at.Child("volumeName"), "must name an emptyDir volume")
			k.require(file.Key != "", at.Child("key"))
			k.require(file.Path != "", at.Child("path"))
			k.beneath(at.Child("path"), file.Path)
		}
	}
}

func (k *checker) restarts(at *field.Path, c *v1.Container) {
	oneOf(k, at.Child("restartPolicy"), c.RestartPolicy,
		v1.ContainerRestartPolicyAlways, v1.ContainerRestartPolicyOnFailure, v1.ContainerRestartPolicyNever)
	k.require(c.RestartPolicy != nil || len(c.RestartPolicyRules) == 0, at.Child("restartPolicy"))
	for i, rule := range c.RestartPolicyRules {
		at := at.Child("restartPolicyRules").Index(i)
		oneOf(k, at.Child("action"), &rule.Action, v1.ContainerRestartRuleActionRestart, v1.ContainerRestartRuleActionRestartAllContainers)
		k.require(rule.ExitCodes != nil, at.Child("exitCodes"))
		if codes := rule.ExitCodes; codes != nil {
			oneOf(k, at.Child("exitCodes", "operator"), &codes.Operator, v1.ContainerRestartRuleOnExitCodesOpIn, v1.ContainerRestartRuleOnExitCodesOpNotIn)
		}
	}
	for i, policy := range c.ResizePolicy {
		at := at.Child("resizePolicy").Index(i)
		oneOf(k, at.Child("resourceName"), &policy.ResourceName, v1.ResourceCPU, v1.ResourceMemory)
		oneOf(k, at.Child("restartPolicy"), &policy.RestartPolicy, v1.NotRequired, v1.RestartContainer)
	}
}

func (k *checker) probe(at *field.Path, probe *v1.Probe, mostSuccesses int32) {
	if probe == nil {
		return
	}
	exactlyOne(k, at, &probe.ProbeHandler, "of exec, httpGet, tcpSocket and grpc")
	k.action(at, probe.Exec, probe.HTTPGet, probe.TCPSocket)
	if probe.GRPC != nil {
		between(k, at.Child("grpc", "port"), &probe.GRPC.Port, 1, math.MaxUint16)
	}
	atLeast(k, at.Child("initialDelaySeconds"), &probe.InitialDelaySeconds, 0)
	atLeast(k, at.Child("timeoutSeconds"), &probe.TimeoutSeconds, 1)
	atLeast(k, at.Child("periodSeconds"), &probe.PeriodSeconds, 1)
	atLeast(k, at.Child("failureThreshold"), &probe.FailureThreshold, 1)
	between(k, at.Child("successThreshold"), &probe.SuccessThreshold, 1, mostSuccesses)
	atLeast(k, at.Child("terminationGracePeriodSeconds"), probe.TerminationGracePeriodSeconds, 1)
}

func (k *checker) hook(at *field.Path, hook *v1.LifecycleHandler, spec *v1.PodSpec) {
	if hook == nil {
		return
	}
	exactlyOne(k, at, hook, "of exec, httpGet and sleep")
	k.action(at, hook.Exec, hook.HTTPGet, hook.TCPSocket)
	if hook.Sleep != nil {
		between(k, at.Child("sleep", "seconds"), &hook.Sleep.Seconds, 0, *spec.TerminationGracePeriodSeconds)
	}
}

func (k *checker) action(at *field.Path, exec *v1.ExecAction, get *v1.HTTPGetAction, socket *v1.TCPSocketAction) {
	k.require(exec == nil || len(exec.Command) > 0, at.Child("exec", "command"))
	if socket != nil {
		k.portOrName(at.Child("tcpSocket", "port"), socket.Port)
	}
	if get != nil {
		at = at.Child("httpGet")
		k.portOrName(at.Child("port"), get.Port)
		oneOf(k, at.Child("scheme"), &get.Scheme, v1.URISchemeHTTP, v1.URISchemeHTTPS)
		for i, header := range get.HTTPHeaders {
			k.forbid(len(validation.IsHTTPHeaderName(header.Name)) > 0, at.Child("httpHeaders").Index(i).Child("name"), "must be letters, digits and '-'")
		}
	}
}

func (k *checker) portOrName(at *field.Path, port intstr.IntOrString) {
	if port.Type == intstr.Int {
		between(k, at, &port.IntVal, 1, math.MaxUint16)
	} else {
		k.spelt(at, port.StrVal, validation.IsValidPortName)
	}
}
