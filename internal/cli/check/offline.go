package check

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/kube/offline"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri"
	"cleat/internal/volume/persistent"
)

// Offline says which of the node's pods would not come back from a reboot without the API server. It is like Node otherwise.
func Offline(ctx context.Context, args []string) (*Report, error) {
	return look(ctx, args, func(s *survey) []step {
		s.Findings = nil // the settings' warnings are for a swap
		return []step{s.readPods, s.checkOfflinePods}
	})
}

// readPods keeps, of what checkAPI finds, only why there are no pods to look at.
func (s *survey) readPods(ctx context.Context) {
	if s.checkAPI(ctx); s.apiPods != nil {
		s.Findings = nil
	} else if s.Safe() {
		s.unsafe("the node's pods could not be read", "check again once the node has joined its cluster.")
	}
}

// obstacle is one reason why a pod would not come back.
type obstacle struct{ why, fix string }

func (s *survey) checkOfflinePods(ctx context.Context) {
	if s.cfg.Kubeconfig == "" {
		s.saw("this node has no API server, and its static pods need none")
		return
	}
	network, back := s.foreignNetworkPlugins(ctx), 0
	var bare, replaced []string
	for i := range s.apiPods {
		pod := &s.apiPods[i]
		if podspec.IsMirror(pod) || pod.DeletionTimestamp != nil || podspec.IsTerminal(pod.Status.Phase) {
			continue
		}
		obstacles := slices.Concat(s.notKept(pod), specObstacles(pod), s.volumeObstacles(ctx, pod), s.imageObstacles(ctx, pod))
		for _, found := range obstacles {
			s.unsafe(fmt.Sprintf("pod %s would not come back: %s", podspec.FullName(pod), found.why), found.fix)
		}
		if len(obstacles) > 0 {
			continue
		}
		if back++; !plan.IsReplaced(pod) {
			bare = append(bare, podspec.FullName(pod))
		}
		if !outlastsOutage(pod) {
			replaced = append(replaced, podspec.FullName(pod))
		}
	}
	if s.apiPods != nil {
		s.saw("%s would come back after a reboot without the API server", count(back, "pod"))
	}
	if len(network) > 0 {
		s.note("pods with a network of their own come back only if its plugin does without the API server: "+strings.Join(network, ", "),
			"try a reboot with the control plane cut off, or use plugins that are known to, such as bridge with host-local.")
	}
	if len(bare) > 0 {
		s.note("these would not come back from an eviction, since no controller would replace them: "+strings.Join(bare, ", "), "run them as a Deployment.")
	}
	if len(replaced) > 0 {
		s.note("the control plane deletes these during a long outage, and they stop once the node hears of that: "+strings.Join(replaced, ", "),
			"let them tolerate "+v1.TaintNodeUnreachable+" and "+v1.TaintNodeNotReady+" with no tolerationSeconds.")
	}
	if s.cfg.CloudProvider != "" && len(s.cfg.NodeIPs) == 0 {
		s.note("the node would not know its address, which its cloud provider sets", "give it with --node-ip.")
	}
}

func (s *survey) notKept(pod *v1.Pod) []obstacle {
	if !s.cfg.OfflineRecovery {
		return []obstacle{{"offline recovery is off", "run cleat with --offline-recovery; docs/offline.md says what that puts on the disk."}}
	}
	if !podspec.HasStarted(pod) {
		return []obstacle{{"it has not started yet", "see why with cleat explain, or check again in a moment."}}
	}
	if missing := offline.Missing(s.cfg.Layout, pod); len(missing) > 0 {
		return []obstacle{{"the disk does not have " + strings.Join(missing, ", "), "see that cleat runs with these flags, and that the disk has room."}}
	}
	return nil
}

