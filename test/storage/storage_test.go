// Package storage tests persistent volumes. With CLEAT_AGENT naming the upstream kubelet, it tests the tests.
package storage

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/test/cluster"
	"cleat/test/csidriver"
)

// scene is a cluster with a driver that makes real mounts.
type scene struct {
	*cluster.Cluster
	disks *csidriver.Folders
}

func TestStorage(t *testing.T) {
	options := cluster.Options{}
	if upstream() {
		options.Config = "nodeStatusUpdateFrequency: 1s" // it reports volumes in use only that often
	}
	c := cluster.Start(t, options)
	s := scene{c, csidriver.StartFolders(t, c, "disks.test", storagev1.CSIDriverSpec{NodeAllocatableUpdatePeriodSeconds: new(int64(600))})}
	t.Run("together", func(t *testing.T) {
		for name, test := range map[string]func(*testing.T){
			"a hung driver holds up only its own pod": s.hungDriver,
			"Kubernetes' mock driver":                 s.mockDriver,
			"two pods share a volume":                 s.sharedVolume,
			"raw block":                               s.rawBlock,
			"inline":                                  s.inline,
			"generic ephemeral":                       s.genericEphemeral,
			"attach limit":                            s.attachLimit,
			"an in-tree kind is translated":           s.translated,
			"local device":                            s.localDevice,
			"hostPath":                                s.hostPath,
			"secrets-store: a failed publish is not taken for a success": s.secretsStore,
			"azuredisk: an empty topology value":                         s.azureDisk,
			"meta-fuse: publishing needs an emptyDir":                    s.metaFuse,
			"refusals": s.refusals,
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				test(t)
			})
		}
	})
	t.Run("a raw device is guarded while the agent is down", s.guardedDevice)
	t.Run("GCE PD: a pod leaves before its volumes are unstaged", s.busyDisks)
	t.Run("an adopted pod restarts its container without its driver", s.driverAway)
	t.Run("a StatefulSet's data survives kill -9 at every step", s.crashes)
	s.waitUntilNothingIsLeft(t)
}

func (s scene) waitUntilNothingIsLeft(t *testing.T) {
	t.Helper()
	cluster.Eventually(t, "no volume is left mounted", func() bool {
		table, err := os.ReadFile(s.Path("/proc/1/mountinfo"))
		return err == nil && !strings.Contains(string(table), "/var/lib/kubelet/plugins/") && !strings.Contains(string(table), "~csi")
	})
	cluster.Eventually(t, "no volume is left listed", func() bool {
		node, err := s.Client.CoreV1().Nodes().Get(t.Context(), s.Name, metav1.GetOptions{})
		return err == nil && len(node.Status.VolumesInUse) == 0
	})
}

func upstream() bool { return filepath.Base(cluster.Cleat()) == "kubelet" }

func onlyCleat(t *testing.T) {
	if upstream() {
		t.Skip("the upstream kubelet does not promise this")
	}
}

func (s scene) remove(t *testing.T, pods ...string) {
	t.Helper()
	for _, pod := range pods {
		s.Delete(t, pod)
	}
	for _, pod := range pods {
		s.Pods.WaitGone(t, pod)
	}
}

func (s scene) waitForEvent(t *testing.T, pod, text string) {
	t.Helper()
	cluster.Eventually(t, "an event about "+pod+" says "+text, func() bool {
		return strings.Contains(s.Kubectl(t, "get", "events", "--field-selector=involvedObject.name="+pod, "-o=jsonpath={.items[*].message}"), text)
	})
}

func (s scene) waitUntilUnused(t *testing.T, driver *csidriver.Driver, handle string) {
	t.Helper()
	cluster.Eventually(t, "the Node no longer uses "+handle, func() bool {
		node, err := s.Client.CoreV1().Nodes().Get(t.Context(), s.Name, metav1.GetOptions{})
		return err == nil && !driver.InUse(node, handle)
	})
}

func waitForStory(t *testing.T, driver *csidriver.Driver, handle, want string) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Logf("the calls were: %s", driver.Story(handle))
		}
	}()
	cluster.Eventually(t, "the calls are "+want, func() bool { return driver.Story(handle) == want })
}

func block(pv *v1.PersistentVolume) { pv.Spec.VolumeMode = new(v1.PersistentVolumeBlock) }

func withDevice(name string, source v1.VolumeSource) func(*v1.Pod) {
	return func(pod *v1.Pod) {
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
		main := &pod.Spec.Containers[0]
		main.VolumeDevices = append(main.VolumeDevices, v1.VolumeDevice{Name: name, DevicePath: "/dev/" + name})
	}
}

func withGroup(pod *v1.Pod) {
	pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(1000)), FSGroup: new(int64(2000))}
}

// script is a pod on the host's network, which starts soonest. It runs the commands and stays.
func script(name, commands string, edits ...func(*v1.Pod)) *v1.Pod {
	return cluster.Pod(name, commands+"; "+cluster.Idle, append(edits, cluster.HostNetwork, cluster.Grace(1))...)
}
