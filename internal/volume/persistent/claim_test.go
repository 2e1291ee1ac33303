package persistent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"

	"cleat/internal/volume/csi"
	mt "cleat/internal/volume/mounttest"
	"cleat/internal/volume/safefs"
)

func (w *world) serveObject(out http.ResponseWriter, r *http.Request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.claim == nil {
		http.NotFound(out, r)
		return
	}
	if strings.Contains(r.URL.Path, "/persistentvolumes/") {
		_ = json.NewEncoder(out).Encode(w.pv)
		return
	}
	content, err := json.Marshal(w.claim)
	if r.Method == http.MethodPatch {
		patch, _ := io.ReadAll(r.Body)
		if content, err = strategicpatch.StrategicMergePatch(content, patch, w.claim); err == nil {
			w.claim = &v1.PersistentVolumeClaim{}
			err = json.Unmarshal(content, w.claim)
		}
	}
	if err != nil {
		w.t.Error(err)
	}
	_, _ = out.Write(content)
}

func storage(amount string) v1.ResourceList {
	return v1.ResourceList{v1.ResourceStorage: resource.MustParse(amount)}
}

// bindClaim has the API server hold a claim of 1 GiB that is bound to the driver's volume.
func (w *world) bindClaim(edit func(*v1.PersistentVolumeClaim, *v1.PersistentVolume)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pv = claimed("").PV
	w.pv.Spec.ClaimRef = &v1.ObjectReference{UID: "claim"}
	w.claim = &v1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "space", Name: "claim", UID: "claim"},
		Spec:       v1.PersistentVolumeClaimSpec{VolumeName: "pv"},
		Status:     v1.PersistentVolumeClaimStatus{Phase: v1.ClaimBound, Capacity: storage("1Gi")},
	}
	edit(w.claim, w.pv)
}

func (w *world) claimStatus() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	status := w.claim.Status
	words := []string{status.Capacity.Storage().String(), string(status.AllocatedResourceStatuses[v1.ResourceStorage])}
	for _, condition := range status.Conditions {
		words = append(words, string(condition.Type))
	}
	return strings.Join(strings.Fields(strings.Join(words, " ")), " ")
}

func awaitingNode(claim *v1.PersistentVolumeClaim, _ *v1.PersistentVolume) {
	claim.Status.AllocatedResources = storage("2Gi")
	claim.Status.AllocatedResourceStatuses = map[v1.ResourceName]v1.ClaimResourceStatus{v1.ResourceStorage: v1.PersistentVolumeClaimNodeResizePending}
	claim.Status.Conditions = []v1.PersistentVolumeClaimCondition{{Type: "Foreign"}}
}

func TestResolve(t *testing.T) {
	type (
		claim = *v1.PersistentVolumeClaim
		pv    = *v1.PersistentVolume
	)
	w := newWorld(t)
	source := v1.Volume{Name: "data", VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "claim"}}}
	pod := claimed("a").pod
	pod.Spec = v1.PodSpec{Volumes: []v1.Volume{source}, Containers: []v1.Container{{VolumeMounts: []v1.VolumeMount{{Name: "data"}}}}}
	for want, edit := range map[string]func(claim, pv){
		"is not bound":             func(c claim, _ pv) { c.Status.Phase = v1.ClaimPending },
		"is being deleted":         func(c claim, _ pv) { c.DeletionTimestamp = new(metav1.Now()) },
		`"pv" is not bound to`:     func(_ claim, p pv) { p.Spec.ClaimRef.UID = "an earlier claim" },
		"has volumeMode Block":     func(_ claim, p pv) { p.Spec.VolumeMode = new(v1.PersistentVolumeBlock) },
		"not a valid name":         func(_ claim, p pv) { p.Spec.CSI.Driver = ".." },
		"is of kind fc":            func(_ claim, p pv) { p.Spec.CSI, p.Spec.FC = nil, &v1.FCVolumeSource{} },
		"does not match this node": func(_ claim, p pv) { p.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{}} },
	} {
		w.bindClaim(edit)
		_, err := w.resolve(t.Context(), pod, &source)
		wantError(t, err, want)
	}

	w.bindClaim(func(_ claim, p pv) {
		p.Spec.CSI, p.Spec.AWSElasticBlockStore = nil, &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "aws://zone/vol-1"}
	})
	volume, err := w.resolve(t.Context(), pod, &source)
	if err != nil || w.use(volume).Volume.Name != "kubernetes.io/csi/ebs.csi.aws.com^vol-1" {
		t.Errorf("translation gave %+v, %v", volume, err)
	}
	_, err = w.resolve(t.Context(), pod, &v1.Volume{Name: "data", VolumeSource: v1.VolumeSource{Ephemeral: &v1.EphemeralVolumeSource{}}})
	wantError(t, err, "was not created for pod")
}

