package pressure

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// Candidate is a pod that could be evicted, with its use of the scarce resource and its request for it.
type Candidate struct {
	Pod     *v1.Pod
	Use     Use
	Request int64
}

// Evictable reports whether the pod holds resources, and may lose them.
func Evictable(pod *podview.Pod) bool { return pod.Active && !podspec.IsProtected(pod.Pod) }

// NewCandidate finds the pod's request for what the signal measures.
func NewCandidate(pod *v1.Pod, use Use, signal Signal) Candidate {
	request := podspec.Requests(pod)[kinds[signal].resource]
	return Candidate{Pod: pod, Use: use, Request: request.Value()}
}

// Rank sorts pods as Kubernetes documents: those that use more than they requested come first, then those of lower
// priority, then those further beyond their request. Inodes and process IDs cannot be requested, so priority leads there.
func Rank(candidates []Candidate, signal Signal) {
	within := func(c Candidate) int {
		if signal.InBytes() && c.Use.Total <= c.Request {
			return 1
		}
		return 0
	}
	slices.SortFunc(candidates, func(a, b Candidate) int {
		return cmp.Or(
			cmp.Compare(within(a), within(b)),
			cmp.Compare(podspec.Priority(a.Pod), podspec.Priority(b.Pod)),
			cmp.Compare(b.Use.Total-b.Request, a.Use.Total-a.Request),
			cmp.Compare(a.Pod.UID, b.Pod.UID),
		)
	})
}

// Verdict says why the pod goes, in the words that tools match on. A negative softGrace leaves the pod its own.
func (c Candidate) Verdict(g Gauge, softGrace int64) podspec.Verdict {
	name := kinds[g.Signal].resource
	var message strings.Builder
	fmt.Fprintf(&message, "The node was low on resource: %s. Threshold quantity: %s, available: %s. ",
		name, quantity(g.Limit(), name), quantity(g.Available, name))
	annotations := map[string]string{"starved_resource": string(name)}
	if own := c.Pod.Spec.Resources; own != nil && name == memory.resource && !own.Requests.Memory().IsZero() {
		use := quantity(c.Use.Total, name)
		fmt.Fprintf(&message, "Pod %s was using %s, request is %s, has larger consumption of %s. ", c.Pod.Name, use, own.Requests.Memory(), name)
		annotations["offending_pod"], annotations["offending_pod_usage"] = c.Pod.Name, use.String()
	}
	var offenders, usages []string
	for container := range podspec.Containers(c.Pod) {
		if use, request := c.Use.Containers[container.Name], container.Resources.Requests[name]; g.Signal.InBytes() && use > request.Value() {
			fmt.Fprintf(&message, "Container %s was using %s, request is %s, has larger consumption of %s. ",
				container.Name, quantity(use, name), &request, name)
			offenders, usages = append(offenders, container.Name), append(usages, quantity(use, name).String())
		}
	}
	annotations["offending_containers"], annotations["offending_containers_usage"] = strings.Join(offenders, ","), strings.Join(usages, ",")
	verdict := podspec.Verdict{Reason: podspec.ReasonEvicted, Message: message.String(), Disruption: true, Annotations: annotations}
	if g.Hard {
		verdict.Grace = new(int64(0))
	} else if softGrace >= 0 {
		verdict.Grace = &softGrace
	}
	return verdict
}

func quantity(amount int64, name v1.ResourceName) *resource.Quantity {
	if name == memory.resource || name == bytes.resource {
		return resource.NewQuantity(amount, resource.BinarySI)
	}
	return resource.NewQuantity(amount, resource.DecimalSI)
}
