package explain_test

import (
	"archive/tar"
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/intstr"

	"cleat/test/cluster"
)

func restarted(p *v1.Pod) bool { return cluster.Main(p).LastTerminationState.Terminated != nil }

// remove deletes pods, and waits until the recording has their ends.
func remove(t *testing.T, c *cluster.Cluster, names ...string) {
	t.Helper()
	for _, name := range names {
		c.Delete(t, name)
	}
	for _, name := range names {
		c.Pods.WaitGone(t, name)
		cluster.Eventually(t, "the recording has the end of "+name, func() bool {
			story, _ := cleat(t, c.Node, "replay", "--pod", name, cluster.RecordingDir)
			return strings.Contains(story, "; gone")
		})
	}
}

func listing(t *testing.T, dir string) (files string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	cluster.Must(t, err)
	for _, entry := range entries {
		info, err := entry.Info()
		cluster.Must(t, err)
		files += fmt.Sprintln(entry.Name(), info.Size(), info.Mode())
	}
	return files
}

func TestWhatHappenedLastNight(t *testing.T) {
	c := cluster.Start(t, cluster.Options{Config: "{volumeStatsAggPeriod: 1s}"})
	c.Create(t, pod("crash", "seq 20000; echo cannot reach the database; exit 3", nil))
	c.Create(t, pod("greedy", "echo loading the index; tail /dev/zero", func(p *v1.Pod, c *v1.Container) {
		p.Spec.RestartPolicy, c.Resources.Limits = v1.RestartPolicyNever, v1.ResourceList{v1.ResourceMemory: resource.MustParse("32Mi")}
	}))
	c.Create(t, pod("hoarder", "echo filling the cache; head -c 3000000 /dev/zero >/cache/a; "+cluster.Idle, func(p *v1.Pod, c *v1.Container) {
		cache := v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: new(resource.MustParse("1Mi"))}}
		p.Spec.Volumes = append(p.Spec.Volumes, v1.Volume{Name: "cache", VolumeSource: cache})
		c.VolumeMounts = append(c.VolumeMounts, v1.VolumeMount{Name: "cache", MountPath: "/cache"})
	}))
	hangs := func(_ *v1.Pod, c *v1.Container) {
		c.LivenessProbe = &v1.Probe{ProbeHandler: v1.ProbeHandler{Exec: command("test -e /m/recovered")}, PeriodSeconds: 1, TimeoutSeconds: 30, FailureThreshold: 1}
	}
	c.Create(t, pod("hung", "echo waiting for a lock; "+cluster.Idle, hangs))
	c.Create(t, pod("stays", "[ -e /m/stays ] && exec sleep 99999; touch /m/stays; echo first try; exit 5", nil))
	c.Run(t, pod("fine", "echo nothing to see; sleep 99999", func(p *v1.Pod, _ *v1.Container) { p.Spec.TerminationGracePeriodSeconds = new(int64(1)) }))
	for name, hasFailed := range map[string]func(*v1.Pod) bool{"crash": restarted, "greedy": cluster.Failed, "hoarder": cluster.Failed, "hung": restarted, "stays": restarted} {
		c.Pods.Wait(t, name, "has failed", hasFailed)
	}
	remove(t, c, "crash", "greedy", "hoarder", "hung", "fine")
	c.Kill(t, cluster.Agent)

	ask := func() {
		for name, words := range map[string][]string{
			"crash":   {"exited with code 3"},
			"greedy":  {"ran out of memory", "limit is 32Mi", "had used up to 3", "the node had"},
			"hoarder": {"evicted for exceeding its own storage limit", `"cache"`, "of memory"},
			"hung":    {"failed liveness probe", "It used", "a load of"},
			"fine":    {"it has left the node", "was deleted"},
		} {
			if out, _ := cleat(t, c.Node, "explain", name); !holdsAll(out, append(words, "(Gone)", "StartContainer main")...) || name == "fine" && strings.Contains(out, "failed") {
				t.Errorf("explain %s lacks some of %q:\n%s", name, words, out)
			} else {
				t.Log("\n" + out)
			}
		}
		prints(t, c.Node, "logs crash --tail 2", 0, "20000\ncannot reach the database\n", "has been removed")
		prints(t, c.Node, "logs greedy", 0, "loading the index")
		prints(t, c.Node, "logs hoarder", 0, "filling the cache")
		prints(t, c.Node, "logs hung -p", 0, "waiting for a lock")
		prints(t, c.Node, "logs stays -p", 0, "first try")
		prints(t, c.Node, "logs fine", 3, "is not on the node")
		prints(t, c.Node, "pods --all", 0, "crash", "greedy", "it was evicted", "fine", "Gone", "stays", "Running")
		prints(t, c.Node, "explain --node --since 1h", 0, "cleat: started", "pod default/greedy: container main ran out of memory")
	}
	ask()
	prints(t, c.Node, "explain stays", 4, "exited with code 5", "last recorded", "no agent listens")
	prints(t, c.Node, "explain nobody", 4, "no agent listens", `no pod "nobody"`)
	prints(t, c.Node, "exec stays -- true", 4, "no agent listens")

	c.StartAgent(t)
	answers(t, c.Node, "stays", 0, "exited with code 5")
	ask()
	prints(t, c.Node, "exec crash -- true", 3, "is not on the node")
	c.Stop(t, cluster.Containerd)
	timelineHas := func(words ...string) {
		cluster.Eventually(t, fmt.Sprint("the timeline has ", words), func() bool {
			out, _ := cleat(t, c.Node, "explain", "--node", "--since", "1h")
			return holdsAll(out, words...)
		})
	}
	timelineHas("had been killed", "runtime: does not answer")
	c.Start(t, cluster.Containerd)
	timelineHas("runtime: answers")
	answers(t, c.Node, "stays", 0)
	t.Log(cleat(t, c.Node, "explain", "--node", "--since", "1h"))
	t.Log(cleat(t, c.Node, "replay", "--pod", "hung", cluster.RecordingDir))

	var before string
	cluster.Eventually(t, "the recording rests for a while", func() bool {
		before = listing(t, c.Path(cluster.RecordingDir))
		time.Sleep(2 * time.Second) // a window to watch, as in Throughout
		return listing(t, c.Path(cluster.RecordingDir)) == before
	})
	cluster.Throughout(t, 12*time.Second, "an idle node records nothing", func() bool { return listing(t, c.Path(cluster.RecordingDir)) == before })
	if t.Log(before); strings.Count(before, "-rw-------\n") != strings.Count(before, "\n") {
		t.Errorf("only root may read the recording:\n%s", before)
	}

	// Cleat's own fields must not keep the upstream kubelet from taking the file.
	c.Configure(t, "{cleat: {keepFailedLogs: false}}")
	c.RestartAgent(t)
	prints(t, c.Node, "logs crash", 3, "is not on the node")
	prints(t, c.Node, "explain greedy", 1, "ran out of memory")
	c.SwapAgent(t, cluster.Tool("kubelet"))
	c.Run(t, pod("under-upstream", cluster.Idle, nil))
}

