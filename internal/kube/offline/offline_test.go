package offline

import (
	"context"
	"encoding/base64"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/paths"
	"cleat/internal/kube"
	"cleat/internal/kube/kubetest"
	"cleat/internal/pod/podspec"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The longest name that the API allows is too long for a file.
var secretName = strings.Repeat("s", 253)

// rig plays the agent around a Keeper.
type rig struct {
	*Keeper
	t      *testing.T
	server *kubetest.Server
	paths  paths.Layout
	stop   func()
}

func withRig(t *testing.T, test func(r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, server: kubetest.New(t), paths: paths.Layout{Root: t.TempDir()}, stop: func() {}}
		r.setSecret("first")
		r.server.Put("services", &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "web"}, Spec: v1.ServiceSpec{ClusterIP: "10.0.0.2"}})
		r.restart()
		defer func() { r.stop() }()
		test(r)
	})
}

func (r *rig) must(what string, holds bool) {
	r.t.Helper()
	if !holds {
		r.t.Fatalf("not so: %s", what)
	}
}

func (r *rig) restart() {
	r.stop()
	objects := kube.NewObjects(r.server.Client())
	keeper := Open(r.paths, objects)
	ctx, cancel := context.WithCancel(r.t.Context())
	r.Keeper, r.stop = keeper, func() {
		cancel()
		objects.Release("1")
		objects.Release("2")
		synctest.Wait()
	}
	go keeper.Run(ctx)
}

func (r *rig) setSecret(value string) {
	r.server.Put("secrets", &v1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: secretName}, Data: map[string][]byte{"key": []byte(value)}})
	synctest.Wait()
}

func (r *rig) secret() string {
	secret, err := r.objects.Secret(r.t.Context(), "ns", secretName)
	if err != nil {
		return err.Error()
	}
	return string(secret.Data["key"])
}

// run starts a pod that uses the Secret, an absent one, and a token.
func (r *rig) run(uid types.UID) (pod *v1.Pod, token string) {
	pod = &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: string(uid), UID: uid, ResourceVersion: "1"},
		Spec:       v1.PodSpec{ServiceAccountName: "default", ImagePullSecrets: []v1.LocalObjectReference{{Name: secretName}, {Name: "absent"}}},
	}
	r.PodChanged(pod)
	r.objects.Hold(pod, func(podspec.Dependency) {})
	synctest.Wait()
	token, _, err := r.objects.Token(r.t.Context(), pod, "", new(int64(600)))
	r.must("the pod gets a token", err == nil)
	synctest.Wait()
	return pod, token
}

// disk is the content of every file. It checks that only the owner can reach them.
func (r *rig) disk() (content string) {
	synctest.Wait()
	err := filepath.WalkDir(r.paths.State(), func(path string, entry fs.DirEntry, _ error) error {
		info, err := entry.Info()
		r.must(path+" is private", err == nil && info.Mode().Perm()&0o077 == 0)
		data, _ := os.ReadFile(path)
		content += string(data)
		return nil
	})
	r.must("the disk can be read", err == nil)
	return content
}

func (r *rig) onDisk(secret string) bool {
	return strings.Contains(r.disk(), base64.StdEncoding.EncodeToString([]byte(secret)))
}

func TestAPodHasAllItNeedsWithoutAServer(t *testing.T) {
	withRig(t, func(r *rig) {
		pod, token := r.run("1")
		r.PodChanged(&v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "mirror", Annotations: map[string]string{v1.MirrorPodAnnotationKey: "x"}}})
		r.setSecret("second")
		r.server.Stop()
		for range 2 {
			time.Sleep(15 * time.Minute)
			r.restart()
			recalled := r.Recall()
			r.must("the pod is recalled", len(recalled) == 1 && recalled[0].UID == pod.UID)
			_, again := r.run("1")
			r.must("its token is kept, though expired", again == token)
			r.must("the latest Secret is kept", r.secret() == "second")
			_, err := r.objects.Secret(t.Context(), "ns", "absent")
			r.must("absence is kept", apierrors.IsNotFound(err))
			services, err := r.objects.Services(t.Context(), pod)
			r.must("Services are kept", err == nil && len(services) == 1 && services[0].Spec.ClusterIP == "10.0.0.2")
		}

		r.setSecret("third")
		r.server.Start()
		time.Sleep(10 * time.Second)
		_, fresh := r.run("1")
		r.must("the server has the last word", r.secret() == "third" && fresh != token && r.onDisk("third") && !r.onDisk("second"))
	})
}

func TestAServerThatAnswersIsPreferred(t *testing.T) {
	withRig(t, func(r *rig) {
		pod, _ := r.run("1")
		r.stop()
		r.setSecret("second")
		r.restart()
		r.must("the server answers", r.secret() == "second")
		r.SetPods([]*v1.Pod{pod})
		r.objects.Hold(pod, func(podspec.Dependency) {})
		r.must("nothing old is used", r.secret() == "second" && r.Recall() == nil)
	})
}

