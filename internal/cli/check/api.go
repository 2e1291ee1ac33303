package check

import (
	"context"
	"encoding/json"
	"fmt"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	utilversion "k8s.io/apimachinery/pkg/util/version"

	"cleat/internal/agent"
	"cleat/internal/base/version"
	"cleat/internal/kube"
	"cleat/internal/kube/certs"
)

const sameFlags = "use the flags that the kubelet runs with: `cleat check` without arguments finds them."

// The control planes that cleat is meant for.
const oldestMinor, newestMinor = 34, 37

func (s *survey) checkAPI(ctx context.Context) {
	if s.cfg.Kubeconfig == "" {
		s.apiPods = []v1.Pod{}
		return
	}
	identity, err := certs.NewClient(agent.ClientOptions(s.cfg))
	if s.stops(err, "run this as root, restore the file, or join the node to its cluster.") {
		return
	}
	if err := identity.Problem(); err != nil {
		s.unsafe("cleat could not reach the API server", err.Error()+".")
		return
	}
	if !identity.Identified() {
		s.note("the node has no valid certificate, so its pods on the API server were not checked", "none; cleat will ask for one with "+s.cfg.BootstrapKubeconfig+".")
		return
	}
	client, err := kube.New(identity.Config())
	if err == nil {
		err = s.readAPI(ctx, client)
	}
	switch {
	case apierrors.IsForbidden(err):
		s.unsafe(fmt.Sprintf("the credentials in %s are not those of node %s: %v", s.cfg.Kubeconfig, s.cfg.NodeName, err), sameFlags)
	case err != nil:
		s.unsafe("the API server does not answer, so the node's pods could not be checked: "+err.Error(), "check again once it does.")
	}
}

func (s *survey) readAPI(ctx context.Context, client *kube.Client) error {
	var server struct{ GitVersion string }
	reply, err := client.Core().Get().AbsPath("/version").SetHeader("Accept", "application/json").DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(reply, &server)
	}
	if err != nil {
		return err
	}
	var pods v1.PodList
	bound := fields.OneTermEqualSelector("spec.nodeName", s.cfg.NodeName).String()
	if err := client.Core().Get().Resource("pods").Param("fieldSelector", bound).Do(ctx).Into(&pods); err != nil {
		return err
	}
	if err := client.Core().Get().Resource("nodes").Name(s.cfg.NodeName).Do(ctx).Error(); apierrors.IsNotFound(err) {
		s.note(fmt.Sprintf("there is no Node %s yet", s.cfg.NodeName), "none if the node is new; otherwise "+sameFlags)
	} else if err != nil {
		return err
	}
	s.client, s.apiPods = client, append([]v1.Pod{}, pods.Items...)
	s.saw("the API server %s, which has %s for this node", server.GitVersion, count(len(pods.Items), "pod"))

	switch parsed, err := utilversion.ParseGeneric(server.GitVersion); {
	case err != nil || parsed.Minor() < oldestMinor || parsed.Minor() > newestMinor:
		s.unsafe(fmt.Sprintf("cleat is made for control planes 1.%d to 1.%d, not %s", oldestMinor, newestMinor, server.GitVersion), "upgrade whichever is behind.")
	case parsed.Minor() < newestMinor:
		s.note(fmt.Sprintf("cleat reports version %s, newer than the control plane, which kubeadm's preflight checks object to", version.Kubernetes),
			"leave the upstream kubelet's binary on PATH, as cleat-swap does, or pass kubeadm --ignore-preflight-errors=KubeletVersion.")
	}
	return nil
}
