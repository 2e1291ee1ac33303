package staticpod

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestANameAloneMakesNoBackup(t *testing.T) {
	r := newRig(t)
	r.write("web.old", text("other", "v1"))
	r.expect("file", "other:v1")
	r.write("web.yaml", "broken")
	r.expect("file", "other:v1")
	r.write("web.yaml", text("web", "v1"))
	r.write("web.yaml.canary", text("web", "v2"))
	r.expect("file", "other:v1 web:v1")
	r.write("web.yaml.canary", text("web", "v2")+"---\n"+text("canary", "v2"))
	r.expect("file", "canary:v2 other:v1 web:v1")
	r.remove("web.yaml")
	r.expect("file", "canary:v2 other:v1")
}

func TestABackupOfTheFirstReleaseStaysIgnored(t *testing.T) {
	r := newRig(t)
	r.write("web.yaml.bak", text("web", "old"))
	r.must(r.static.checkpoint.storedBackups.set(map[string]bool{r.path("web.yaml.bak"): true}))
	for range 2 {
		r.restart()
		r.expect("file", "")
	}
}

func (r *rig) expectSpared(uid types.UID, want bool) {
	r.Helper()
	if r.static.Spared(uid) != want {
		r.Errorf("spared: %v", !want)
	}
}

func ownSandbox(pod *v1.Pod) *runtimeapi.PodSandbox {
	sandbox := sandboxOf(string(pod.UID), time.Now())
	sandbox.Annotations = pod.Annotations
	return sandbox
}

func TestARefusedManifestAndALostRecordStopNothing(t *testing.T) {
	for name, edit := range map[string]string{"broken": "broken", "unsupported": text("web", "v3, lifecycle: {stopSignal: SIGHUP}")} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.write("web.yaml", text("web", "v2"))
			r.write("web.yaml.bak", text("web", "v1"))
			pod := r.expect("file", "web:v2")
			r.write("web.yaml", edit)
			r.expect("file", "web:v2")
			r.must(os.RemoveAll(r.options.Layout.State()))
			for range 2 {
				r.takeOver(nil, ownSandbox(pod))
				r.expect("file", "")
				r.expect("file", "")
				r.expectSpared(pod.UID, true)
			}
			r.write("web.yaml", text("web", "v2"))
			if r.expect("file", "web:v2").UID != pod.UID {
				t.Error("the UID changed")
			}
		})
	}
}

func TestAPodThatWasBeingStoppedIsNotSparedByARestart(t *testing.T) {
	for name, stop := range map[string]func(*rig){
		"beside a stray file": func(r *rig) { r.remove("web.yaml") },
		"with its folder":     func(r *rig) { r.must(os.RemoveAll(r.path(""))) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.write("README", "Notes")
			r.write("web.yaml", text("web", "v1"))
			pod := r.expect("file", "web:v1")
			stop(r)
			r.expect("file", "")
			r.takeOver(nil, ownSandbox(pod))
			r.expect("file", "")
			r.expectSpared(pod.UID, false)
		})
	}
}

func TestAnAgentThatLooksElsewhereLeavesPodsAndRecordsAlone(t *testing.T) {
	for name, elsewhere := range map[string]string{"no path": "", "a mistyped path": filepath.Join(t.TempDir(), "typo")} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			right, sandbox := r.options.StaticPodPath, sandboxOf("upstream", time.Now().Add(time.Hour))
			r.write("web.yaml", text("web", "v1"))
			if r.options.StaticPodPath = elsewhere; elsewhere == "" { // even with no record
				r.takeOver(nil, sandbox)
				r.expect("file", "")
				r.expectSpared("upstream", true)
			}
			r.options.StaticPodPath = right
			r.takeOver(nil, sandbox)
			r.expect("file", "web:v1")

			r.options.StaticPodPath = elsewhere
			r.takeOver(nil)
			r.expect("file", "")
			r.expectSpared("upstream", true)

			r.options.StaticPodPath = right
			r.takeOver(nil)
			if uid := r.expect("file", "web:v1").UID; uid != "upstream" {
				t.Errorf("the UID is now %s", uid)
			}

			r.remove("web.yaml")
			r.options.StaticPodPath = elsewhere
			r.takeOver(nil, sandbox)
			r.expect("file", "")
			r.expectSpared("upstream", false)
		})
	}
}
