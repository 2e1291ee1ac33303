package storage

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/volume/mounttest"
	"cleat/test/cluster"
	"cleat/test/csidriver"
)

func local(path string) v1.PersistentVolumeSource {
	return v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: path}}
}

func (s scene) localDevice(t *testing.T) {
	device, _ := mounttest.LoopDevice(t)
	claim := csidriver.Claim(t, s.Cluster, "device", local(device), func(pv *v1.PersistentVolume) { pv.Spec.MountOptions = []string{"noatime"} })
	s.Run(t, script("formats", "echo hello >/data/file && grep -q '/data ext4 .*noatime' /proc/mounts && echo written >/m/formats", cluster.WithVolume("data", claim), withGroup))
	s.WaitMarks(t, "formats", "written")
	s.remove(t, "formats")

	s.Run(t, script("remounts", "cat /data/file >/m/remounts", cluster.WithVolume("data", claim)))
	s.WaitMarks(t, "remounts", "hello")
	s.remove(t, "remounts")

	s.Run(t, script("local-raw", "grep -qa hello /dev/raw && echo found >/m/local-raw", withDevice("raw", csidriver.Claim(t, s.Cluster, "local-raw", local(device), block))))
	s.WaitMarks(t, "local-raw", "found")
	s.remove(t, "local-raw")
}

// guardedDevice shows that no other disk can take a raw device's number while the agent is down.
func (s scene) guardedDevice(t *testing.T) {
	device, _ := mounttest.LoopDevice(t)
	pod := s.Run(t, script("guarded", "true", withDevice("raw", csidriver.Claim(t, s.Cluster, "guarded", local(device), block))))
	s.Kill(t, cluster.Agent)
	if guards := loopsOf(pod); guards != 1 {
		t.Errorf("%d loop devices hold the device while the agent is down", guards)
	}
	s.Start(t, cluster.Agent)
	s.remove(t, "guarded")
}

func (s scene) hostPath(t *testing.T) {
	source := v1.PersistentVolumeSource{HostPath: &v1.HostPathVolumeSource{Path: "/run/host-volume", Type: new(v1.HostPathDirectoryOrCreate)}}
	claim := csidriver.Claim(t, s.Cluster, "host", source, func(pv *v1.PersistentVolume) {
		pv.Annotations = map[string]string{"pv.beta.kubernetes.io/gid": "4321"}
	})
	s.Run(t, script("host", "echo hello >/data/file; id -G | grep -ow 4321 >/m/host", cluster.WithVolume("data", claim)))
	s.WaitMarks(t, "host", "4321")
	s.remove(t, "host")
	s.Exec(t, "test", "-s", "/run/host-volume/file")
}

func (s scene) refusals(t *testing.T) {
	onlyCleat(t)
	absent := v1.PersistentVolumeSource{CSI: &v1.CSIPersistentVolumeSource{Driver: "absent.test", VolumeHandle: "1"}}
	elsewhere := func(pv *v1.PersistentVolume) {
		pv.Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values = []string{"node9"}
	}
	cases := map[string]struct {
		claim v1.VolumeSource
		want  string
	}{
		"fibre":     {csidriver.Claim(t, s.Cluster, "fibre", v1.PersistentVolumeSource{FC: &v1.FCVolumeSource{WWIDs: []string{"1"}}}), "is of kind fc"},
		"absent":    {csidriver.Claim(t, s.Cluster, "absent", absent), "absent.test not found"},
		"missing":   {csidriver.Claim(t, s.Cluster, "missing", local("/run/missing")), "/run/missing: no such file"},
		"elsewhere": {csidriver.Claim(t, s.Cluster, "elsewhere", local("/run"), elsewhere), "node affinity"},
		"mode":      {csidriver.Claim(t, s.Cluster, "mode", local("/run/missing"), block), "has volumeMode Block"},
	}
	for name, test := range cases {
		s.Create(t, script(name, "true", cluster.WithVolume("data", test.claim)))
	}
	for name, test := range cases {
		s.waitForEvent(t, name, test.want)
		if len(s.Sandboxes(t, name)) > 0 {
			t.Errorf("pod %s has a sandbox without its volume", name)
		}
		s.remove(t, name)
	}
}
