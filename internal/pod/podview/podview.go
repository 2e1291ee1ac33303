// Package podview is how the rest of the agent sees pods: as read-only snapshots that their workers publish.
package podview

import (
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/redact"
	"cleat/internal/pod/vitals"
)

// Pod is one moment of one pod. Nothing in it may be changed.
type Pod struct {
	// Pod has the resources that the node allocated, and the status as the node knows it,
	// which the API server may not have yet. A static pod has its own UID and its mirror's priority.
	Pod *v1.Pod
	// APIUID is the UID that API clients know: the pod's own, its mirror's, or none.
	APIUID types.UID
	// ReportedIP is the pod's address as far as the API server knows.
	ReportedIP string
	Runtime    plan.Runtime
	Marks      map[string]plan.Marks // by container

	// Active means admitted and not yet finished: the pod holds resources.
	Active bool
	// Ending means that the pod is being stopped for good, or has been.
	Ending bool
	// Provisional means that it has ended, and will run again unless the API server answers first.
	Provisional bool
	// Withdrawn means that its source no longer has it.
	Withdrawn bool
	// SawDiskShortage means that the pod's plan was made while a disk was short, and so removes all that it can spare.
	SawDiskShortage bool
	// Verdict is set if the node rejected or ended the pod.
	Verdict *podspec.Verdict
	// SeenAt is when this run of the agent learnt of the pod. GoneAt is set once nothing is left of it.
	SeenAt, GoneAt time.Time

	// Doing holds the steps under way, Waits what else holds the pod back.
	Doing []Entry
	Waits []plan.Wait
	// History holds the latest steps that ended, oldest first.
	History []Entry
	// Figures holds those of the latest mishaps, oldest first.
	Figures []vitals.Figures
	// Unreported is why the API server does not have this status, if sending it failed.
	Unreported string
	// Mask has the Secrets whose values the messages here may quote.
	Mask redact.Mask
}

// Lister finds the node's pods. Lookups return nil for a pod that is not there.
type Lister interface {
	All() []*Pod
	ByUID(uid types.UID) *Pod
	// ByName prefers the pod that is not ending, when an old and a new one share the name.
	ByName(namespace, name string) *Pod
	// Ended lists the pods that left the node most recently, newest first.
	Ended() []*Pod
	// Changed returns a channel that is closed when any pod next changes.
	Changed() <-chan struct{}
}

// Awaited is what the node lacks until the API server has listed its pods.
type Awaited struct {
	// Answered means that it has, or that there is none. The rest is then empty.
	Answered bool
	// Recalled means that the pods which were kept on disk have their workers.
	Recalled bool
	// Pods names those that are on the node, or were kept, and are left as they are.
	Pods []string
}
