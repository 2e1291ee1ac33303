package volume

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	mt "cleat/internal/volume/mounttest"
	"cleat/internal/volume/safefs"
)

func TestEveryKindFromStartToRemoval(t *testing.T) {
	n := newNode(t)
	n.data["object"] = map[string]string{"key": "value"}
	pod := podWith(sources{
		"disk": emptyDir(""), "memory": emptyDir(v1.StorageMediumMemory),
		"config": configMap("object"), "secret": secret("object", v1.KeyToPath{Key: "key", Path: "a/b", Mode: new(int32(0o400))}),
		"labels": {DownwardAPI: &v1.DownwardAPIVolumeSource{Items: []v1.DownwardAPIVolumeFile{
			{Path: "name", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.name"}},
		}}},
		"token": {Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
			{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token", Audience: "vault"}},
		}}},
		"image": {Image: &v1.ImageVolumeSource{}},
	})
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "unused", VolumeSource: secret("absent")})
	if refreshAt := n.start(pod); !refreshAt.Equal(tokenRefresh) {
		t.Errorf("refresh at %v", refreshAt)
	}
	volumes := n.layout.Pod(pod.UID) + "/volumes/kubernetes.io~"
	mt.Owned(t, volumes+"empty-dir/disk", 0o777, 0, 0)
	mt.Holds(t, volumes+"configmap/config/key", "value")
	mt.Owned(t, volumes+"secret/secret/a/b", 0o400, 0, 0)
	mt.Holds(t, volumes+"downward-api/labels/name", "pod")
	mt.Holds(t, volumes+"projected/token/token", "token for vault")
	mt.Holds(t, n.layout.Pod(pod.UID)+"/plugins/kubernetes.io~empty-dir/wrapped_secret/ready", "")
	for _, info := range n.Volumes(pod.UID) {
		source, _ := n.Source(t.Context(), pod, "main", 0, &v1.VolumeMount{Name: info.Name}, "")
		inMemory, _ := safefs.IsMount(info.Path)
		if onDisk := info.Name == "disk" || info.Name == "config"; inMemory == onDisk || info.OnDisk != onDisk {
			t.Errorf("%+v: in memory is %t", info, inMemory)
		}
		if source.ReadOnly == (info.Kind == KindEmptyDir) {
			t.Errorf("%s: read-only is %t", info.Name, source.ReadOnly)
		}
	}
	mt.Holds(t, n.path(pod, "secret", "a/b"), "value")
	mt.Write(t, n.path(pod, "memory", "new/folder")+"/file", "x")

	n.restart()
	if n.RemovePodDir(pod.UID) == nil {
		t.Error("the folder went with its mounts in it")
	}
	mt.Must(t, n.unmount(pod.UID))
	mt.Must(t, n.RemovePodDir(pod.UID))
	if left, _ := os.ReadDir(n.layout.Pods()); len(left) > 0 {
		t.Errorf("left: %v", left)
	}
	mt.Must(t, errors.Join(n.unmount(pod.UID), n.RemovePodDir(pod.UID)))
}

func TestAcquireSaysWhatIsWrong(t *testing.T) {
	n := newNode(t)
	n.data["object"] = map[string]string{"key": "value"}
	for want, source := range map[string]v1.VolumeSource{
		`volume "v" : configmap "absent" not found`:       configMap("absent"),
		`volume "v" : secret "object" has no key "other"`: secret("object", v1.KeyToPath{Key: "other", Path: "p"}),
		`"../p" must not contain '..'`:                    secret("object", v1.KeyToPath{Key: "key", Path: "../p"}),
		"/dev/null is not a block device":                 hostPath("/dev/null", v1.HostPathBlockDev),
		"/absent is not a directory":                      hostPath(n.layout.Root+"/absent", v1.HostPathDirectory),
		"/dev/null is not a socket file":                  hostPath("/dev/null", v1.HostPathSocket),
		"/ is not a character device":                     hostPath("/", v1.HostPathCharDev),
		"is not a file":                                   hostPath(n.layout.Root, v1.HostPathFileOrCreate),
		"must not contain '..'":                           hostPath("/tmp/../etc", ""),
		"does not support":                                {GitRepo: &v1.GitRepoVolumeSource{}},
	} {
		_, err := n.setUp(podWith(sources{"v": source}))
		wantProblem(t, err, want)
	}
}

