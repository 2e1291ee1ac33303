package server

import (
	"cmp"
	"net/http"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

func (s *Server) pods(w http.ResponseWriter, _ *http.Request) error {
	var pods []v1.Pod
	for _, view := range realPods(s.Pods) {
		pods = append(pods, *view.Pod)
	}
	return writePods(w, pods)
}

// realPods leaves out the sketches that stand for an orphan's leftovers while those are removed.
func realPods(pods podview.Lister) []*podview.Pod {
	return slices.DeleteFunc(slices.Clone(pods.All()), func(view *podview.Pod) bool { return len(view.Pod.Spec.Containers) == 0 })
}

// runningPods asks the runtime, so it also shows what no source of pods knows of.
func (s *Server) runningPods(w http.ResponseWriter, r *http.Request) error {
	sandboxes, err := s.Runtime.ListPodSandbox(r.Context(), &runtimeapi.ListPodSandboxRequest{
		Filter: &runtimeapi.PodSandboxFilter{State: &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}},
	})
	if err != nil {
		return runtimeFailure(err)
	}
	containers, err := s.Runtime.ListContainers(r.Context(), &runtimeapi.ListContainersRequest{
		Filter: &runtimeapi.ContainerFilter{State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING}},
	})
	if err != nil {
		return runtimeFailure(err)
	}
	var pods []v1.Pod
	places := map[string]int{}
	place := func(namespace, name, uid string) *v1.Pod {
		if _, known := places[uid]; !known {
			places[uid] = len(pods)
			pods = append(pods, v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(uid)}})
		}
		return &pods[places[uid]]
	}
	for _, sandbox := range sandboxes.GetItems() {
		place(sandbox.GetMetadata().GetNamespace(), sandbox.GetMetadata().GetName(), sandbox.GetMetadata().GetUid())
	}
	for _, c := range containers.GetContainers() {
		if labels := c.GetLabels(); labels[kubelettypes.KubernetesPodUIDLabel] != "" {
			pod := place(labels[kubelettypes.KubernetesPodNamespaceLabel], labels[kubelettypes.KubernetesPodNameLabel], labels[kubelettypes.KubernetesPodUIDLabel])
			pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: c.GetMetadata().GetName(), Image: c.GetImage().GetImage()})
		}
	}
	return writePods(w, pods)
}

func writePods(w http.ResponseWriter, pods []v1.Pod) error {
	slices.SortFunc(pods, func(a, b v1.Pod) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return writeJSON(w, v1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: append([]v1.Pod{}, pods...)})
}

// findPod finds the pod that the path names. A UID in the path may be a static pod's own or its mirror's.
func (s *Server) findPod(r *http.Request) (*podview.Pod, error) {
	namespace, name, uid := r.PathValue("namespace"), r.PathValue("pod"), types.UID(r.PathValue("uid"))
	for _, view := range []*podview.Pod{s.Pods.ByName(namespace, name), s.Pods.ByUID(uid)} {
		if view != nil && view.Pod.Namespace == namespace && view.Pod.Name == name &&
			(uid == "" || uid == view.Pod.UID || uid == view.APIUID) {
			return view, nil
		}
	}
	return nil, refuse(http.StatusNotFound, "pod %q does not exist", name)
}

func (s *Server) findContainer(r *http.Request) (*podview.Pod, *v1.Container, error) {
	view, err := s.findPod(r)
	if err != nil {
		return nil, nil, err
	}
	c, _ := podspec.Container(view.Pod, r.PathValue("container"))
	if c == nil {
		return nil, nil, refuse(http.StatusNotFound, "container %q not found in pod %q", r.PathValue("container"), view.Pod.Name)
	}
	return view, c, nil
}

// findRunning finds the instance of the container that the path names.
func (s *Server) findRunning(r *http.Request) (*podview.Pod, *v1.Container, *plan.Instance, error) {
	view, c, err := s.findContainer(r)
	if err != nil {
		return nil, nil, nil, err
	}
	for i := range view.Runtime.Instances {
		if instance := &view.Runtime.Instances[i]; instance.Name == c.Name && instance.Live() {
			return view, c, instance, nil
		}
	}
	// kubectl and scripts know these words and this status from the upstream kubelet.
	return nil, nil, nil, refuse(http.StatusInternalServerError, "container not found (%q)", c.Name)
}
