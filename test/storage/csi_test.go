package storage

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	mock "k8s.io/kubernetes/test/e2e/storage/drivers/csi-test/mock/service"

	"cleat/internal/volume/mounttest"
	"cleat/test/cluster"
	"cleat/test/csidriver"
)

// nodeFiles lets the mock driver, which runs in the test, work on the node's files.
type nodeFiles struct {
	mock.OSDirIO
	node *cluster.Node
}

func (f nodeFiles) DirExists(path string) (bool, error) {
	return f.OSDirIO.DirExists(f.node.Path(path))
}
func (f nodeFiles) Mkdir(path string) error     { return f.OSDirIO.Mkdir(f.node.Path(path)) }
func (f nodeFiles) RemoveAll(path string) error { return f.OSDirIO.RemoveAll(f.node.Path(path)) }

func (s scene) mockDriver(t *testing.T) {
	const name, handle = "mock.test", "1"
	driver := csidriver.Start(t, s.Cluster, name, storagev1.CSIDriverSpec{}, mock.New(mock.Config{
		DriverName: name, AttachLimit: 9, EnableTopology: true, NodeExpansionRequired: true, IO: nodeFiles{node: s.Node},
	}))
	if entry := driver.Entry(t); entry.NodeID != name || *entry.Allocatable.Count != 9 || len(entry.TopologyKeys) != 1 {
		t.Errorf("the CSINode has %v", entry)
	}
	s.Nodes.Wait(t, s.Name, "has the driver's topology and ID", func(n *v1.Node) bool {
		return n.Labels[mock.TopologyKey] == mock.TopologyValue && strings.Contains(n.Annotations["csi.volume.kubernetes.io/nodeid"], name)
	})
	s.Run(t, script("mock", "true", cluster.WithVolume("data", csidriver.Claim(t, s.Cluster, "mock", driver.Source(handle)))))
	waitForStory(t, driver, handle, "Stage Publish")
	if !upstream() { // which measures once a minute
		cluster.Eventually(t, "the driver's statistics are served", func() bool {
			return strings.Contains(s.AgentGet(t, "/stats/summary"), "107374182400")
		})
	}

	// What a resizer leaves for the node.
	s.Kubectl(t, "patch", "pv", "mock", "-p", `{"spec": {"capacity": {"storage": "2Gi"}}}`)
	s.Kubectl(t, "patch", "pvc", "mock", "--subresource=status", "-p", `{"status": {"allocatedResources": {"storage": "2Gi"},
		"allocatedResourceStatuses": {"storage": "NodeResizePending"}, "conditions": [{"type": "FileSystemResizePending", "status": "True"}]}}`)
	s.Kubectl(t, "annotate", "pod", "mock", "look=now")
	cluster.Eventually(t, "the resize is finished", func() bool {
		status := s.Kubectl(t, "get", "pvc", "mock", "-o=jsonpath={.status.capacity.storage} {.status.allocatedResourceStatuses} {.status.conditions[*].type}")
		return strings.HasPrefix(status, "2Gi") && !strings.Contains(status, "Resize")
	})
	if expand := driver.Calls(handle)[2].Request.(*csi.NodeExpandVolumeRequest); expand.CapacityRange.RequiredBytes != 2<<30 {
		t.Errorf("the driver was asked for %v", expand)
	}
	s.remove(t, "mock")
	waitForStory(t, driver, handle, "Stage Publish Expand Unpublish Unstage")
	s.waitUntilUnused(t, driver, handle)

	cluster.Must(t, os.Remove(s.Path("/var/lib/kubelet/plugins_registry", name+".sock")))
	cluster.Eventually(t, "the CSINode drops the driver", func() bool { return driver.Entry(t) == nil })
}