func TestWhichFilesAnObjectGives(t *testing.T) {
	key := func(key, path string) v1.KeyToPath { return v1.KeyToPath{Key: key, Path: path} }
	from := func(name string, items ...v1.KeyToPath) v1.VolumeProjection {
		return v1.VolumeProjection{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: v1.LocalObjectReference{Name: name}, Items: items, Optional: new(true)}}
	}
	for name, test := range map[string]struct {
		sources []v1.VolumeProjection
		want    map[string]string
	}{
		"a missing optional key":    {[]v1.VolumeProjection{from("one", key("absent", "x"), key("a", "y"))}, map[string]string{"y": "1"}},
		"a missing optional object": {[]v1.VolumeProjection{from("absent", key("a", "x"))}, nil},
		"one key twice":             {[]v1.VolumeProjection{from("one", key("a", "x/y//z"), key("a", ".w"))}, map[string]string{"x/y/z": "1", ".w": "1"}},
		"the later source wins":     {[]v1.VolumeProjection{from("one"), from("two")}, map[string]string{"a": "2", "b": "1"}},
	} {
		n := newNode(t)
		n.data["one"], n.data["two"] = map[string]string{"a": "1", "b": "1"}, map[string]string{"a": "2"}
		pod := podWith(sources{"v": {Projected: &v1.ProjectedVolumeSource{Sources: test.sources, DefaultMode: new(int32(0o750))}}})
		n.start(pod)
		dir := n.path(pod, "v", "")
		if entries, _ := os.ReadDir(dir + "/..data"); len(entries) != len(test.want) {
			t.Errorf("%s: %v", name, entries)
		}
		for path, content := range test.want {
			mt.Holds(t, filepath.Join(dir, path), content)
			mt.Owned(t, filepath.Join(dir, path), 0o750, 0, 0)
		}
	}
}

func TestATokenIsItsUsersOnlyIfAllContainersHaveThatUser(t *testing.T) {
	as := func(user int64) *v1.SecurityContext { return &v1.SecurityContext{RunAsUser: &user} }
	for _, test := range []struct {
		init       *v1.SecurityContext
		mode, user uint32
	}{{as(5), 0o600, 5}, {as(6), 0o644, 0}, {nil, 0o644, 0}} {
		n := newNode(t)
		pod := podWith(sources{"v": {Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
			{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token"}},
		}}}})
		pod.Spec.Containers[0].SecurityContext, pod.Spec.InitContainers = as(5), []v1.Container{{Name: "init", SecurityContext: test.init}}
		n.start(pod)
		mt.Owned(t, n.path(pod, "v", "")+"/token", test.mode, test.user, 0)
	}
}

func TestHostPathsAreMadeAndNeverRemoved(t *testing.T) {
	n := newNode(t)
	dir, file := n.layout.Root+"/host/dir", n.layout.Root+"/file"
	pod := podWith(sources{
		"dir": hostPath(dir, v1.HostPathDirectoryOrCreate), "file": hostPath(file, v1.HostPathFileOrCreate),
		"device": hostPath("/dev/null", v1.HostPathCharDev),
	})
	pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(7))}
	n.start(pod)
	mt.Write(t, n.path(pod, "dir", "sub")+"/data", "precious")
	mt.Must(t, errors.Join(n.unmount(pod.UID), n.RemovePodDir(pod.UID)))
	mt.Holds(t, dir+"/sub/data", "precious")
	mt.Owned(t, dir, 0o755, 0, 0)
	mt.Holds(t, file, "")
}

