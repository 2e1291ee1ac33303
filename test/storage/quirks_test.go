package storage

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"cleat/internal/volume/mounttest"
	"cleat/test/cluster"
	"cleat/test/csidriver"
)

func inlineOnly() storagev1.CSIDriverSpec {
	return storagev1.CSIDriverSpec{
		AttachRequired: new(false), PodInfoOnMount: new(true),
		VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecycleEphemeral},
	}
}

func inlineFrom(driver *csidriver.Folders) func(*v1.Pod) {
	return cluster.WithVolume("data", v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: driver.Name}})
}

func inlineHandle(pod *v1.Pod) string {
	return fmt.Sprintf("csi-%x", sha256.Sum256([]byte(string(pod.UID)+"data")))
}

func (s scene) secretsStore(t *testing.T) {
	var providerUp atomic.Bool
	driver := csidriver.StartFolders(t, s.Cluster, "secrets.test", inlineOnly(), csidriver.SecretsStore(&providerUp))
	pod := s.Create(t, script("secrets", "echo found $(cat /data/password) >/m/secrets", inlineFrom(driver)))
	data := driver.Data(inlineHandle(pod))
	s.Exec(t, "sh", "-ec", "mkdir -p "+data+"; echo sesame >"+data+"/password")
	cluster.Eventually(t, "publishing is tried again", func() bool { return len(driver.Calls(inlineHandle(pod))) > 1 })
	providerUp.Store(true)
	s.WaitMarks(t, "secrets", "found sesame")
	s.remove(t, "secrets")
}

func (s scene) azureDisk(t *testing.T) {
	const zone = "topology.azure.test/zone"
	driver := csidriver.StartFolders(t, s.Cluster, "azure.test", storagev1.CSIDriverSpec{}, csidriver.AzureDisk(zone))
	s.Nodes.Wait(t, s.Name, "has the label, empty", func(n *v1.Node) bool {
		value, labelled := n.Labels[zone]
		return labelled && value == ""
	})
	claim := csidriver.Claim(t, s.Cluster, "azure", driver.Source("azure"), func(pv *v1.PersistentVolume) {
		pv.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchExpressions: []v1.NodeSelectorRequirement{{Key: zone, Operator: v1.NodeSelectorOpIn, Values: []string{""}}},
		}}}}
	})
	s.Run(t, script("azure", "true", cluster.WithVolume("data", claim), func(p *v1.Pod) { p.Spec.NodeName = "" }))
	s.remove(t, "azure")
	s.waitUntilUnused(t, driver.Driver, "azure")
}

func (s scene) metaFuse(t *testing.T) {
	driver := csidriver.StartFolders(t, s.Cluster, "fuse.test", inlineOnly(), csidriver.MetaFuse("socket"))
	s.Run(t, script("fuse", "true", inlineFrom(driver), cluster.WithVolume("socket", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})))
	s.remove(t, "fuse")
}

// busyDisks has a pod leave while its volumes cannot be unstaged, and then kills the agent.
func (s scene) busyDisks(t *testing.T) {
	onlyCleat(t) // upstream forgets what is staged for no pod
	var busy atomic.Bool
	busy.Store(true)
	driver := csidriver.StartFolders(t, s.Cluster, "busy.test", storagev1.CSIDriverSpec{}, csidriver.PersistentDisk(&busy))
	device, _ := mounttest.LoopDevice(t)
	raw := driver.Source("busy-raw")
	raw.CSI.VolumeAttributes = map[string]string{"device": device}
	s.Run(t, script("busy", "true", cluster.WithVolume("data", csidriver.Claim(t, s.Cluster, "busy", driver.Source("busy"))),
		withDevice("raw", csidriver.Claim(t, s.Cluster, "busy-raw", raw, block))))
	handles := []string{"busy", "busy-raw"}
	bothInUse := func(n *v1.Node) bool { return driver.InUse(n, handles[0]) && driver.InUse(n, handles[1]) }
	listed := s.Nodes.Wait(t, s.Name, "uses both", bothInUse)
	s.remove(t, "busy")

	s.Kill(t, cluster.Agent)
	before := []int{len(driver.Calls(handles[0])), len(driver.Calls(handles[1]))}
	s.Start(t, cluster.Agent)
	for i, handle := range handles {
		cluster.Eventually(t, "the next agent goes on unstaging "+handle, func() bool {
			return len(driver.Calls(handle)) > before[i]+1 && strings.HasSuffix(driver.Story(handle), "Unstage Unstage")
		})
	}
	s.Nodes.AlwaysSince(t, listed, "keeps both in use", bothInUse)
	busy.Store(false)
	for _, handle := range handles {
		s.waitUntilUnused(t, driver.Driver, handle)
	}
}

// driverAway restarts the agent without a running pod's driver, and then the pod's container.
func (s scene) driverAway(t *testing.T) {
	onlyCleat(t)
	driver := csidriver.StartFolders(t, s.Cluster, "away.test", storagev1.CSIDriverSpec{})
	running := s.Run(t, script("away", "echo run >>/data/runs; wc -l </data/runs >/m/away",
		cluster.WithVolume("data", csidriver.Claim(t, s.Cluster, "away", driver.Source("away")))))
	s.WaitMarks(t, "away", "1")
	s.Kill(t, cluster.Agent)
	socket := "/var/lib/kubelet/plugins_registry/away.test.sock"
	s.Exec(t, "mv", socket, "/var/lib/kubelet/away.sock")
	s.Start(t, cluster.Agent)
	s.KillTask(t, cluster.ID(running))
	s.WaitMarks(t, "away", "2")

	s.Exec(t, "mv", "/var/lib/kubelet/away.sock", socket)
	waitForStory(t, driver.Driver, "away", "Stage Publish Stage Publish")
	s.remove(t, "away")
	s.waitUntilUnused(t, driver.Driver, "away")
}