func (s scene) sharedVolume(t *testing.T) {
	claim := csidriver.Claim(t, s.Cluster, "shared", s.disks.Source("shared"))
	first := s.Run(t, script("writer", "mkdir /data/part && echo hello >/data/part/file && stat -c %g /data/part/file >/m/writer",
		cluster.WithVolume("data", claim), withGroup))
	s.WaitMarks(t, "writer", "2000")
	claim.PersistentVolumeClaim.ReadOnly = true
	s.Run(t, script("reader", "echo $(cat /data/file; touch /data/new || echo refused) >/m/reader", cluster.WithVolume("data", claim), func(p *v1.Pod) {
		mounts := p.Spec.Containers[0].VolumeMounts
		mounts[len(mounts)-1].SubPath = "part"
	}))
	s.WaitMarks(t, "reader", "hello refused")

	staging := fmt.Sprintf("/var/lib/kubelet/plugins/kubernetes.io/csi/disks.test/%x/globalmount", sha256.Sum256([]byte("shared")))
	folder := "/var/lib/kubelet/pods/" + string(first.UID) + "/volumes/kubernetes.io~csi/shared"
	var record map[string]string
	content, err := os.ReadFile(s.Path(folder, "vol_data.json"))
	if err != nil || json.Unmarshal(content, &record) != nil || record["volumeHandle"] != "shared" || record["volumeLifecycleMode"] != "Persistent" {
		t.Errorf("the record is %s (%v)", content, err)
	}
	if !s.disks.Mounted(staging) || !s.disks.Mounted(folder+"/mount") {
		t.Error("the volume is not mounted where other programs look for it")
	}
	s.remove(t, "writer")
	waitForStory(t, s.disks.Driver, "shared", "Stage Publish Publish Unpublish")
	s.remove(t, "reader")
	waitForStory(t, s.disks.Driver, "shared", "Stage Publish Publish Unpublish Unpublish Unstage")
	if kept := s.Exec(t, "cat", s.disks.Data("shared")+"/part/file"); kept != "hello" {
		t.Errorf("the volume holds %q", kept)
	}
}

func (s scene) rawBlock(t *testing.T) {
	device, file := mounttest.LoopDevice(t)
	source := s.disks.Source("raw")
	source.CSI.VolumeAttributes = map[string]string{"device": device}
	s.Run(t, script("raw", "echo hello | dd of=/dev/raw conv=fsync && echo written >/m/raw", withDevice("raw", csidriver.Claim(t, s.Cluster, "raw", source, block))))
	s.WaitMarks(t, "raw", "written")
	s.remove(t, "raw")
	waitForStory(t, s.disks.Driver, "raw", "Stage Publish Unpublish Unstage")
	if content, _ := os.ReadFile(file); !strings.HasPrefix(string(content), "hello\n") {
		t.Errorf("the device begins with %.10q", content)
	}
}

func (s scene) inline(t *testing.T) {
	driver := csidriver.StartFolders(t, s.Cluster, "inline.test", storagev1.CSIDriverSpec{
		AttachRequired: new(false), PodInfoOnMount: new(true), RequiresRepublish: new(true), ServiceAccountTokenInSecrets: new(true),
		TokenRequests:        []storagev1.TokenRequest{{Audience: "vault"}},
		VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecycleEphemeral},
	})
	s.Kubectl(t, "create", "secret", "generic", "inline", "--from-literal=password=sesame")
	pod := s.Run(t, script("inline", "true", cluster.WithVolume("data", v1.VolumeSource{CSI: &v1.CSIVolumeSource{
		Driver: driver.Name, NodePublishSecretRef: &v1.LocalObjectReference{Name: "inline"},
		VolumeAttributes: map[string]string{"colour": "blue", "csi.storage.k8s.io/pod.namespace": "kube-system"},
	}})))
	handle := inlineHandle(pod)
	request := driver.Calls(handle)[0].Request.(*csi.NodePublishVolumeRequest)
	for key, want := range map[string]string{
		"colour": "blue", "csi.storage.k8s.io/pod.namespace": "default", "csi.storage.k8s.io/pod.uid": string(pod.UID),
		"csi.storage.k8s.io/ephemeral": "true", "csi.storage.k8s.io/serviceAccount.tokens": "",
	} {
		if got := request.VolumeContext[key]; got != want {
			t.Errorf("%s is %q, want %q", key, got, want)
		}
	}
	var tokens map[string]struct {
		Token               string
		ExpirationTimestamp time.Time
	}
	cluster.Must(t, json.Unmarshal([]byte(request.Secrets["csi.storage.k8s.io/serviceAccount.tokens"]), &tokens))
	if token := tokens["vault"]; token.Token == "" || time.Until(token.ExpirationTimestamp) < time.Minute || request.Secrets["password"] != "sesame" {
		t.Error("the driver lacks its token or its secret")
	}

	calls := len(driver.Calls(handle))
	s.Kubectl(t, "annotate", "pod", "inline", "look=now")
	cluster.Eventually(t, "it is published again", func() bool { return len(driver.Calls(handle)) > calls })
	s.remove(t, "inline")
	cluster.Eventually(t, "it is unpublished", func() bool { return strings.HasSuffix(driver.Story(handle), "Publish Publish Unpublish") })
}