func TestRefreshAndAdoption(t *testing.T) {
	n := newNode(t)
	n.data["a"], n.data["b"] = map[string]string{"key": "1"}, map[string]string{"key": "1"}
	optional := configMap("c")
	optional.ConfigMap.Optional = new(true)
	pod := podWith(sources{"a": secret("a"), "b": secret("b"), "c": optional, "scratch": emptyDir(v1.StorageMediumMemory)})
	n.start(pod)
	a, b, scratch := n.path(pod, "a", ""), n.path(pod, "b", ""), n.path(pod, "scratch", "")
	mt.Must(t, os.Chmod(scratch, 0o700))
	version, _ := os.Readlink(a + "/..data")
	mounts := len(mt.Mounts(t, n.layout.Root))

	n.restart()
	n.start(pod)
	if now, _ := os.Readlink(a + "/..data"); now != version || len(mt.Mounts(t, n.layout.Root)) != mounts {
		t.Error("adopting swapped or mounted something")
	}
	mt.Owned(t, scratch, 0o700, 0, 0)

	delete(n.data, "a")
	n.data["b"], n.data["c"] = map[string]string{"key": "2"}, map[string]string{"key": "2"}
	n.restart()
	_, err := n.setUp(pod)
	wantProblem(t, err, `secret "a" not found`)
	mt.Holds(t, n.path(pod, "a", "key"), "1")
	mt.Holds(t, b+"/key", "2")
	mt.Holds(t, n.path(pod, "c", "")+"/key", "2")

	mt.Must(t, safefs.UnmountTree(n.layout.Pods())) // as a reboot does
	n.restart()
	_, err = n.Acquire(t.Context(), pod, podspec.Volume(pod, "a"))
	wantProblem(t, err, `secret "a" not found`)
	n.data["a"] = map[string]string{"key": "3"}
	n.start(pod)
	mt.Holds(t, n.path(pod, "a", "key"), "3")
	if mounted, _ := safefs.IsMount(b); !mounted {
		t.Error("a secret was written to the disk")
	}
}

func TestAStartFindsItsVolumeWholeOrWaitsForIt(t *testing.T) {
	remove := func(below string) func(string) error {
		return func(path string) error { return os.RemoveAll(filepath.Join(path, below)) }
	}
	for name, test := range map[string]struct {
		source v1.VolumeSource
		damage func(path string) error
	}{
		"a ConfigMap's folder is removed": {configMap("object"), remove("")},
		"a key's link is removed":         {configMap("object"), remove("key")},
		"a key's file is removed":         {secret("object"), remove("..data/key")},
		"a Secret is unmounted":           {secret("object"), safefs.Unmount},
		"an emptyDir is removed":          {emptyDir(""), remove("")},
		"a tmpfs is unmounted":            {emptyDir(v1.StorageMediumMemory), safefs.Unmount},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.data["object"] = map[string]string{"key": "value"}
			pod := podWith(sources{"v": test.source})
			n.start(pod)
			mt.Must(t, test.damage(n.path(pod, "v", "")))
			n.wantVanished(pod, "v")
			n.start(pod)
			if path := n.path(pod, "v", ""); test.source.EmptyDir == nil {
				mt.Holds(t, path+"/key", "value")
			}
		})
	}
}

func (n *node) wantVanished(pod *v1.Pod, volume string) {
	n.t.Helper()
	_, err := n.Source(n.t.Context(), pod, "main", 0, &v1.VolumeMount{Name: volume}, "")
	if err == nil || podspec.ProblemOf(err, "").Awaits != (podspec.Dependency{Kind: podspec.OnVolume, Name: volume}) {
		n.t.Errorf("got %v, want a problem that awaits the volume", err)
	}
}

func TestAHostPathsTypeHoldsAtEveryStart(t *testing.T) {
	n := newNode(t)
	file := n.layout.Root + "/file"
	mt.Write(t, file, "")
	pod := podWith(sources{"v": hostPath(file, v1.HostPathFile)})
	n.start(pod)
	mt.Must(t, os.Remove(file))
	n.wantVanished(pod, "v")
}

func TestASubPathFollowsARefreshUntilTheStart(t *testing.T) {
	n := newNode(t)
	pod := podWith(sources{"v": configMap("object")})
	for _, value := range []string{"old", "new"} {
		n.data["object"] = map[string]string{"key": value}
		n.start(pod)
		mt.Holds(t, n.path(pod, "v", "key"), value)
	}
}

