package persistent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/sched"
	"cleat/internal/volume/csi"
	mt "cleat/internal/volume/mounttest"
	"cleat/internal/volume/safefs"
	"cleat/internal/volume/staging"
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
				w.mount(claimed(uid))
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
				_, err := w.setUp(claimed("a"))
				if err == nil {
					err = w.tearDown("a")
				}
				if at == "Unstage" {
					w.eventually("it is asked to unstage", func() bool { return w.wasCalled(at) })
				} else {
					wantError(t, err, "CSI driver disks.test: Node"+at+"Volume failed")
				}
				w.restart()
				w.setHook(nil)
				if podStays {
					w.mount(claimed("a"))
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
		_, err := w.setUp(claimed("a"))
		wantError(t, err, test.code.String())
		w.release("a")
		w.wantNothingLeft()
		w.wantCalls(test.want)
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
	ctx, deleted := context.WithCancel(t.Context())
	_, err := w.acquire(ctx, claimed("a"), "data")
	mt.Must(t, err)
	var steps sync.WaitGroup
	steps.Go(func() {
		if _, _, err := w.SetUp(ctx, claimed("a").pod, "data"); err != nil {
			t.Errorf("the call was cut short: %v", err)
		}
	})
	<-reached
	deleted()
	impatient, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	wantError(t, w.TearDown(impatient, "a", claimed("a").place().entry()), "deadline exceeded")
	w.wantCalls("Stage Publish")
	close(answer)
	steps.Wait()
	w.release("a")
	w.wantNothingLeft()
	w.wantCalls("Unpublish Unstage")
}

func TestAFailedPublishLeavesNoTargetFolder(t *testing.T) {
	for _, code := range []codes.Code{codes.Internal, codes.Unavailable} {
		w := newWorld(t)
		target := w.target(claimed("a").place())
		w.setHook(func(method string) error {
			if method != "Publish" {
				return nil
			}
			return status.Error(code, fmt.Sprint(os.Mkdir(target, 0o750)))
		})
		_, err := w.setUp(claimed("a"))
		wantError(t, err, code.String()+": <nil>")
		if exists, err := safefs.Exists(target); exists || err != nil {
			t.Errorf("after %s the target exists: %t, %v", code, exists, err)
		}
	}
}

func TestAVanishedVolumeIsStagedAndPublishedAgain(t *testing.T) {
	w := newWorld(t)
	usable, err := w.setUp(claimed("a"))
	mt.Must(t, err)
	mt.Must(t, usable.Verify())
	mt.Must(t, errors.Join(safefs.Unmount(usable.Path), safefs.Unmount(w.use(usable.Volume).Volume.Path)))
	wantError(t, usable.Verify(), "no longer mounted")
	w.mount(claimed("a"))
	mt.Must(t, usable.Verify())
	w.wantCalls("Stage Publish Stage Publish")
}

func TestAPanicInAPodsTurnEndsTheTurn(t *testing.T) {
	w := newWorld(t)
	w.mount(claimed("a"))
	wantError(t, sched.Isolate(slog.New(slog.DiscardHandler), func() error {
		return w.stager.inTurn(t.Context(), w.use(claimed("a")), staging.Publish, func(*turn) error { panic("bug") })
	}), "bug")
	w.mount(claimed("b"))
}

func TestAMountOfAnUnknownKindStaysListed(t *testing.T) {
	const lun, other = "kubernetes.io/rbd/pool:image", "kubernetes.io/fc/wwid"
	w := newWorld(t)
	w.crash()
	mt.Bind(t, w.data, w.root+"/pods/a/volumes/kubernetes.io~rbd/pv")
	mt.Bind(t, w.data, w.root+"/plugins/kubernetes.io/fc/wwid")
	w.listed = []v1.UniqueVolumeName{lun, other, inUse}
	w.restart()
	lists := func(want ...v1.UniqueVolumeName) func() bool {
		return func() bool { return slices.Equal(w.Volumes().InUse, want) }
	}
	w.eventually("only what is mounted is listed", lists(other, lun))
	w.Release("a")
	w.eventually("only the shared mount is listed", lists(other))
}

func TestADriverThatDoesNotUnmountLosesNothing(t *testing.T) {
	w := newWorld(t)
	path := w.mount(claimed("a"))
	w.setHook(failing("Unpublish", codes.NotFound))
	wantError(t, w.tearDown("a"), "is still mounted")
	w.wantCalls("Stage Publish Unpublish")
	mt.Holds(t, path+"/file", "precious")

	w.crash()
	mt.Must(t, safefs.Unmount(path))
	mt.Write(t, path+"/stray", "written beside the volume")
	w.restart()
	w.release("a")
	w.wantNothingLeft()
	kept, _ := filepath.Glob(w.root + "/cleat/leftovers/a_pv_*")
	mt.Holds(t, strings.Join(kept, "")+"/stray", "written beside the volume")
}

func TestARestartCountsThePodsItHasNotHeardOf(t *testing.T) {
	w := newWorld(t)
	w.mount(claimed("a"))
	other := w.mount(claimed("b"))
	w.restart()
	w.release("a")
	w.wantCalls("Stage Publish Unpublish")
	mt.Holds(t, other+"/file", "precious")
	w.release("b")
	w.wantNothingLeft()
}