func TestNothingOutlivesItsPods(t *testing.T) {
	withRig(t, func(r *rig) {
		first, token := r.run("1")
		second, _ := r.run("2")
		r.PodDeleted(first)
		r.must("the other pod keeps the Secret", r.onDisk("first") && !strings.Contains(r.disk(), `"`+token+`"`))
		finished := second.DeepCopy()
		finished.ResourceVersion, finished.Status.Phase = "2", v1.PodSucceeded
		r.PodChanged(finished)
		r.must("a finished pod keeps none", !r.onDisk("first"))

		r.run("1")
		r.restart()
		r.SetPods(nil)
		r.must("pods deleted meanwhile leave nothing", r.disk() == "")

		r.run("1")
		r.stop()
		r.must("the pod's record is removed", r.podTable.Delete("1") == nil)
		r.restart()
		r.must("a crash in between leaves nothing", r.disk() == "")

		r.run("1")
		r.must("the Secret is kept again", r.onDisk("first"))
		wasOn, err := Erase(r.paths)
		r.must("turning it off leaves nothing", wasOn && err == nil && r.disk() == "")
	})
}

func TestADamagedFileIsDroppedAndRewritten(t *testing.T) {
	withRig(t, func(r *rig) {
		r.run("1")
		r.stop()
		path := filepath.Join(folder(r.paths), "objects", fileKey("secrets/ns/"+secretName)+".json")
		info, err := os.Stat(path)
		r.must("the file is cut short", err == nil && os.Truncate(path, info.Size()-1) == nil)
		r.server.Stop()
		r.restart()
		r.run("1")
		r.must("the Secret is neither there nor taken for absent", strings.HasPrefix(r.secret(), "cannot read") && !r.onDisk("first"))
		r.server.Start()
		time.Sleep(10 * time.Second)
		r.must("it is kept again", r.onDisk("first"))
	})
}

func TestAFailedWriteIsTriedAgain(t *testing.T) {
	withRig(t, func(r *rig) {
		dir := folder(r.paths)
		r.must("the folder is away", os.Rename(dir, dir+".away") == nil && os.Symlink("unmounted", dir) == nil)
		r.run("1")
		r.must("the folder is back", os.Remove(dir) == nil && os.Rename(dir+".away", dir) == nil)
		time.Sleep(time.Minute)
		r.restart()
		r.must("all was written", len(r.Recall()) == 1 && r.onDisk("first"))
	})
}

func TestAnOutdatedPodDoesNotOutliveAFailedWrite(t *testing.T) {
	withRig(t, func(r *rig) {
		pod, _ := r.run("1")
		update := func(version string, generation int64) {
			newer := pod.DeepCopy()
			newer.ResourceVersion, newer.Generation = version, generation
			newer.ManagedFields = []metav1.ManagedFieldsEntry{{FieldsV1: metav1.NewFieldsV1("{")}} // which cannot be written
			r.PodChanged(newer)
			synctest.Wait()
		}
		update("2", pod.Generation)
		r.must("a new status is no reason to lose the pod", len(Missing(r.paths, pod)) == 0)
		update("3", pod.Generation+1)
		time.Sleep(time.Minute)
		r.must("the old spec is gone", len(Missing(r.paths, pod)) == 1)
	})
}

// The files are those that the first release wrote for a running pod. Only the token's text and a path were replaced.
func TestVersionOneOpens(t *testing.T) {
	withRig(t, func(r *rig) {
		r.server.Stop()
		r.must("the files are copied", os.CopyFS(folder(r.paths), os.DirFS("testdata/version-1")) == nil)
		r.restart()
		recalled := r.Recall()
		r.must("the pod is recalled", len(recalled) == 1 && recalled[0].Name == "till" && recalled[0].Status.Phase == v1.PodRunning)
		pod, ctx := recalled[0], t.Context()
		r.must("nothing of it is missing", len(Missing(r.paths, pod)) == 0)
		r.objects.Hold(pod, func(podspec.Dependency) {})
		defer r.objects.Release(pod.UID)
		settings, err := r.objects.ConfigMapFor(ctx, pod, "settings")
		r.must("its ConfigMap is whole", err == nil && settings.Data["key"] == "old")
		password, err := r.objects.SecretFor(ctx, pod, "password")
		r.must("its Secret is whole", err == nil && string(password.Data["key"]) == "hunter2")
		services, err := r.objects.Services(ctx, pod)
		r.must("its Services are whole", err == nil && len(services) == 2 && services[1].Spec.ClusterIP == "10.96.0.77")
		token, _, err := r.objects.Token(ctx, pod, "", new(int64(3607)))
		r.must("its token is whole", err == nil && token == "a token")
	})
}