func TestOwnership(t *testing.T) {
	for name, test := range map[string]struct {
		context                 v1.PodSecurityContext
		folder, file, token     uint32
		tokenUser, anyFileGroup uint32
	}{
		"nobody named": {folder: 0o777, file: 0o400, token: 0o644},
		"one user":     {context: v1.PodSecurityContext{RunAsUser: new(int64(5))}, folder: 0o777, file: 0o400, token: 0o600, tokenUser: 5},
		"fsGroup":      {context: v1.PodSecurityContext{FSGroup: new(int64(7))}, folder: 0o2777, file: 0o440, token: 0o640, anyFileGroup: 7},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.data["object"] = map[string]string{"key": "value"}
			pod := podWith(sources{
				"disk": emptyDir(""), "secret": secret("object", v1.KeyToPath{Key: "key", Path: "file", Mode: new(int32(0o400))}),
				"token": {Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
					{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token"}},
				}}},
			})
			pod.Spec.SecurityContext = &test.context
			n.start(pod)
			mt.Owned(t, n.path(pod, "disk", "new/sub"), test.folder, 0, test.anyFileGroup)
			mt.Owned(t, n.path(pod, "secret", "")+"/file", test.file, 0, test.anyFileGroup)
			mt.Owned(t, n.path(pod, "token", "")+"/token", test.token, test.tokenUser, test.anyFileGroup)
		})
	}
}

func TestMemorySize(t *testing.T) {
	for _, test := range []struct{ podLimit, sizeLimit, want string }{
		{"0", "0", "1Gi"}, {"64Mi", "0", "64Mi"}, {"64Mi", "8Mi", "8Mi"}, {"64Mi", "128Mi", "64Mi"}, {"4Gi", "2Gi", "1Gi"},
	} {
		n := newNode(t)
		pod := podWith(sources{"v": {EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory, SizeLimit: new(resource.MustParse(test.sizeLimit))}}})
		pod.Spec.Containers[0].Resources.Limits = v1.ResourceList{v1.ResourceMemory: resource.MustParse(test.podLimit)}
		n.start(pod)
		var stat unix.Statfs_t
		mt.Must(t, unix.Statfs(n.path(pod, "v", ""), &stat))
		if want := resource.MustParse(test.want); int64(stat.Blocks)*stat.Bsize != want.Value() {
			t.Errorf("%+v: %d blocks", test, stat.Blocks)
		}
	}
}

func TestHugePageSize(t *testing.T) {
	for _, test := range []struct {
		medium    v1.StorageMedium
		requested string
		want      int64
	}{
		{"HugePages", "2Mi", 2 << 20}, {"HugePages-1Gi", "2Mi 1Gi", 1 << 30},
		{"HugePages", "2Mi 1Gi", 0}, {"HugePages", "", 0}, {"HugePages-1Gi", "2Mi", 0}, {"Tape", "2Mi", 0},
	} {
		pod, requests := podWith(nil), v1.ResourceList{}
		for size := range strings.FieldsSeq(test.requested) {
			requests[v1.ResourceName("hugepages-"+size)] = resource.MustParse("1Gi")
		}
		pod.Spec.Containers[0].Resources.Requests = requests
		if got, err := hugePageSize(pod, test.medium); got != test.want || (err == nil) != (test.want > 0) {
			t.Errorf("%+v: got %d, %v", test, got, err)
		}
	}
}

func TestHugePagesMayBeRequestedByAnyPartOfThePod(t *testing.T) {
	pages := v1.ResourceRequirements{Requests: v1.ResourceList{"hugepages-2Mi": resource.MustParse("4Mi")}}
	for _, spec := range []v1.PodSpec{{Resources: &pages}, {InitContainers: []v1.Container{{Resources: pages}}}} {
		if got, err := hugePageSize(&v1.Pod{Spec: spec}, v1.StorageMediumHugePages); got != 2<<20 {
			t.Errorf("%+v: got %d, %v", spec, got, err)
		}
	}
}

