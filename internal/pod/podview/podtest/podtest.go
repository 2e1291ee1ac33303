// Package podtest stands in for the node's workers and its event recorder, in tests of the parts that watch pods.
package podtest

import (
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podview"
)

// Pods is a podview.Lister and a podspec.Recorder that drops its events. The zero value has no pods.
type Pods struct {
	mu      sync.Mutex
	pods    []*podview.Pod
	changed chan struct{}
	waiting []func()
}

// Active is an admitted pod whose UID is its name.
func Active(name string, priority int32) *podview.Pod {
	pod := &v1.Pod{Spec: v1.PodSpec{Priority: &priority, Containers: []v1.Container{{Name: "main"}}}}
	pod.Name, pod.Namespace, pod.UID = name, "default", types.UID(name)
	return &podview.Pod{Pod: pod, Active: true}
}

// Put adds pods, or replaces those with the same UID.
func (n *Pods) Put(pods ...*podview.Pod) {
	for _, wake := range n.put(pods) {
		wake()
	}
}

func (n *Pods) put(pods []*podview.Pod) (waiting []func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, pod := range pods {
		n.pods = append(slices.DeleteFunc(n.pods, func(p *podview.Pod) bool { return p.Pod.UID == pod.Pod.UID }), pod)
	}
	if n.changed != nil {
		close(n.changed)
		n.changed = nil
	}
	waiting, n.waiting = n.waiting, nil
	return waiting
}

// AfterChange calls wake once, when any pod next changes.
func (n *Pods) AfterChange(wake func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.waiting = append(n.waiting, wake)
}

// Finish shows a pod as stopped and released.
func (n *Pods) Finish(uid types.UID) { n.Put(&podview.Pod{Pod: n.ByUID(uid).Pod, Ending: true}) }

// All implements podview.Lister.
func (n *Pods) All() []*podview.Pod {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.pods)
}

// ByUID implements podview.Lister.
func (n *Pods) ByUID(uid types.UID) *podview.Pod {
	return n.find(func(pod *v1.Pod) bool { return pod.UID == uid })
}

// ByName implements podview.Lister.
func (n *Pods) ByName(namespace, name string) *podview.Pod {
	return n.find(func(pod *v1.Pod) bool { return pod.Namespace == namespace && pod.Name == name })
}

func (n *Pods) find(matches func(*v1.Pod) bool) *podview.Pod {
	for _, pod := range slices.Backward(n.All()) {
		if matches(pod.Pod) {
			return pod
		}
	}
	return nil
}

// Ended implements podview.Lister.
func (*Pods) Ended() []*podview.Pod { return nil }

// Changed implements podview.Lister.
func (n *Pods) Changed() <-chan struct{} {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.changed == nil {
		n.changed = make(chan struct{})
	}
	return n.changed
}

// Pod implements podspec.Recorder.
func (*Pods) Pod(_ *v1.Pod, _, _, _, _ string) {}

// Pods implements podspec.Recorder.
func (*Pods) Node(_, _, _ string) {}