// planted has a mark wherever a pod can hold a secret, and fails in each way that quotes one.
func planted(name string, edit func(*v1.Pod, *v1.Container)) *v1.Pod {
	const tell = `echo $LITERAL $FROM_SECRET $whole $(cat /secret/file /var/run/secrets/kubernetes.io/serviceaccount/token) | tee /dev/termination-log; exit 1`
	return pod(name, tell+" # MARK-script", func(p *v1.Pod, c *v1.Container) {
		secret := v1.LocalObjectReference{Name: "marks"}
		p.Labels, p.Annotations = map[string]string{"MARK-label-key": "MARK-label"}, map[string]string{"MARK-annotation-key": "MARK-annotation"}
		p.Spec.HostAliases = []v1.HostAlias{{IP: "192.0.2.99", Hostnames: []string{"mark-alias"}}}
		p.Spec.ImagePullSecrets, p.Spec.TerminationGracePeriodSeconds = []v1.LocalObjectReference{{Name: "pull"}}, new(int64(1))
		p.Spec.Volumes = append(p.Spec.Volumes, v1.Volume{Name: "secret", VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "marks"}}})
		c.VolumeMounts = append(c.VolumeMounts, v1.VolumeMount{Name: "secret", MountPath: "/secret"})
		c.Args, c.EnvFrom = []string{"--password=MARK-argument"}, []v1.EnvFromSource{{SecretRef: &v1.SecretEnvSource{LocalObjectReference: secret}}}
		c.Env = []v1.EnvVar{
			{Name: "LITERAL", Value: "MARK-literal"},
			{Name: "FROM_SECRET", ValueFrom: &v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: secret, Key: "variable"}}},
		}
		edit(p, c)
	})
}

