package check

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/agent"
	"cleat/internal/host/hostfacts"
	"cleat/internal/pod/admit"
	"cleat/internal/pod/podspec"
	"cleat/internal/staticpod"
	"cleat/internal/volume/persistent"
)

// live gives the ready sandboxes of static pods or of the API's, by "namespace/name".
func (s *survey) live(static bool) map[string]*runtimeapi.PodSandbox {
	sandboxes := map[string]*runtimeapi.PodSandbox{}
	for _, listed := range s.running {
		for _, sandbox := range listed.Sandboxes {
			from := sandbox.GetAnnotations()[podspec.SourceAnnotation]
			if sandbox.GetState() == runtimeapi.PodSandboxState_SANDBOX_READY && static == (from == podspec.SourceFile || from == podspec.SourceHTTP) {
				sandboxes[sandbox.GetMetadata().GetNamespace()+"/"+sandbox.GetMetadata().GetName()] = sandbox
			}
		}
	}
	return sandboxes
}

func (s *survey) previous() staticpod.Previous {
	previous := staticpod.Previous{Mirror: staticpod.NoMirror, Sandboxes: func(context.Context) (all []*runtimeapi.PodSandbox, _ error) {
		for _, listed := range s.running {
			all = append(all, listed.Sandboxes...)
		}
		return all, nil
	}}
	if s.client != nil {
		previous.Mirror = s.client.Pod
	}
	return previous
}

func (s *survey) checkStaticPods(ctx context.Context) {
	pods, refusals, err := staticpod.Preview(ctx, agent.StaticPodOptions(s.cfg), s.previous())
	if s.stops(err, "change that setting.") {
		return
	}
	broken := false
	for _, refusal := range refusals {
		switch refusal.Scope {
		case staticpod.OfField:
			s.note(refusal.Message, "correct or remove it. Either agent ignores it.")
		case staticpod.OfBackup:
			s.note(refusal.Message, "move the copy out of the folder: the upstream kubelet may run it.")
		case staticpod.OfManifest:
			broken = true
			s.unsafe(refusal.Message, "correct the manifest, or remove it. Until then cleat leaves its pod alone, and does not restart it.")
		}
	}
	live, kept := s.live(true), 0
	for _, pod := range pods {
		name := podspec.FullName(pod)
		sandbox, runs := live[name]
		delete(live, name)
		switch {
		case runs && sandbox.GetMetadata().GetUid() != string(pod.UID):
			s.unsafe(fmt.Sprintf("static pod %s would restart: its manifest is newer than the pod, and no mirror pod shows that they agree", name),
				"if you edited the manifest, let the kubelet apply it first; if not, check again once the pod has a mirror.")
		case s.checkPod(pod, runs) && runs:
			kept++
		case !runs && s.running != nil:
			s.note(fmt.Sprintf("static pod %s is not running, and cleat would try to start it", name), "remove its manifest if it should not run.")
		}
	}
	if !broken {
		s.wouldStop(live, "no manifest defines", "restore the manifests, or "+sameFlags)
	}
	if kept > 0 {
		s.saw("%s would keep running", count(kept, "static pod"))
	}
}

func (s *survey) checkAPIPods(ctx context.Context) {
	if s.apiPods == nil {
		return
	}
	live, kept := s.live(false), 0
	for i := range s.apiPods {
		pod := &s.apiPods[i]
		if podspec.IsMirror(pod) {
			continue
		}
		sandbox, runs := live[podspec.FullName(pod)]
		if runs = runs && types.UID(sandbox.GetMetadata().GetUid()) == pod.UID; runs {
			delete(live, podspec.FullName(pod))
		}
		if pod.DeletionTimestamp == nil && !podspec.IsTerminal(pod.Status.Phase) && s.checkPod(pod, runs) && runs && s.checkVolumes(ctx, pod) {
			kept++
		}
	}
	why := "the API server does not have for this node"
	if s.cfg.Kubeconfig == "" {
		why = "came from an API server, and there is no --kubeconfig"
	}
	s.wouldStop(live, why, "if the pods were just deleted, check again; otherwise "+sameFlags)
	if kept > 0 {
		s.saw("%s from the API server would keep running", count(kept, "pod"))
	}
}