func TestARunningPodKeepsItsVolumeWhateverTheDriverSays(t *testing.T) {
	w := newWorld(t)
	w.mount(claimed("a", inGroup(7)))
	mt.Owned(t, w.data+"/file", 0o664, 0, 7)
	mt.Must(t, os.Chmod(w.data+"/file", 0o600))
	w.setHook(failing("Publish", codes.Internal))
	w.restart()
	running := claimed("a", inGroup(7), started)
	usable, err := w.acquire(t.Context(), running, "data")
	mt.Must(t, err)
	_, _, err = w.SetUp(t.Context(), running.pod, "data")
	wantError(t, err, "NodePublishVolume failed")
	mt.Must(t, usable.Verify())
	w.setHook(nil)
	w.mount(running)
	mt.Owned(t, w.data+"/file", 0o600, 0, 7)
	w.release("a")
	w.wantNothingLeft()
}

func TestAVolumeStagedForNoPodIsUnstaged(t *testing.T) {
	w := newWorld(t)
	path := w.mount(claimed("a"))
	w.crash()
	mt.Must(t, errors.Join(safefs.Unmount(path), os.RemoveAll(w.root+"/pods")))
	w.restart()
	w.wantNothingLeft()
	w.wantCalls("Stage Publish Unstage")
}

func TestADamagedRecordUnstagesNothingUnderAPod(t *testing.T) {
	for _, podStays := range []bool{true, false} {
		w := newWorld(t)
		path := w.mount(claimed("a"))
		mt.Write(t, filepath.Dir(path)+"/"+recordFile, "")
		w.restart()
		if podStays {
			w.mount(claimed("a"))
		}
		w.release("a")
		w.wantNothingLeft()
	}
}

func TestStrayFilesDoNotKeepTheAgentFromStarting(t *testing.T) {
	w := newWorld(t)
	for _, name := range []string{
		"pods/file", "pods/a/volumes/file", "pods/a/volumes/kubernetes.io~csi/file", "plugins/kubernetes.io/file", "plugins/kubernetes.io/csi/file",
		"plugins/kubernetes.io/csi/disks.test/file", "plugins/kubernetes.io/csi/volumeDevices/file", "plugins/kubernetes.io/csi/volumeDevices/staging",
	} {
		mt.Write(t, filepath.Join(w.root, name), "")
	}
	w.restart()
	w.mount(claimed("b"))
	w.release("b")
	w.release("a")
	w.wantNothingLeft()
}

// brokenDisk cannot list a folder, nor those below it.
type brokenDisk struct {
	NodeDisk
	dir string
}

func (d brokenDisk) List(dir string) ([]string, error) {
	if strings.HasPrefix(dir+"/", d.dir+"/") {
		return nil, syscall.EIO
	}
	return d.NodeDisk.List(dir)
}

func TestAFolderThatCannotBeReadCostsNoOtherPod(t *testing.T) {
	for _, dir := range []string{"pods", "pods/a", "pods/a/volumes/kubernetes.io~csi", "pods/idle", "plugins"} {
		t.Run(dir, func(t *testing.T) {
			w := newWorld(t)
			w.mount(claimed("a"))
			w.mount(claimed("b"))
			mt.Write(t, w.root+"/pods/idle/etc-hosts", "")
			before, err := w.recover()
			mt.Must(t, err)
			w.disk = brokenDisk{dir: filepath.Join(w.root, dir)}
			w.restart()
			if after, err := w.recover(); err != nil || !slices.Equal(after.Uses, before.Uses) {
				t.Errorf("found %+v, %v; want %+v", after, err, before)
			}
			w.mount(claimed("c"))
		})
	}
}

func TestARawDeviceOfAPodWhoseFolderCannotBeReadStaysStaged(t *testing.T) {
	device, _ := mt.LoopDevice(t)
	w := newWorld(t)
	_, err := w.setUp(claimed("a", func(v *Volume) {
		v.PV.Spec.VolumeMode, v.PV.Spec.CSI.VolumeAttributes = new(v1.PersistentVolumeBlock), map[string]string{"device": device}
	}))
	mt.Must(t, err)
	w.disk = brokenDisk{dir: w.root + "/pods/a"}
	w.restart()
	w.release("a")
	w.wantNothingLeft()
	w.wantCalls("Stage Publish Unpublish Unstage")
}

func TestADiskThatSomeoneElseHasMountedStaysStaged(t *testing.T) {
	device, _ := mt.LoopDevice(t)
	w := newWorld(t)
	mt.Must(t, mounter().FormatAndMount(device, w.data, "ext4", nil))
	mt.Write(t, w.data+"/file", "precious")
	w.mount(claimed("a"))
	wantError(t, w.unstageCSI(t.Context(), staging.Call{Volume: w.use(claimed("a")).Volume, Staged: staging.Done}), "also mounted at "+w.data)
	w.wantCalls("Stage Publish")
	mt.Must(t, safefs.Unmount(w.data))
	w.release("a")
	w.wantNothingLeft()
}

