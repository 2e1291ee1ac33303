package storage

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"cleat/internal/volume/mounttest"
	"cleat/test/cluster"
	"cleat/test/csidriver"
)

// TestEitherAgentUndoesTheOthersMounts swaps cleat with the upstream kubelet, or with the release that CLEAT_OTHER_AGENT names.
func TestEitherAgentUndoesTheOthersMounts(t *testing.T) {
	onlyCleat(t)
	other := cmp.Or(os.Getenv("CLEAT_OTHER_AGENT"), cluster.Tool("kubelet"))
	c := cluster.Start(t, cluster.Options{Agent: other, Config: "nodeStatusUpdateFrequency: 1s"})
	s := scene{c, csidriver.StartFolders(t, c, "disks.test", storagev1.CSIDriverSpec{})}
	rawDevice, _ := mounttest.LoopDevice(t)
	localDevice, _ := mounttest.LoopDevice(t)
	raw := s.disks.Source("raw")
	raw.CSI.VolumeAttributes = map[string]string{"device": rawDevice}
	volumes := []func(*v1.Pod){
		cluster.WithVolume("data", csidriver.Claim(t, c, "data", s.disks.Source("data"))),
		withDevice("raw", csidriver.Claim(t, c, "raw", raw, block)),
		cluster.WithVolume("local", csidriver.Claim(t, c, "local", local(localDevice))),
	}
	for _, turn := range []struct{ pod, next string }{{"theirs", cluster.Cleat()}, {"ours", other}} {
		running := s.Run(t, script(turn.pod, "true", volumes...))
		listed := s.Nodes.Wait(t, s.Name, "uses both volumes", func(n *v1.Node) bool { return len(n.Status.VolumesInUse) == 2 })
		calls := len(s.disks.Calls("raw"))
		s.SwapAgent(t, turn.next)
		cluster.Eventually(t, "the next agent has published the device again", func() bool {
			return len(s.disks.Calls("raw")) > calls && strings.HasSuffix(s.disks.Story("raw"), "Publish")
		})
		s.Pods.AlwaysSince(t, running, "keeps its container", func(p *v1.Pod) bool { return cluster.ID(p) == cluster.ID(running) })
		s.Nodes.AlwaysSince(t, listed, "keeps both in use", func(n *v1.Node) bool { return len(n.Status.VolumesInUse) == 2 })
		cluster.Eventually(t, "one loop device holds the raw device", func() bool { return loopsOf(running) == 1 })
		s.remove(t, turn.pod)
		s.waitUntilNothingIsLeft(t)
		if guards := loopsOf(running); guards != 0 {
			t.Errorf("%d loop devices are left of pod %s", guards, turn.pod)
		}
	}
}

func loopsOf(pod *v1.Pod) (count int) {
	files, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, file := range files {
		if backing, _ := os.ReadFile(file); strings.Contains(string(backing), string(pod.UID)) {
			count++
		}
	}
	return count
}