func (s *survey) wouldStop(sandboxes map[string]*runtimeapi.PodSandbox, why, fix string) {
	if names := slices.Sorted(maps.Keys(sandboxes)); len(names) > 0 {
		s.unsafe(fmt.Sprintf("cleat would stop %s that %s: %s", count(len(names), "running pod"), why, strings.Join(names, ", ")), fix)
	}
}

// checkPod reports whether the pod has nothing to fear.
func (s *survey) checkPod(pod *v1.Pod, runs bool) bool {
	before, name := len(s.Findings), podspec.FullName(pod)
	if rejection := s.admission(pod); rejection != nil {
		outcome := "would be refused"
		if runs {
			outcome = "would keep running, but a new one like it would be refused"
		}
		s.unsafe(fmt.Sprintf("pod %s %s: %s", name, outcome, rejection),
			"change the pod, or keep it on nodes with the upstream kubelet.")
	}
	if !runs {
		return len(s.Findings) == before
	}
	for _, listed := range s.running[pod.UID].Containers {
		spec, _ := podspec.Container(pod, listed.GetMetadata().GetName())
		if listed.GetState() == runtimeapi.ContainerState_CONTAINER_RUNNING && spec != nil &&
			listed.GetAnnotations()[podspec.ContainerHashAnnotation] != podspec.ContainerHash(spec) {
			s.unsafe(fmt.Sprintf("container %s of pod %s would restart: the pod's image has changed, or a kubelet older than 1.31 made it", spec.Name, name),
				"let the kubelet restart it first.")
		}
	}
	if _, err := os.Stat(s.cfg.Layout.Pod(pod.UID)); err != nil {
		s.unsafe(fmt.Sprintf("pod %s would lose its volumes' updates: %v", name, err), "correct --root-dir, or "+sameFlags)
	}
	if s.cgroups != nil {
		if group, wanted := s.cgroups.Pod(pod); wanted && !group.Exists() {
			s.unsafe(fmt.Sprintf("pod %s is not in the cgroup %s, where cleat would limit and measure it", name, group.Path()),
				"correct cgroupDriver, cgroupRoot or cgroupsPerQOS, or "+sameFlags)
		}
	}
	return len(s.Findings) == before
}

// checkVolumes reports whether cleat could go on with a running pod's persistent volumes.
func (s *survey) checkVolumes(ctx context.Context, pod *v1.Pod) bool {
	before := len(s.Findings)
	for _, volume := range pod.Spec.Volumes {
		if err := persistent.CheckRemount(ctx, persistent.Server{Client: s.client}, pod, &volume); err != nil {
			s.unsafe(fmt.Sprintf("volume %s of pod %s could not be mounted again: %v", volume.Name, podspec.FullName(pod), err),
				"move the pod to a node with the upstream kubelet first.")
		}
	}
	return len(s.Findings) == before
}

// admission leaves out placement: the scheduler has seen to it, and the upstream kubelet judges it no differently.
func (s *survey) admission(pod *v1.Pod) *podspec.Rejection {
	node := &v1.Node{}
	node.Status.NodeInfo.ContainerRuntimeVersion = s.health.Version.GetRuntimeName() + "://" + s.health.Version.GetRuntimeVersion()
	rejection := admit.Check(pod, admit.NodeInfo{Object: node, Runtime: s.health.Status, Host: hostfacts.Read(agent.HostFactsOptions(s.cfg))})
	if rejection != nil && slices.Contains([]string{admit.ReasonNodeName, admit.ReasonNodeAffinity, admit.ReasonTaint}, rejection.Reason) {
		return nil
	}
	return rejection
}