func (w *world) resolveClaimOfPod(readOnly bool) *Volume {
	w.t.Helper()
	pod := claimed("a").pod
	pod.Spec.Volumes = []v1.Volume{{Name: "data", VolumeSource: v1.VolumeSource{
		PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "claim", ReadOnly: readOnly},
	}}}
	volume, err := w.resolve(w.t.Context(), pod, &pod.Spec.Volumes[0])
	mt.Must(w.t, err)
	return volume
}

func TestAPodMayNameOneClaimTwice(t *testing.T) {
	w := newWorld(t)
	w.bindClaim(func(*v1.PersistentVolumeClaim, *v1.PersistentVolume) {})
	pod := claimed("a").pod
	for _, name := range []string{"reads", "writes"} {
		pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: v1.VolumeSource{
			PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "claim", ReadOnly: name == "reads"},
		}})
	}
	for _, source := range pod.Spec.Volumes {
		_, err := w.Acquire(t.Context(), pod, &source)
		mt.Must(t, err)
		mounted, _, err := w.SetUp(t.Context(), pod, source.Name)
		mt.Must(t, err)
		if mounted.ReadOnly != (source.Name == "reads") || mounted.mountReadOnly {
			t.Errorf("%s: %+v", source.Name, mounted.Volume)
		}
	}
	w.release("a")
	w.wantNothingLeft()
	w.wantCalls("Stage Publish Unpublish Unstage")
}

func TestADeletedClaimThatIsKeptForItsPodIsMounted(t *testing.T) {
	w := newWorld(t)
	w.bindClaim(func(claim *v1.PersistentVolumeClaim, _ *v1.PersistentVolume) {
		claim.DeletionTimestamp, claim.Finalizers = new(metav1.Now()), []string{"kubernetes.io/pvc-protection"}
	})
	w.mount(w.resolveClaimOfPod(false))
}

func TestOnlyThePodMakesAClaimedCSIVolumeReadOnly(t *testing.T) {
	w := newWorld(t)
	w.bindClaim(func(_ *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) { pv.Spec.CSI.ReadOnly = true })
	for _, want := range []bool{true, false} {
		if volume := w.resolveClaimOfPod(want); volume.ReadOnly != want || volume.spec().ReadOnly != want {
			t.Errorf("read-only should be %t: %+v", want, volume)
		}
	}
}

func TestAPersistentVolumeMayNameAGroup(t *testing.T) {
	for text, want := range map[string]int64{"777": 777, "": 0, "seven": 0, "-1": 0} {
		group := claimed("a", func(v *Volume) { v.PV.Annotations = map[string]string{"pv.beta.kubernetes.io/gid": text} }).Group()
		if (group != nil) != (want != 0) || group != nil && *group != want {
			t.Errorf("%q gives %v", text, group)
		}
	}
}

func grownByHand(claim *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) {
	claim.Spec.Resources.Requests, pv.Spec.Capacity = storage("4Gi"), storage("4Gi")
}

func TestWhatIsNotExpanded(t *testing.T) {
	for name, edit := range map[string]func(*v1.PersistentVolumeClaim, *v1.PersistentVolume){
		"only asked for": func(claim *v1.PersistentVolumeClaim, _ *v1.PersistentVolume) {
			claim.Spec.Resources.Requests = storage("4Gi")
		},
		"the controller's": func(claim *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) {
			grownByHand(claim, pv)
			claim.Status.AllocatedResources = storage("4Gi")
		},
		"infeasible": func(claim *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) {
			awaitingNode(claim, pv)
			claim.Status.AllocatedResourceStatuses[v1.ResourceStorage] = v1.PersistentVolumeClaimNodeResizeInfeasible
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.bindClaim(edit)
			w.mount(claimed("a"))
			w.wantCalls("Stage Publish")
		})
	}
}

func TestALocalFoldersClaimFollowsItsVolumesSize(t *testing.T) {
	w := newWorld(t)
	w.bindClaim(grownByHand)
	w.mount(claimed("a", func(v *Volume) {
		v.PV.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: w.data}}
	}))
	if got := w.claimStatus(); got != "4Gi" {
		t.Errorf("the claim has %q", got)
	}
}