func TestADeviceThatUpstreamPublishedButNeverLinkedIsUnpublished(t *testing.T) {
	device, _ := mt.LoopDevice(t)
	w := newWorld(t)
	volume := claimed("a", func(v *Volume) {
		v.PV.Spec.VolumeMode, v.PV.Spec.CSI.VolumeAttributes = new(v1.PersistentVolumeBlock), map[string]string{"device": device}
	})
	_, err := w.setUp(volume)
	mt.Must(t, err)
	w.crash()
	mt.Must(t, os.Remove(w.trace(volume.place())))
	w.restart()
	w.release("a")
	w.wantNothingLeft()
	w.wantCalls("Stage Publish Unpublish Unstage")
}

func TestReadWriteOncePod(t *testing.T) {
	w := newWorld(t)
	alone := func(v *Volume) { v.PV.Spec.AccessModes[0] = v1.ReadWriteOncePod }
	w.mount(claimed("a", alone))
	w.restart()
	_, err := w.setUp(claimed("b", alone))
	wantError(t, err, "the pod with UID a uses it")
	w.release("b")
	w.release("a")
	w.mount(claimed("b", alone))
}

func TestLocalFolder(t *testing.T) {
	w := newWorld(t)
	local := func(v *Volume) {
		v.PV.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: w.data}}
	}
	w.mount(claimed("a", local, inGroup(7)))
	w.mount(claimed("b", local, inGroup(8)))
	mt.Owned(t, w.data+"/file", 0o664, 0, 7)
	if event := <-w.events; !strings.HasPrefix(event, "AlreadyMountedVolume") {
		t.Errorf("the event is %q", event)
	}
	readOnly := w.mount(claimed("c", local, func(v *Volume) { v.mountReadOnly = true }))
	if os.Remove(readOnly+"/file") == nil {
		t.Error("a read-only volume is writable")
	}
	annotated := w.mount(claimed("d", local, func(v *Volume) {
		v.PV.Spec.MountOptions, v.PV.Annotations = []string{"rw"}, map[string]string{v1.MountOptionAnnotation: "noexec,,ro"}
	}))
	if os.WriteFile(annotated+"/new", nil, 0o600) == nil {
		t.Error("the annotation's mount options were ignored")
	}
	w.restart()
	for _, uid := range []types.UID{"a", "b", "c", "d"} {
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
		volume, err := w.resolve(t.Context(), claimed("a").pod, source)
		mt.Must(t, err)
		return volume
	}
	_, err := w.setUp(nfs("--bind"))
	wantError(t, err, "not the name of an NFS server")
	w.release("a")

	path := w.mount(nfs("2001:db8::1"))
	mt.Holds(t, bin+"/arguments", "-t nfs -o ro [2001:db8::1]:/a b "+w.root+"/pods/a/volumes/kubernetes.io~nfs/share\n")
	w.restart()
	if w.mount(nfs("2001:db8::1")); len(mt.Mounts(t, path)) != 1 {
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
		"default, one pod":     {csi.Driver{}, claimed("a", func(v *Volume) { v.PV.Spec.AccessModes[0] = v1.ReadWriteOncePod }), true},
		"File":                 {policy(storagev1.FileFSGroupPolicy), claimed("a", many), true},
		"None":                 {policy(storagev1.NoneFSGroupPolicy), claimed("a"), false},
		"the driver does that": {csi.Driver{SetsGroup: true}, claimed("a"), false},
	} {
		if got := agentSetsGroup(test.volume, &test.driver); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestASlowChangeOfGroupIsAnEvent(t *testing.T) {
	w, volume := newWorld(t), claimed("a", inGroup(7))
	w.mount(volume)
	found, _ := w.useAt(volume.place())
	mt.Must(t, w.stager.inTurn(t.Context(), found.Use, staging.Publish, func(turn *turn) error {
		err := w.setGroup(t.Context(), turn, volume)
		w.ahead.Store(int64(30 * time.Second)) // when upstream tells of it
		w.Wake()
		if event := <-w.events; !strings.HasPrefix(event, "VolumePermissionChangeInProgress: ") || !strings.Contains(event, "OnRootMismatch") {
			t.Errorf("the event is %q", event)
		}
		return err
	}))
}

func TestLabelOptions(t *testing.T) {
	for _, test := range []struct {
		levels        []string
		policy        v1.PodSELinuxChangePolicy
		want, wantErr string
		inline        bool
	}{
		{levels: []string{"s0:c1"}, inline: true},
		{levels: []string{"s0:c1,c2", "s0:c1,c2"}, want: "s0:c1,c2"},
		{levels: []string{"s0:c1", "s0:c2"}, wantErr: "different SELinux labels"},
		{levels: []string{"s0:c1", "s0:c2"}, policy: v1.SELinuxChangePolicyRecursive},
		{levels: []string{`s0",suid,x="`}, wantErr: "no label may have"},
	} {
		volume := claimed("a")
		if test.inline {
			volume.Claim = ""
		}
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
		path := m.csiVolume(place{}, r.Driver, r.Handle, false).Path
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