func (s scene) genericEphemeral(t *testing.T) {
	template := &v1.PersistentVolumeClaimTemplate{Spec: csidriver.Volume(t, s.Cluster, "scratch", s.disks.Source("scratch"))}
	s.Run(t, script("scratch", "echo hello >/data/file; echo written >/m/scratch", func(p *v1.Pod) { p.Spec.NodeName = "" },
		cluster.WithVolume("data", v1.VolumeSource{Ephemeral: &v1.EphemeralVolumeSource{VolumeClaimTemplate: template}})))
	s.WaitMarks(t, "scratch", "written")
	s.Exec(t, "test", "-s", s.disks.Data("scratch")+"/file")
	s.remove(t, "scratch")
}

func (s scene) attachLimit(t *testing.T) {
	onlyCleat(t) // upstream looks only after two minutes
	s.Create(t, script("overflow", "true", cluster.WithVolume("data", csidriver.Claim(t, s.Cluster, "overflow", s.disks.Source(csidriver.Overflow)))))
	if pod := s.Pods.Wait(t, "overflow", "has failed", cluster.Failed); pod.Status.Reason != "VolumeAttachmentLimitExceeded" {
		t.Errorf("the reason is %s: %s", pod.Status.Reason, pod.Status.Message)
	}
	s.remove(t, "overflow")
}

func (s scene) translated(t *testing.T) {
	driver := csidriver.StartFolders(t, s.Cluster, "ebs.csi.aws.com", storagev1.CSIDriverSpec{})
	source := v1.PersistentVolumeSource{AWSElasticBlockStore: &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://zone/vol-1"}}
	s.Run(t, script("translated", "true", cluster.WithVolume("data", csidriver.Claim(t, s.Cluster, "translated", source))))
	s.remove(t, "translated")
	waitForStory(t, driver.Driver, "vol-1", "Stage Publish Unpublish Unstage")
	s.waitUntilUnused(t, driver.Driver, "vol-1") // the driver ends with this test
}

func (s scene) hungDriver(t *testing.T) {
	onlyCleat(t)
	answer := make(chan struct{})
	s.disks.SetHook("hung", func(_ csidriver.Call, proceed func() error) error {
		select {
		case <-answer:
		case <-t.Context().Done():
		}
		return proceed()
	})
	s.Create(t, script("hung", "true", cluster.WithVolume("data", csidriver.Claim(t, s.Cluster, "hung", s.disks.Source("hung")))))
	waitForStory(t, s.disks.Driver, "hung", "Stage")
	s.Run(t, script("bystander", "true", cluster.WithVolume("data", csidriver.Claim(t, s.Cluster, "bystander", s.disks.Source("bystander")))))
	s.remove(t, "bystander")
	s.waitForEvent(t, "hung", "CSI driver disks.test to answer NodeStageVolume")

	s.Delete(t, "hung")
	s.Pods.WaitGone(t, "hung") // it has no mounts
	close(answer)
	waitForStory(t, s.disks.Driver, "hung", "Stage Unstage")
}
