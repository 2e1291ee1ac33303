package persistent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/volume/csi"
	mt "cleat/internal/volume/mounttest"
	"cleat/internal/volume/safefs"
)

func failing(at string, code codes.Code) func(string) error {
	return func(method string) error {
		if method == at {
			return status.Error(code, "no")
		}
		return nil
	}
}

func TestPodsComeAndGoTogether(t *testing.T) {
	w := newWorld(t)
	var pods sync.WaitGroup
	for i := range 8 {
		pods.Go(func() {
			uid := types.UID(fmt.Sprint("pod", i))
			for range 5 {
				w.acquire(claimed(uid))
				w.release(uid)
			}
		})
	}
	pods.Wait()
	w.wantNothingLeft()
}

func TestACrashAtAnyCallIsFinishedEitherWay(t *testing.T) {
	for _, at := range []string{"Stage", "Publish", "Unpublish", "Unstage"} {
		for _, podStays := range []bool{true, false} {
			t.Run(fmt.Sprint(at, podStays), func(t *testing.T) {
				w := newWorld(t)
				w.setHook(failing(at, codes.Unavailable))
				_, err := w.Acquire(t.Context(), claimed("a"), long)
				if err == nil {
					err = w.Release(t.Context(), "a", long)
				}
				wantError(t, err, "CSI driver disks.test: Node"+at+"Volume failed")
				w.restart()
				w.setHook(nil)
				if podStays {
					w.acquire(claimed("a"))
				}
				w.release("a")
				w.wantNothingLeft()
			})
		}
	}
}

func TestOnlyWhatMayHaveHappenedIsUndone(t *testing.T) {
	for _, test := range []struct {
		at   string
		code codes.Code
		want string
	}{
		{"Stage", codes.InvalidArgument, "Stage"},
		{"Stage", codes.DeadlineExceeded, "Stage Unstage"},
		{"Publish", codes.InvalidArgument, "Stage Publish Unstage"},
		{"Publish", codes.Aborted, "Stage Publish Unpublish Unstage"},
	} {
		w := newWorld(t)
		w.setHook(failing(test.at, test.code))
		_, err := w.Acquire(t.Context(), claimed("a"), long)
		wantError(t, err, test.code.String())
		w.release("a")
		w.wantCalls(test.want)
		w.wantNothingLeft()
	}
}

func TestDeletionWaitsForACallUnderWay(t *testing.T) {
	w := newWorld(t)
	reached, answer := make(chan struct{}), make(chan struct{})
	w.setHook(func(method string) error {
		if method == "Publish" {
			close(reached)
			<-answer
		}
		return nil
	})
	_, _ = w.Acquire(t.Context(), claimed("a"), 0)
	<-reached
	wantError(t, w.Release(t.Context(), "a", 0), "waiting for CSI driver disks.test to answer NodePublishVolume")
	_, err := w.Acquire(t.Context(), claimed("a"), 0)
	wantError(t, err, "still being unmounted")
	w.wantCalls("Stage Publish")
	close(answer)
	w.release("a")
	w.wantCalls("Unpublish Unstage")
	w.wantNothingLeft()
}

func TestADriverThatDoesNotUnmountLosesNothing(t *testing.T) {
	w := newWorld(t)
	path := w.acquire(claimed("a"))
	w.setHook(failing("Unpublish", codes.NotFound))
	wantError(t, w.Release(t.Context(), "a", long), "is still mounted")
	w.wantCalls("Stage Publish Unpublish")
	mt.Holds(t, path+"/file", "precious")

	w.crash()
	mt.Must(t, safefs.Unmount(path))
	mt.Write(t, path+"/stray", "written beside the volume")
	w.restart()
	wantError(t, w.Release(t.Context(), "a", long), "not empty")
	mt.Holds(t, path+"/stray", "written beside the volume")
}

func TestARestartCountsThePodsItHasNotHeardOf(t *testing.T) {
	w := newWorld(t)
	w.acquire(claimed("a"))
	other := w.acquire(claimed("b"))
	w.restart()
	w.release("a")
	w.wantCalls("Stage Publish Unpublish")
	mt.Holds(t, other+"/file", "precious")
	w.release("b")
	w.wantNothingLeft()
}

