package admit

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func podOf(t *testing.T, manifest string) *v1.Pod {
	t.Helper()
	pod := &v1.Pod{}
	if err := yaml.UnmarshalStrict([]byte(manifest), pod); err != nil {
		t.Fatal(err)
	}
	return pod
}

func TestAGateThatIsOffRefusesOnlyItsUsers(t *testing.T) {
	users := map[string]string{
		"ClusterTrustBundleProjection":         "spec: {volumes: [{projected: {sources: [{clusterTrustBundle: {path: a}}]}}]}",
		"ContainerRestartRules":                "spec: {containers: [{restartPolicyRules: [{action: Restart}]}]}",
		"DRAExtendedResource":                  "status: {extendedResourceClaimStatus: {resourceClaimName: a}}",
		"DynamicResourceAllocation":            "spec: {resourceClaims: [{name: a}]}",
		"EnvFiles":                             "spec: {initContainers: [{env: [{valueFrom: {fileKeyRef: {key: a}}}]}]}",
		"HostnameOverride":                     "spec: {hostnameOverride: a}",
		"ImageVolume":                          "spec: {volumes: [{image: {reference: a}}]}",
		"PodCertificateRequest":                "spec: {volumes: [{projected: {sources: [{podCertificate: {signerName: a}}]}}]}",
		"ProcMountType":                        "spec: {containers: [{securityContext: {procMount: Unmasked}}]}",
		"RestartAllContainersOnContainerExits": "spec: {containers: [{restartPolicyRules: [{action: RestartAllContainers}]}]}",
		"SELinuxChangePolicy":                  "spec: {securityContext: {seLinuxChangePolicy: MountOption}}",
		"SupplementalGroupsPolicy":             "spec: {securityContext: {supplementalGroupsPolicy: Strict}}",
		"UserNamespacesSupport":                "spec: {hostUsers: false}",
	}
	plain := podOf(t, "spec: {hostUsers: true, securityContext: {supplementalGroupsPolicy: Merge}, containers: [{securityContext: {procMount: Default}}]}")
	for _, f := range features {
		off, user := NodeInfo{Host: Host{GatesOff: []string{f.gate}}}, podOf(t, users[f.gate])
		if got := Check(user, off); got == nil || !strings.Contains(got.Detail, f.gate) {
			t.Errorf("without %s, its user gets %+v", f.gate, got)
		}
		if on, other := Check(user, NodeInfo{}), Check(plain, off); on != nil || other != nil {
			t.Errorf("with %s its user gets %+v; without, another pod gets %+v", f.gate, on, other)
		}
	}
}

func TestAResizeNeedsItsGate(t *testing.T) {
	const before = "spec: {resources: {limits: {cpu: 5}}, initContainers: [{name: i, resources: {limits: {cpu: 3}}}], containers: [{name: c, resources: {limits: {cpu: 1}}}]}"
	for gate, refused := range map[string]string{
		"InPlacePodVerticalScaling": "1 3 5", "InPlacePodVerticalScalingInitContainers": "3", "InPlacePodLevelResourcesVerticalScaling": "5",
	} {
		for _, changed := range []string{"1", "3", "5"} {
			got := CheckResize(podOf(t, before), podOf(t, strings.Replace(before, changed, "4", 1)), NodeInfo{Host: Host{GatesOff: []string{gate}}})
			if (got != nil) != strings.Contains(refused, changed) {
				t.Errorf("without %s, a change of the limit %s gets %+v", gate, changed, got)
			}
		}
	}
}
