// Package admit decides whether a node can take a pod. It is pure: the ledger brings the facts and keeps the books.
// Its rejections are for new pods. A pod that already runs is never put to it.
package admit

import (
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	schedulinghelper "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/klog/v2"

	"cleat/internal/pod/podspec"
)

// The reasons of rejections, besides "OutOf" and a resource's name. Clients match on them.
const (
	ReasonOS           = "PodOSNotSupported"
	ReasonOSLabel      = "PodOSSelectorNodeLabelDoesNotMatch"
	ReasonNodeName     = "NodeName"
	ReasonNodeAffinity = "NodeAffinity"
	ReasonTaint        = "TaintToleration"
	ReasonPorts        = "NodePorts"
	ReasonSysctl       = "SysctlForbidden"
	ReasonAppArmor     = "AppArmor"
	ReasonShutdown     = "NodeShutdown"
	ReasonGroupsPolicy = "SupplementalGroupsPolicyNotSupported"
	ReasonUnsupported  = "PodFeatureUnsupported"
	ReasonPodResources = "PodLevelResourcesNotSupported"
)

// NodeInfo is the node as admission sees it. What is not known, a nil Object or Runtime, rejects no pod.
type NodeInfo struct {
	Object       *v1.Node // for its name, labels, taints, allocatable resources and runtime version
	Pressure     []v1.NodeConditionType
	ShuttingDown bool
	Runtime      *runtimeapi.StatusResponse
	Host         Host
}

// Host holds the facts that do not change while the agent runs. hostfacts.Read fills it.
type Host struct {
	Kernel        string   // the release, such as "6.1.0-18-amd64"
	UnsafeSysctls []string // names, or prefixes that end in "*"
	AppArmor      bool
	Swap          bool     // Burstable pods may swap
	StaticCPU     bool     // Guaranteed pods get CPUs of their own
	StaticMemory  bool     // Guaranteed pods are tied to memory nodes
	GatesOff      []string // the feature gates that the configuration turns off
}

// Check judges all that does not depend on other pods. It returns nil if the pod may go on to Fit.
func Check(pod *v1.Pod, node NodeInfo) *podspec.Rejection {
	// What can never work comes first, so that nobody waits out a passing trouble in vain.
	for _, check := range []func(*v1.Pod, NodeInfo) *podspec.Rejection{
		checkOS, checkFields, checkGates, checkSysctls, checkAppArmor, checkRuntime, checkPlacement, checkShutdown, checkPressure,
	} {
		if rejection := check(pod, node); rejection != nil {
			return rejection
		}
	}
	return nil
}

// CheckComeback is Check for a pod that the node has ended, and would run again with no API server. It has passed the
// rest before, and the Node's labels may not be known. Any pressure counts, or what evicted it would do so again.
func CheckComeback(pod *v1.Pod, node NodeInfo) *podspec.Rejection {
	if len(node.Pressure) > 0 && !podspec.IsProtected(pod) {
		return reject(podspec.ReasonEvicted, "The node has condition: %v.", node.Pressure)
	}
	return checkShutdown(pod, node)
}

func reject(reason, format string, args ...any) *podspec.Rejection {
	return &podspec.Rejection{Reason: reason, Detail: fmt.Sprintf(format, args...)}
}

// RestsOnNodeObject reports whether a rejection follows from what others write to the Node: its labels, taints and
// extended resources. The scheduler may have seen a newer copy.
func RestsOnNodeObject(rejection *podspec.Rejection) bool {
	return rejection.Reason == ReasonNodeAffinity || rejection.Reason == ReasonTaint || podspec.IsExtended(rejection.Shortage.Resource)
}

func checkOS(pod *v1.Pod, _ NodeInfo) *podspec.Rejection {
	if os := pod.Spec.OS; os != nil && os.Name != v1.Linux {
		return reject(ReasonOS, "spec.os.name is %q, and this node runs Linux", os.Name)
	}
	if os, ok := pod.Labels[v1.LabelOSStable]; ok && os != string(v1.Linux) {
		return reject(ReasonOSLabel, "the label %s is %q, and this node runs Linux", v1.LabelOSStable, os)
	}
	return nil
}

func checkFields(pod *v1.Pod, node NodeInfo) *podspec.Rejection {
	if node.Host.isOff("PodLevelResources") && resourcehelper.IsPodLevelResourcesSet(pod) {
		return &podspec.Rejection{Reason: ReasonPodResources, Field: "spec.resources", Detail: "PodLevelResources feature gate is disabled"}
	}
	if path, why := RefusedField(&pod.Spec); path != "" {
		return &podspec.Rejection{Reason: ReasonUnsupported, Field: path, Detail: path + " is not supported: " + why}
	}
	return nil
}

func checkPlacement(pod *v1.Pod, node NodeInfo) *podspec.Rejection {
	object := node.Object
	if object == nil {
		return nil
	}
	if name := pod.Spec.NodeName; name != "" && name != object.Name {
		return reject(ReasonNodeName, "spec.nodeName is %q, and this node is %q", name, object.Name)
	}
	// Terms that do not parse match nothing, as in the scheduler.
	if matches, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(object); !matches {
		return reject(ReasonNodeAffinity, "Predicate NodeAffinity failed: the node's labels do not match the pod's node selector or affinity")
	}
	if podspec.IsStatic(pod) {
		return nil
	}
	for i := range object.Spec.Taints {
		if taint := &object.Spec.Taints[i]; taint.Effect == v1.TaintEffectNoExecute && !tolerates(pod, taint) {
			return reject(ReasonTaint, "the pod does not tolerate the node's taint %s", taint.ToString())
		}
	}
	return nil
}

func tolerates(pod *v1.Pod, taint *v1.Taint) bool {
	// A server that stored a Gt or Lt toleration has those operators turned on.
	return schedulinghelper.TolerationsTolerateTaint(klog.Logger{}, pod.Spec.Tolerations, taint, true)
}

func checkShutdown(_ *v1.Pod, node NodeInfo) *podspec.Rejection {
	if node.ShuttingDown {
		return reject(ReasonShutdown, "the node is shutting down")
	}
	return nil
}

func checkPressure(pod *v1.Pod, node NodeInfo) *podspec.Rejection {
	if len(node.Pressure) == 0 || podspec.IsProtected(pod) {
		return nil
	}
	// The scheduler still sends these pods to a node that is short of memory alone.
	if slices.Equal(node.Pressure, []v1.NodeConditionType{v1.NodeMemoryPressure}) {
		taint := &v1.Taint{Key: v1.TaintNodeMemoryPressure, Effect: v1.TaintEffectNoSchedule}
		if podspec.QOS(pod) != v1.PodQOSBestEffort || tolerates(pod, taint) {
			return nil
		}
	}
	return reject(podspec.ReasonEvicted, "The node had condition: %v.", node.Pressure)
}
