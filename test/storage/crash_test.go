package storage

import (
	"strconv"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/test/cluster"
	"cleat/test/csidriver"
)

const database = "database"

// crashAt causes a call, and kills the agent just before or after the driver acts on it.
func (s scene) crashAt(t *testing.T, method string, acted bool, cause func()) {
	t.Helper()
	reached, killed := make(chan struct{}), make(chan struct{})
	defer close(killed)
	defer s.disks.SetHook(database, nil)
	reach := sync.OnceFunc(func() { close(reached) })
	s.disks.SetHook(database, func(call csidriver.Call, proceed func() error) error {
		if call.Method != method {
			return proceed()
		}
		if acted {
			_ = proceed()
		}
		reach()
		<-killed
		return status.Error(codes.Unavailable, "nobody hears this")
	})
	cause()
	select {
	case <-reached:
	case <-time.After(cluster.Patience):
		t.Fatalf("%s never came after: %s", method, s.disks.Story(database))
	}
	s.Kill(t, cluster.Agent)
}

// crashes has each of a StatefulSet's pods add a line to a file and count the lines. The driver checks the order of calls.
func (s scene) crashes(t *testing.T) {
	claim := csidriver.Volume(t, s.Cluster, database, s.disks.Source(database))
	pod := script("", "echo row >>/data/rows; wc -l </data/rows >/m/rows", withGroup)
	main := &pod.Spec.Containers[0]
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: "data", MountPath: "/data", SubPath: "tables"})
	pod.Spec.NodeName = ""
	labels := map[string]string{"app": database}
	_, err := s.Client.AppsV1().StatefulSets(metav1.NamespaceDefault).Create(t.Context(), &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: database},
		Spec: appsv1.StatefulSetSpec{
			Replicas: new(int32(0)), Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template:             v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: pod.Spec},
			VolumeClaimTemplates: []v1.PersistentVolumeClaim{{ObjectMeta: metav1.ObjectMeta{Name: "data"}, Spec: claim}},
		},
	}, metav1.CreateOptions{})
	cluster.Must(t, err)

	rows := 0
	scale := func(replicas string) { s.Kubectl(t, "scale", "statefulset", database, "--replicas="+replicas) }
	up, down := func() { scale("1") }, func() { scale("0") }
	restart := func() { s.Start(t, cluster.Agent) }
	wrote := func() {
		rows++
		s.WaitMarks(t, "rows", strconv.Itoa(rows))
	}
	cleared := func() {
		s.Pods.WaitGone(t, database+"-0")
		s.Pods.Forget(database + "-0")
		s.Nodes.Wait(t, s.Name, "no longer uses the volume", func(n *v1.Node) bool { return !s.disks.InUse(n, database) })
	}
	for _, steps := range [][2]string{{"NodeStageVolume", "NodeUnstageVolume"}, {"NodePublishVolume", "NodeUnpublishVolume"}} {
		for _, acted := range []bool{false, true} {
			t.Logf("crashing at %s, where the driver has acted: %t", steps, acted)
			s.crashAt(t, steps[0], acted, up)
			restart()
			wrote()
			if upstream() && steps[1] == "NodeUnstageVolume" { // it forgets what is staged for no pod
				down()
			} else {
				s.crashAt(t, steps[1], acted, down)
				restart()
			}
			cleared()
		}
	}

	t.Log("a running pod is left alone")
	up()
	wrote()
	running := s.Pods.Wait(t, database+"-0", "is ready", cluster.Ready)
	listed := s.Nodes.Wait(t, s.Name, "uses the volume", func(n *v1.Node) bool { return s.disks.InUse(n, database) })
	s.RestartAgent(t)
	s.Pods.AlwaysSince(t, running, "keeps its container", func(p *v1.Pod) bool { return cluster.ID(p) == cluster.ID(running) })
	s.Nodes.AlwaysSince(t, listed, "keeps the volume in use", func(n *v1.Node) bool { return s.disks.InUse(n, database) })

	t.Log("a reboot takes the mounts and the processes")
	s.Kill(t, cluster.Agent)
	for _, id := range append(s.Live(t, database+"-0"), s.LiveSandboxes(t, database+"-0")...) {
		s.KillTask(t, id)
	}
	s.Exec(t, "sh", "-ec", "findmnt -rno TARGET | grep -E '^/var/lib/kubelet/(pods|plugins)/' | sort -r | xargs -n1 umount")
	restart()
	wrote()

	t.Log("the pod is deleted by force while the agent is down")
	s.Kill(t, cluster.Agent)
	down()
	s.Kubectl(t, "delete", "pod", database+"-0", "--force")
	restart()
	cleared()
	if kept := s.Exec(t, "grep", "-c", "row", s.disks.Data(database)+"/tables/rows"); kept != strconv.Itoa(rows) {
		t.Errorf("%s rows of %d are left", kept, rows)
	}
}