func TestARunningPodKeepsItsVolumeWhateverTheDriverSays(t *testing.T) {
	w := newWorld(t)
	w.acquire(claimed("a", inGroup(7)))
	mt.Owned(t, w.data+"/file", 0o664, 0, 7)
	mt.Must(t, os.Chmod(w.data+"/file", 0o600))
	w.setHook(failing("Publish", codes.Internal))
	w.restart()
	w.acquire(claimed("a", inGroup(7), started))
	if event := <-w.events; !strings.Contains(event, "stays mounted") {
		t.Errorf("the event is %q", event)
	}
	mt.Owned(t, w.data+"/file", 0o600, 0, 7)
	w.release("a")
	w.wantNothingLeft()
}

func TestAVolumeStagedForNoPodIsUnstaged(t *testing.T) {
	w := newWorld(t)
	path := w.acquire(claimed("a"))
	w.crash()
	mt.Must(t, errors.Join(safefs.Unmount(path), os.RemoveAll(w.root+"/pods")))
	reached := make(chan struct{})
	w.setHook(func(string) error { close(reached); return nil })
	w.restart()
	<-reached
	w.release("")
	w.wantCalls("Stage Publish Unstage")
	w.wantNothingLeft()
}

func TestADamagedRecordUnstagesNothingUnderAPod(t *testing.T) {
	for _, podStays := range []bool{true, false} {
		w := newWorld(t)
		path := w.acquire(claimed("a"))
		mt.Write(t, filepath.Dir(path)+"/"+recordFile, "")
		w.restart()
		if podStays {
			w.acquire(claimed("a"))
		}
		w.release("a")
		w.restart() // now nothing is unknown
		<-w.nodeKnown
		w.release("")
		w.wantNothingLeft()
	}
}

func TestReadWriteOncePod(t *testing.T) {
	w := newWorld(t)
	alone := func(v *Volume) { v.PV.Spec.AccessModes[0] = v1.ReadWriteOncePod }
	w.acquire(claimed("a", alone))
	w.restart()
	_, err := w.Acquire(t.Context(), claimed("b", alone), long)
	wantError(t, err, "the pod with UID a uses it")
	w.release("b")
	w.release("a")
	w.acquire(claimed("b", alone))
}

func TestLocalFolder(t *testing.T) {
	w := newWorld(t)
	local := func(v *Volume) {
		v.PV.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: w.data}}
	}
	w.acquire(claimed("a", local, inGroup(7)))
	w.acquire(claimed("b", local, inGroup(8)))
	mt.Owned(t, w.data+"/file", 0o664, 0, 7)
	if event := <-w.events; !strings.HasPrefix(event, "AlreadyMountedVolume") {
		t.Errorf("the event is %q", event)
	}
	readOnly := w.acquire(claimed("c", local, func(v *Volume) { v.mountReadOnly = true }))
	if os.Remove(readOnly+"/file") == nil {
		t.Error("a read-only volume is writable")
	}
	w.restart()
	for _, uid := range []types.UID{"a", "b", "c"} {
		w.release(uid)
	}
	w.wantNothingLeft()
}

// The mount program here is a stand-in, so that the test needs neither a server nor NFS in the kernel.
func TestNFSIsMountedByTheNodesProgram(t *testing.T) {
	w, bin := newWorld(t), t.TempDir()
	script := fmt.Sprintf("#!/bin/sh\necho \"$@\" >%s/arguments\nfor last; do :; done\nexec /bin/mount --bind %s \"$last\"\n", bin, w.data)
	mt.Must(t, os.WriteFile(bin+"/mount", []byte(script), 0o755))
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	nfs := func(server string) *Volume {
		source := &v1.Volume{Name: "share", VolumeSource: v1.VolumeSource{NFS: &v1.NFSVolumeSource{Server: server, Path: "/a b", ReadOnly: true}}}
		volume, err := w.Resolve(t.Context(), claimed("a").pod, source)
		mt.Must(t, err)
		return volume
	}
	_, err := w.Acquire(t.Context(), nfs("--bind"), long)
	wantError(t, err, "not the name of an NFS server")
	w.release("a")

	path := w.acquire(nfs("2001:db8::1"))
	mt.Holds(t, bin+"/arguments", "-t nfs -o ro [2001:db8::1]:/a b "+w.root+"/pods/a/volumes/kubernetes.io~nfs/share\n")
	w.restart()
	if w.acquire(nfs("2001:db8::1")); len(mt.Mounts(t, path)) != 1 {
		t.Error("it was mounted twice")
	}
	w.release("a")
	w.wantNothingLeft()
}