func TestExpansion(t *testing.T) {
	failedOnce := func(request string) func(*v1.PersistentVolumeClaim, *v1.PersistentVolume) {
		return func(claim *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) {
			awaitingNode(claim, pv)
			claim.Spec.Resources.Requests, claim.Status.Conditions[0].Type = storage(request), v1.PersistentVolumeClaimNodeResizeError
		}
	}
	oldResizer := func(claim *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) {
		claim.Status.Conditions = []v1.PersistentVolumeClaimCondition{{Type: v1.PersistentVolumeClaimFileSystemResizePending, Status: v1.ConditionTrue}}
		pv.Spec.Capacity = storage("3Gi")
	}
	for want, test := range map[string]struct {
		edit func(*v1.PersistentVolumeClaim, *v1.PersistentVolume)
		code codes.Code
	}{
		"2Gi Foreign": {awaitingNode, codes.OK},
		"4Gi":         {grownByHand, codes.OK},
		"1Gi NodeResizeInProgress NodeResizeError": {failedOnce("2Gi"), codes.Internal},
		"1Gi NodeResizeInfeasible NodeResizeError": {failedOnce("1500Mi"), codes.Internal},
		"3Gi":                              {oldResizer, codes.OK},
		"1Gi NodeResizeInProgress Foreign": {awaitingNode, codes.Unavailable},
		"1Gi NodeResizeInProgress NodeResizeError Foreign": {awaitingNode, codes.Internal},
		"1Gi NodeResizeInfeasible NodeResizeError Foreign": {awaitingNode, codes.OutOfRange},
	} {
		w := newWorld(t)
		w.bindClaim(test.edit)
		w.setHook(failing("Expand", test.code))
		w.mount(claimed("a"))
		w.wantCalls("Stage Publish Expand")
		if got := w.claimStatus(); got != want {
			t.Errorf("the claim has %q, want %q", got, want)
		}
		reasons := []string{"VolumeResizeFailed"}
		if test.code == codes.OK {
			reasons = []string{"FileSystemResizeSuccessful", "FileSystemResizeSuccessful of the claim"}
		}
		var told []string
		for len(w.events) > 0 {
			reason, _, _ := strings.Cut(<-w.events, ":")
			told = append(told, reason)
		}
		if !slices.Equal(told, reasons) {
			t.Errorf("%s: the events are %q", want, told)
		}
	}
}

func TestAVolumeThatAnotherNodeExpandedIsExpandedHereToo(t *testing.T) {
	w := newWorld(t)
	w.bindClaim(func(*v1.PersistentVolumeClaim, *v1.PersistentVolume) {})
	volume := claimed("a", func(v *Volume) { v.PV.Spec.AccessModes[0] = v1.ReadWriteMany })
	w.mount(volume)
	w.wantCalls("Stage Publish")
	w.bindClaim(func(claim *v1.PersistentVolumeClaim, _ *v1.PersistentVolume) { claim.Status.Capacity = storage("2Gi") })
	_, refreshAt, err := w.SetUp(t.Context(), volume.pod, "data")
	if err != nil || refreshAt.IsZero() {
		t.Errorf("the refresh gave %v, and is next due at %v", err, refreshAt)
	}
	if event := <-w.events; !strings.HasPrefix(event, "FileSystemResizeSuccessful") {
		t.Errorf("the event is %q", event)
	}
	w.wantCalls("Expand")

	w.bindClaim(func(claim *v1.PersistentVolumeClaim, _ *v1.PersistentVolume) {
		claim.Status.Capacity, claim.Annotations = storage("3Gi"), map[string]string{expansionNotRequired: "true"}
	})
	w.mount(volume)
	w.wantCalls("")
}

func TestRawDevices(t *testing.T) {
	device, _ := mt.LoopDevice(t)
	for _, source := range []v1.PersistentVolumeSource{
		{Local: &v1.LocalVolumeSource{Path: device}},
		{CSI: &v1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: "disk", VolumeAttributes: map[string]string{"device": device}}},
	} {
		w := newWorld(t)
		raw := func(v *Volume) {
			v.PV.Spec.PersistentVolumeSource, v.PV.Spec.VolumeMode = source, new(v1.PersistentVolumeBlock)
		}
		_, err := w.setUp(claimed("a", raw))
		mt.Must(t, err)
		mounted, err := w.setUp(claimed("b", raw))
		mt.Must(t, err)
		w.release("a")
		if info, err := os.Stat(mounted.Path); err != nil || info.Mode().Type() != os.ModeDevice {
			t.Errorf("%s is no block device: %v", mounted.Path, err)
		}
		if source.Local != nil {
			if disk, err := mounted.Measure(t.Context()); disk.Capacity != 16<<20 {
				t.Errorf("its size is %+v, %v", disk, err)
			}
		}
		w.release("b")

		_, err = w.setUp(claimed("c", raw))
		mt.Must(t, err)
		w.crash()
		mapped := w.deviceMap(claimed("c", raw).place())
		if loops, err := loopsOn(mapped); len(loops) != 1 {
			t.Errorf("while the agent is down, the device is held by %v (%v)", loops, err)
		}
		w.restart()
		w.release("c")
		w.wantNothingLeft()
	}
}