func specObstacles(pod *v1.Pod) (found []obstacle) {
	if pod.Spec.RestartPolicy == v1.RestartPolicyNever {
		found = append(found, obstacle{"its restartPolicy is Never, so it runs only once", "use Always, or OnFailure for a Job."})
	}
	if len(pod.Spec.ResourceClaims) > 0 || pod.Status.ExtendedResourceClaimStatus != nil {
		found = append(found, obstacle{"its ResourceClaims are prepared only with the API server", "get the devices from a device plugin."})
	}
	for used := range podspec.UsedVolumes(pod) {
		if projected := podspec.Volume(pod, used.Name).Projected; projected != nil && slices.ContainsFunc(projected.Sources, func(source v1.VolumeProjection) bool {
			return source.ClusterTrustBundle != nil || source.PodCertificate != nil
		}) {
			found = append(found, obstacle{
				fmt.Sprintf("volume %s has a cluster trust bundle or a pod certificate, which are not kept", used.Name), "mount a ConfigMap or a Secret instead.",
			})
		}
	}
	return found
}

func (s *survey) volumeObstacles(ctx context.Context, pod *v1.Pod) (found []obstacle) {
	for used := range podspec.UsedVolumes(pod) {
		switch why, err := persistent.WhyNotOffline(ctx, persistent.Server{Client: s.client}, pod, podspec.Volume(pod, used.Name)); {
		case err != nil:
			found = append(found, obstacle{fmt.Sprintf("volume %s could not be looked up: %v", used.Name, err), "correct that, and check again."})
		case why != "":
			found = append(found, obstacle{
				fmt.Sprintf("volume %s would not be mounted: %s", used.Name, why), "use a local volume, or a CSI driver that needs no attachment.",
			})
		}
	}
	return found
}

// imageObstacles goes by what each container has run, which is what it falls back on.
func (s *survey) imageObstacles(ctx context.Context, pod *v1.Pod) (found []obstacle) {
	if !podspec.HasStarted(pod) {
		return nil
	}
	for _, shown := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		var reply *runtimeapi.ImageStatusResponse
		var err error
		if shown.ImageID != "" {
			reply, err = s.images.ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: shown.ImageID}})
		}
		switch {
		case err != nil:
			found = append(found, obstacle{"its images could not be looked for: " + cri.Describe(err), "check again once the runtime answers."})
			return found
		case reply.GetImage() == nil:
			found = append(found, obstacle{
				fmt.Sprintf("the node has no image that container %s has run, and its registry may be out of reach too", shown.Name), "let it start once while online.",
			})
		}
	}
	return found
}

// outlastsOutage reports whether the control plane leaves the pod on a node that it does not hear from.
func outlastsOutage(pod *v1.Pod) bool {
	matches := func(t v1.Toleration) bool {
		return (t.Key == "" || t.Key == v1.TaintNodeUnreachable) && (t.Effect == "" || t.Effect == v1.TaintEffectNoExecute) && t.Value == ""
	}
	i := slices.IndexFunc(pod.Spec.Tolerations, matches)
	return i >= 0 && pod.Spec.Tolerations[i].TolerationSeconds == nil
}

// selfContained are the CNI project's own plugins, which ask nothing of Kubernetes.
var selfContained = strings.Fields("bandwidth bridge dhcp dummy firewall host-device host-local ipvlan loopback macvlan portmap ptp sbr static tap tuning vlan vrf")

// foreignNetworkPlugins names the others, as far as the runtime tells. Only containerd does.
func (s *survey) foreignNetworkPlugins(ctx context.Context) (names []string) {
	type plugin struct {
		Type string
		IPAM struct{ Type string }
	}
	var config struct {
		Networks []struct {
			Config struct{ Plugins []struct{ Network plugin } }
		}
	}
	reply, _ := s.runtime.Status(ctx, &runtimeapi.StatusRequest{Verbose: true})
	if json.Unmarshal([]byte(reply.GetInfo()["cniconfig"]), &config) != nil {
		return []string{"the runtime does not say which it uses"}
	}
	for _, network := range config.Networks {
		for _, each := range network.Config.Plugins {
			names = append(names, each.Network.Type, each.Network.IPAM.Type)
		}
	}
	names = slices.DeleteFunc(names, func(name string) bool { return name == "" || slices.Contains(selfContained, name) })
	slices.Sort(names)
	return slices.Compact(names)
}