func TestHugePagesAreMounted(t *testing.T) {
	if _, err := os.Stat("/sys/kernel/mm/hugepages/hugepages-2048kB"); err != nil {
		t.Skip("this kernel has no huge pages of 2 MiB")
	}
	n := newNode(t)
	pod := podWith(sources{"v": emptyDir(v1.StorageMediumHugePages)})
	pod.Spec.Containers[0].Resources.Requests = v1.ResourceList{"hugepages-2Mi": resource.MustParse("4Mi")}
	n.start(pod)
	var stat unix.Statfs_t
	if err := unix.Statfs(n.path(pod, "v", ""), &stat); err != nil || stat.Type != unix.HUGETLBFS_MAGIC || stat.Bsize != 2<<20 {
		t.Errorf("got %+v, %v", stat, err)
	}
	mt.Must(t, errors.Join(n.unmount(pod.UID), n.RemovePodDir(pod.UID)))
}

// BenchmarkTokenVolume is what nearly every pod costs, from Acquire to the removal of its folder.
func BenchmarkTokenVolume(b *testing.B) {
	n := newNode(b)
	n.layout.Root = b.TempDir() // on a real disk
	n.restart()
	n.data["ca"] = map[string]string{"ca.crt": strings.Repeat("x", 1100)}
	pod := podWith(sources{"token": {Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
		{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token"}},
		{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: v1.LocalObjectReference{Name: "ca"}}},
	}}}})
	for b.Loop() {
		n.start(pod)
		mt.Must(b, errors.Join(n.unmount(pod.UID), n.RemovePodDir(pod.UID)))
	}
}

func TestNestedMountPoints(t *testing.T) {
	pod := podWith(sources{"v": configMap("object")})
	for _, path := range []string{"/v/a", "/v/a/deeper", "/v/a-b/c/", "/vv", "/v/../etc"} {
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, v1.VolumeMount{Name: "other", MountPath: path})
	}
	if got := nestedMountPoints(pod, "v"); !slices.Equal(got, []string{"a", "a-b/c"}) {
		t.Errorf("got %q", got)
	}
}

func TestSubPathsAndEnvFilesStayInTheVolume(t *testing.T) {
	n := newNode(t)
	pod := podWith(sources{"v": emptyDir("")})
	n.start(pod)
	mt.Write(t, n.layout.Root+"/outside/file", "secret")
	mt.Must(t, os.Symlink(n.layout.Root+"/outside", n.path(pod, "v", "")+"/link"))
	for _, path := range []string{"link", "link/file", "link/new", "..", "a/../b", "/etc"} {
		if source, err := n.Source(t.Context(), pod, "main", 0, &v1.VolumeMount{Name: "v"}, path); err == nil {
			t.Errorf("subPath %q gave %s", path, source.HostPath)
		}
		if content, err := n.ReadFile(pod, "v", path, 100); err == nil {
			t.Errorf("file %q gave %q", path, content)
		}
	}
	if _, err := n.ReadFile(pod, "v", "absent", 100); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gave %v", err)
	}
}

func TestTeardownDeletesNothingThatIsNotThePods(t *testing.T) {
	n := newNode(t)
	pod := podWith(sources{"disk": emptyDir(""), "memory": emptyDir(v1.StorageMediumMemory)})
	n.start(pod)
	data := n.layout.Root + "/data"
	mt.Write(t, data+"/file", "precious")
	mt.Bind(t, data, n.path(pod, "disk", "")+"/left/behind")
	mt.Bind(t, data, n.path(pod, "memory", "")+"/left/behind")
	mt.Bind(t, data, n.layout.Volume(pod.UID, "fc", "mounted"))
	unmounted := filepath.Join(n.layout.Volume(pod.UID, "fc", "unmounted"), "file")
	mt.Write(t, unmounted, "written while nothing was mounted")

	if n.unmount(pod.UID) == nil || n.RemovePodDir(pod.UID) == nil {
		t.Error("a persistent volume's files were no obstacle")
	}
	mt.Must(t, os.Remove(unmounted))
	mt.Must(t, errors.Join(n.unmount(pod.UID), n.RemovePodDir(pod.UID)))
	for _, uid := range []types.UID{"", ".", "..", "../data"} {
		if n.unmount(uid) == nil || n.RemovePodDir(uid) == nil {
			t.Errorf("%q passed for a UID", uid)
		}
	}
	mt.Holds(t, data+"/file", "precious")
}