func TestNoSecretIsRecordedOrBundled(t *testing.T) {
	c := cluster.Start(t, cluster.Options{
		Config: `{staticPodURL: "http://user:MARK-url@127.0.0.1:1/?key=MARK-query", staticPodURLHeader: {Authorization: [MARK-header]}}`,
	})
	c.Kubectl(t, "create", "secret", "generic", "marks", "--from-literal=variable=MARK-variable", "--from-literal=file=MARK-file", "--from-literal=whole=MARK-whole")
	c.Kubectl(t, "create", "secret", "docker-registry", "pull", "--docker-server=registry.k8s.io", "--docker-username=u", "--docker-password=MARK-pull")
	idle := func(c *v1.Container) (tell *v1.ExecAction) {
		tell, c.Command = &v1.ExecAction{Command: c.Command}, []string{"sh", "-c", cluster.Idle}
		return tell
	}
	get := &v1.HTTPGetAction{
		Path: "/MARK-path?token=MARK-token", Port: intstr.FromInt32(1), HTTPHeaders: []v1.HTTPHeader{{Name: "Authorization", Value: "MARK-probe-header"}},
	}
	probe := func(handler v1.ProbeHandler) *v1.Probe {
		return &v1.Probe{ProbeHandler: handler, PeriodSeconds: 1, TimeoutSeconds: 30, FailureThreshold: 1}
	}
	ways := map[string]func(*v1.Pod, *v1.Container){
		"exits": func(*v1.Pod, *v1.Container) {},
		"log-message": func(_ *v1.Pod, c *v1.Container) {
			c.TerminationMessagePolicy, c.TerminationMessagePath = "FallbackToLogsOnError", "/MARK-message-path"
		},
		"no-command": func(_ *v1.Pod, c *v1.Container) { c.Command = []string{"MARK-command-$(LITERAL)-$(FROM_SECRET)"} },
		"exec-probe": func(_ *v1.Pod, c *v1.Container) { c.LivenessProbe = probe(v1.ProbeHandler{Exec: idle(c)}) },
		"http-probe": func(_ *v1.Pod, c *v1.Container) { idle(c); c.LivenessProbe = probe(v1.ProbeHandler{HTTPGet: get}) },
		"exec-hooks": func(_ *v1.Pod, c *v1.Container) {
			hook := &v1.LifecycleHandler{Exec: idle(c)}
			c.Lifecycle = &v1.Lifecycle{PostStart: hook, PreStop: hook}
		},
		"http-hook": func(_ *v1.Pod, c *v1.Container) {
			idle(c)
			c.Lifecycle = &v1.Lifecycle{PostStart: &v1.LifecycleHandler{HTTPGet: get}}
		},
		"sub-path": func(_ *v1.Pod, c *v1.Container) { c.VolumeMounts[1].SubPathExpr = "file/$(LITERAL)/$(FROM_SECRET)" },
		"driver": func(p *v1.Pod, _ *v1.Container) {
			p.Spec.Volumes[1].VolumeSource = v1.VolumeSource{CSI: &v1.CSIVolumeSource{Driver: "absent", VolumeAttributes: map[string]string{"key": "MARK-attribute"}}}
		},
	}
	var names []string
	for name, edit := range ways {
		names = append(names, c.Create(t, planted(name, edit)).Name)
	}
	troubled := func() {
		for _, name := range names {
			cluster.Eventually(t, name+" has an incident", func() bool {
				out, _ := cleat(t, c.Node, "explain", name, "-o", "json")
				return strings.Contains(out, `"incidents"`)
			})
		}
	}
	troubled()
	c.RestartAgent(t) // which meets the failures before it has the Secrets
	troubled()
	remove(t, c, names...)

	bundle := func(name string, flags ...string) (all string) {
		path := filepath.Join(c.Dir, name+".tar.gz")
		prints(t, c.Node, fmt.Sprint("bundle --cpu 1 ", path, " ", strings.Join(flags, " ")), 0, "setup.json", "recording/", "cpu.pprof")
		prints(t, c.Node, "replay -q "+path, 0, "Differences: 0")
		return unpack(t, path)
	}
	all := bundle("plain")
	cluster.Must(t, filepath.WalkDir(c.Path(cluster.RecordingDir), func(path string, _ fs.DirEntry, err error) error {
		if filepath.Ext(path) == ".rec" {
			content, _ := os.ReadFile(path)
			all += string(content)
		}
		return err
	}))
	for _, mark := range []string{"MARK", "mark-alias", base64.StdEncoding.EncodeToString([]byte("MARK-f")), "eyJ", "PRIVATE KEY"} {
		if at := strings.Index(all, mark); at >= 0 {
			t.Errorf("%s got through: %q", mark, all[max(0, at-200):min(len(all), at+100)])
		}
	}
	if !holdsAll(all, "executable file not found", "connection refused", "staticPodURLHeader", "CONTENTS.txt") {
		t.Error("the bundle lacks the failures that would have quoted a mark")
	}
	if !strings.Contains(bundle("with-logs", "--with-logs"), "MARK-literal MARK-variable MARK-whole MARK-file") {
		t.Error("--with-logs has no logs")
	}
}

// unpack returns the names and the content of an archive's files.
func unpack(t *testing.T, path string) (all string) {
	t.Helper()
	file, err := os.Open(path)
	cluster.Must(t, err)
	defer file.Close()
	unpacked, err := gzip.NewReader(file)
	cluster.Must(t, err)
	archive := tar.NewReader(unpacked)
	for member, err := archive.Next(); err == nil; member, err = archive.Next() {
		var content io.Reader = archive
		if filepath.Ext(member.Name) == ".pprof" {
			content, err = gzip.NewReader(archive)
			cluster.Must(t, err)
		}
		text, err := io.ReadAll(content)
		cluster.Must(t, err)
		all += member.Name + "\n" + string(text)
	}
	return all
}