func TestALocalDeviceIsFormattedOnceAndGrown(t *testing.T) {
	w := newWorld(t)
	device, file := mt.LoopDevice(t)
	local := func(v *Volume) {
		v.PV.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: device}}
	}
	mounted, err := w.setUp(claimed("a", local))
	mt.Must(t, err)
	mt.Write(t, mounted.Path+"/file", "precious")
	before, err := mounted.Measure(t.Context())
	mt.Must(t, err)
	w.crash() // as if between the pod's leaving and the unstaging
	mt.Must(t, errors.Join(safefs.Unmount(mounted.Path), os.RemoveAll(w.root+"/pods")))
	w.restart()
	w.wantNothingLeft()

	mt.Must(t, os.Truncate(file, 64<<20))
	mt.Must(t, exec.Command("losetup", "--set-capacity", device).Run())
	w.bindClaim(awaitingNode)
	w.mount(claimed("a", local))
	after, err := mounted.Measure(t.Context())
	mt.Must(t, err)
	w.release("a")
	w.wantNothingLeft()
	t.Run("grown", func(t *testing.T) {
		if event := <-w.events; strings.Contains(event, "Permission denied") {
			t.Skip("growing a mounted file system needs CAP_SYS_RESOURCE")
		} else if after.Capacity <= before.Capacity || w.claimStatus() != "2Gi Foreign" {
			t.Errorf("%d bytes became %d: %s", before.Capacity, after.Capacity, event)
		}
	})
}

// issuer gives every Secret one key, and every audience a token that ends at second 123.
type issuer struct{}

func (issuer) Secret(_ context.Context, _, name string) (*v1.Secret, error) {
	return &v1.Secret{Data: map[string][]byte{"key": []byte(name)}}, nil
}

func (issuer) Token(context.Context, *v1.Pod, string, *int64) (string, time.Time, error) {
	return "e30.eyJleHAiOjEyM30.x", time.Time{}, nil
}

func TestWhatADriverIsToldOfThePod(t *testing.T) {
	const tokens = `serviceAccount.tokens:{"":{"token":"e30.eyJleHAiOjEyM30.x","expirationTimestamp":"1970-01-01T00:02:03Z"}}`
	asks := []storagev1.TokenRequest{{}}
	for _, test := range []struct {
		spec                storagev1.CSIDriverSpec
		attributes, secrets string
	}{
		{storagev1.CSIDriverSpec{}, "map[pod.uid:forged own:1]", "map[key:login]"},
		{
			storagev1.CSIDriverSpec{PodInfoOnMount: new(true)},
			"map[ephemeral:false pod.name: pod.namespace:space pod.uid:a serviceAccount.name: own:1]", "map[key:login]",
		},
		{storagev1.CSIDriverSpec{TokenRequests: asks}, "map[pod.uid:forged " + tokens + " own:1]", "map[key:login]"},
		{storagev1.CSIDriverSpec{TokenRequests: asks, ServiceAccountTokenInSecrets: new(true)}, "map[pod.uid:forged own:1]", "map[" + tokens + " key:login]"},
	} {
		volume := claimed("a", func(v *Volume) { v.PV.Spec.CSI.NodePublishSecretRef = &v1.SecretReference{Name: "login"} })
		described := &csi.Volume{Attributes: map[string]string{"own": "1", factPrefix + "pod.uid": "forged"}}
		secrets, err := (&Manager{Options: Options{Objects: issuer{}}}).addPodFacts(t.Context(), described, volume, &csi.Driver{Spec: test.spec})
		if got := strings.ReplaceAll(fmt.Sprint(described.Attributes, secrets), factPrefix, ""); err != nil || got != test.attributes+" "+test.secrets {
			t.Errorf("got %s, %v", got, err)
		}
	}
}