func TestWhoSetsTheGroup(t *testing.T) {
	policy := func(p storagev1.FSGroupPolicy) csi.Driver {
		return csi.Driver{Spec: storagev1.CSIDriverSpec{FSGroupPolicy: &p}}
	}
	many := func(v *Volume) { v.PV.Spec.AccessModes[0] = v1.ReadWriteMany }
	for name, test := range map[string]struct {
		driver csi.Driver
		volume *Volume
		want   bool
	}{
		"default":              {csi.Driver{}, claimed("a"), true},
		"default, many nodes":  {csi.Driver{}, claimed("a", many), false},
		"default, no fsType":   {csi.Driver{}, claimed("a", func(v *Volume) { v.PV.Spec.CSI.FSType = "" }), false},
		"File":                 {policy(storagev1.FileFSGroupPolicy), claimed("a", many), true},
		"None":                 {policy(storagev1.NoneFSGroupPolicy), claimed("a"), false},
		"the driver does that": {csi.Driver{SetsGroup: true}, claimed("a"), false},
	} {
		if got := agentSetsGroup(test.volume, &test.driver); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestLabelOptions(t *testing.T) {
	for _, test := range []struct {
		levels        []string
		policy        v1.PodSELinuxChangePolicy
		want, wantErr string
	}{
		{levels: []string{"s0:c1,c2", "s0:c1,c2"}, want: "s0:c1,c2"},
		{levels: []string{"s0:c1", "s0:c2"}, wantErr: "different SELinux labels"},
		{levels: []string{"s0:c1", "s0:c2"}, policy: v1.SELinuxChangePolicyRecursive},
		{levels: []string{`s0",suid,x="`}, wantErr: "no label may have"},
	} {
		volume := claimed("a")
		volume.pod.Spec.SecurityContext = &v1.PodSecurityContext{SELinuxChangePolicy: &test.policy}
		for _, level := range test.levels {
			volume.pod.Spec.Containers = append(volume.pod.Spec.Containers, v1.Container{
				VolumeMounts: []v1.VolumeMount{{Name: "data"}}, SecurityContext: &v1.SecurityContext{SELinuxOptions: &v1.SELinuxOptions{Level: level}},
			})
		}
		if got, err := labelOptions(volume); test.wantErr != "" {
			wantError(t, err, test.wantErr)
		} else if got.Level != test.want || err != nil {
			t.Errorf("%+v: got %v, %v", test, got, err)
		}
	}
}

func FuzzRecordNamesNoOtherFolder(f *testing.F) {
	f.Add(`{"driverName":"disks.test","volumeHandle":"../1"}`)
	f.Add(`{"driverName":"../../etc","volumeHandle":"1"}`)
	f.Add(`{"driverName":"disks.test"`)
	m := &Manager{}
	f.Fuzz(func(t *testing.T, content string) {
		r, err := parseRecord([]byte(content))
		path := m.staging(place{kind: kindCSI}, csiIdentity(r.Driver, r.Handle))
		if inside, _ := filepath.Match("plugins/kubernetes.io/csi/*/*/globalmount", path); err == nil && !inside {
			t.Errorf("%q leads to %s", content, path)
		}
	})
}

func FuzzExpiryNeverQuotesTheToken(f *testing.F) {
	f.Add("e30.eyJleHAiOjEyM30.signature")
	f.Add("opaque")
	_, refusal := expiry("")
	f.Fuzz(func(t *testing.T, token string) {
		if _, err := expiry(token); err != nil && err.Error() != refusal.Error() {
			t.Errorf("the error depends on the token: %v", err)
		}
	})
}
