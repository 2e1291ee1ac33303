package explain

import (
	"cmp"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// StatusGone is the status of a pod that has left the node.
const StatusGone = "Gone"

// Row is a pod's line in a list. Its columns are those of kubectl get pods, and one more.
type Row struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Ready     string `json:"ready"`
	Status    string `json:"status"`
	Restarts  int32  `json:"restarts"`
	Age       string `json:"age"`
	IP        string `json:"ip,omitempty"`
	QOS       string `json:"qos,omitempty"`
	Source    string `json:"source"`
	// Why is empty for a pod that is settled.
	Why string `json:"why,omitempty"`

	// For finding the pods that share a cause.
	cause  podspec.Cause
	detail string
}

// RowOf sums a pod up.
func RowOf(view *podview.Pod, options Options) Row { return newSubject(view, options).row(options.Now) }

func (s *subject) row(now time.Time) Row {
	view, pod := s.Pod, s.pod()
	row := Row{
		Namespace: pod.Namespace, Name: nameOf(pod), Status: statusColumn(view),
		IP: pod.Status.PodIP, QOS: string(pod.Status.QOSClass), Source: pod.Annotations[podspec.SourceAnnotation],
	}
	created := view.SeenAt
	if !pod.CreationTimestamp.IsZero() {
		created = pod.CreationTimestamp.Time
	} else if pod.Status.StartTime != nil {
		created = pod.Status.StartTime.Time
	}
	row.Age = age(now.Sub(created))
	var ready, total int
	for c, role := range podspec.Containers(pod) {
		status := statusOf(pod, c.Name)
		lasting := role == podspec.Main || role == podspec.Sidecar
		if lasting {
			total++
			if status.Ready {
				ready++
			}
		}
		if lasting || role == podspec.Init && !isTrue(pod, v1.PodInitialized) {
			row.Restarts += status.RestartCount
		}
	}
	row.Ready = fmt.Sprintf("%d/%d", ready, total)
	if findings := s.findings(); !s.settled(findings) {
		row.Why, row.cause, row.detail = findings[0].Summary, findings[0].diagnosis, s.Mask.Apply(pod, findings[0].Cause)
	}
	return row
}

// nameOf falls back on the UID, which may be all that is known of an orphan's leftovers.
func nameOf(pod *v1.Pod) string { return cmp.Or(pod.Name, string(pod.UID)) }

func statusColumn(view *podview.Pod) string {
	pod := view.Pod
	switch {
	case !view.GoneAt.IsZero():
		return StatusGone
	case pod.DeletionTimestamp != nil:
		return "Terminating"
	case view.Verdict != nil:
		return view.Verdict.Reason
	case pod.Status.Phase == v1.PodSucceeded:
		return "Completed"
	case view.Ending && !podspec.IsTerminal(pod.Status.Phase):
		return "Terminating"
	}
	passed := 0
	for c, role := range podspec.Containers(pod) {
		status := statusOf(pod, c.Name)
		trouble := troubleOf(status.State)
		switch initializing := !isTrue(pod, v1.PodInitialized) && status.Name != ""; {
		case role == podspec.Ephemeral:
		case role == podspec.Main || !initializing:
			if trouble != "" && (role == podspec.Main || !view.Ending) {
				return trouble
			}
		case role == podspec.Init && status.Ready, role == podspec.Sidecar && status.Started != nil && *status.Started:
			passed++
		case trouble != "" && trouble != "PodInitializing":
			return "Init:" + trouble
		default:
			return fmt.Sprintf("Init:%d/%d", passed, len(pod.Spec.InitContainers))
		}
	}
	return cmp.Or(pod.Status.Reason, string(pod.Status.Phase), string(v1.PodPending))
}

func troubleOf(state v1.ContainerState) string {
	switch {
	case state.Waiting != nil:
		return state.Waiting.Reason
	case state.Terminated != nil && state.Terminated.ExitCode != 0:
		return cmp.Or(state.Terminated.Reason, "Error")
	}
	return ""
}
