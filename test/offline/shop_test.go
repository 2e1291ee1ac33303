package offline

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	. "cleat/test/cluster"
	"cleat/test/csidriver"
)

// scene is the shop on a node with the real kube-proxy and CoreDNS.
type scene struct {
	*Cluster
	Shop
}

// cleat returns all that a command prints, and then its exit code.
func (s scene) cleat(t *testing.T, args ...string) string {
	t.Helper()
	return s.Exec(t, append([]string{"sh", "-c", `"$@" 2>&1; echo "[$?]"`, "sh", Cleat()}, args...)...)
}

func says(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			t.Errorf("%q is not in:\n%s", want, text)
		}
	}
}

func (s scene) sells(t *testing.T, order string) {
	t.Helper()
	s.Exec(t, "sh", "-c", "echo "+order+" >/run/marks/order")
	s.WaitMarks(t, "sale", Sale(order))
}

func (s scene) rules(t *testing.T) string { return s.Exec(t, "nft", "list", "ruleset") }

func (s scene) tillImage(t *testing.T, edition string) string {
	return s.AddImage(t, "shop/till:latest", Image{Files: fstest.MapFS{"edition": {Data: []byte(edition)}}})
}

func TestShop(t *testing.T) {
	c := Start(t, Options{Services: true, Flags: []string{"--offline-recovery"}})
	c.Exec(t, "sh", "-c", "mkdir /run/shop && echo "+Stock+" >/run/shop/stock")
	s := scene{Cluster: c}
	s.Shop = OpenShop(t, c, "/run/shop", s.tillImage(t, "first"))
	s.sells(t, "online")

	// Another pod moves the till's tag on the node.
	c.Run(t, Pod("newer", Idle, HostNetwork, func(p *v1.Pod) {
		p.Spec.Containers[0].Image, p.Spec.Containers[0].ImagePullPolicy = s.tillImage(t, "second"), v1.PullAlways
	}))
	c.Apply(t, "{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {key: hunter2}}")
	for name, attaches := range map[string]bool{"free": false, "attached": true} {
		source := csidriver.StartFolders(t, c, name+".test", storagev1.CSIDriverSpec{AttachRequired: &attaches}).Source(name)
		source.CSI.NodeStageSecretRef = &v1.SecretReference{Namespace: "default", Name: "login"}
		c.Run(t, Pod(name, "echo ran >>/data/runs; cp /data/runs /m/"+name+"; "+Idle, HostNetwork, WithVolume("data", csidriver.Claim(t, c, name, source))))
	}
	c.Run(t, Pod("once", Idle, HostNetwork, Never))
	all := append(s.Lasting(), "newer", "free", "attached", "once")

	t.Run("check names the pods that would not come back", func(t *testing.T) {
		var report string
		Eventually(t, "the other pods are on disk", func() bool {
			report = s.cleat(t, "check", "--offline")
			return strings.Contains(report, "5 pods would come back")
		})
		says(t, report, "default/attached would not come back: volume data would not be mounted: its CSI driver attaches it",
			"default/once would not come back: its restartPolicy is Never", "no controller would replace them: default/free, default/newer\n", "[1]")
		if strings.Contains(s.rules(t), "cleat") || strings.Contains(report, "plugin") {
			t.Errorf("the node routes while online, or does not know its network plugins:\n%s", report)
		}
	})

	t.Run("pods says what it waits for, and a mounted volume serves on", func(t *testing.T) {
		Eventually(t, "the running pods are on disk", func() bool { return strings.Count(kept(c.Node), `"phase":"Running"`) == len(all) })
		c.Signal(t, APIServer, syscall.SIGSTOP)
		c.Kill(t, Agent)
		c.StartAgent(t)
		var listing string
		Eventually(t, "the agent has started", func() bool { listing = s.cleat(t, "pods"); return strings.Contains(listing, "If it has not in") })
		says(t, listing, "Waiting for the API server", "default/"+s.Till, "[0]")
		if strings.Contains(listing, "No pods") {
			t.Error(listing)
		}
		c.KillTask(t, c.Live(t, "attached")[0])
		c.WaitMarks(t, "attached", "ran ran")
	})

	for _, program := range []string{Agent, APIServer, Registry, "proxy", "dns"} {
		c.Kill(t, program)
	}
	powerCut(t, c.Node, all...)
	c.Exec(t, "nft", "flush", "ruleset")
	c.Start(t, "proxy")
	c.Start(t, "dns")
	c.StartAgent(t)

	t.Run("the shop sells after a power cut", func(t *testing.T) {
		s.sells(t, "offline")
		c.WaitMarks(t, "monitor", "up up")
		c.WaitMarks(t, "free", "ran ran")
		if rules := s.rules(t); strings.Contains(rules, "KUBE-SVC") || !strings.Contains(rules, "table inet cleat") {
			t.Errorf("kube-proxy was to have no rules, and the node its own:\n%s", rules)
		}
		Eventually(t, "the attached volume is refused", func() bool {
			return strings.Contains(s.cleat(t, "explain", "attached"), "is not mounted until the API server answers")
		})
	})

	t.Run("exec", func(t *testing.T) {
		says(t, s.cleat(t, "exec", s.Till, "--", "sh", "-c", "cat /edition; echo more >&2; exit 7"), "first", "more", "[7]")
		says(t, s.cleat(t, "exec", s.Database, "main", "--", "wget", "-qO-", "http://db/stock"), Stock+"\n[0]") // itself, by its Service
		says(t, s.cleat(t, "exec", s.Till, "--", "nslookup", "nowhere.default.svc.cluster.local"), "NXDOMAIN")
		says(t, s.cleat(t, "exec", s.Till, "--", "timeout", "20", "wget", "http://kubernetes:443"), "Connection refused") // it has no pod here
		says(t, s.cleat(t, "exec", "attached", "--", "true"), "container not found", "[1]")
		says(t, s.cleat(t, "exec", s.Till, "true"), "[2]")
		if out, err := c.Try(strings.NewReader("a b\n$c"), Cleat(), "exec", "-i", s.Till, "--", "cat"); err != nil || out != "a b\n$c" {
			t.Errorf("standard input came back as %q: %v", out, err)
		}
		says(t, c.Exec(t, "python3", "-c", "import pty, sys; pty.spawn(sys.argv[1:])", Cleat(), "exec", "-it", s.Till, "--", "tty"), "/dev/pts/")
	})

	t.Run("restart", func(t *testing.T) {
		says(t, s.cleat(t, "restart", s.Monitor), "Restarted container main", "[0]")
		c.WaitMarks(t, "monitor", "up up up")
		says(t, s.cleat(t, "restart", s.Report), "is not running", "[1]")
		says(t, s.cleat(t, "restart", s.Till, "printer"), "has no container", "[3]")
	})

	t.Run("the next agent goes on, and a pod that moves is found", func(t *testing.T) {
		c.Stop(t, Agent)
		c.KillTask(t, c.LiveSandboxes(t, s.Database)[0])
		c.StartAgent(t)
		Eventually(t, "the database has a third sandbox", func() bool {
			return regexp.MustCompile(`db-0 +1/1 +Running +2 `).MatchString(s.cleat(t, "pods"))
		})
		s.sells(t, "moved")
	})

	t.Run("the cluster takes over without a restart", func(t *testing.T) {
		live := func() (ids []string) {
			for _, pod := range s.Lasting() {
				ids = append(ids, c.Live(t, pod)...)
			}
			return ids
		}
		before := live()
		c.Start(t, APIServer)
		s.sells(t, "back")
		c.WaitMarks(t, "attached", "ran ran ran")
		c.Pods.Wait(t, s.Monitor, "reports its restarts", func(p *v1.Pod) bool { return Ready(p) && Main(p).RestartCount == 2 })
		says(t, c.WaitEvent(t, s.Till, "Failed").Message, "pull")       // by the agent before this one
		for _, program := range []string{"proxy", "dns", Controllers} { // their own back-offs would take a minute
			c.Kill(t, program)
			c.Start(t, program)
		}
		Eventually(t, "the node's own rules are gone", func() bool { return !strings.Contains(s.rules(t), "cleat") })
		s.sells(t, "handed-over")
		if after := live(); !slices.Equal(before, after) || c.Marks("report") != "ran" {
			t.Errorf("%v ran offline and %v run now. The Job's marks are %q", before, after, c.Marks("report"))
		}
		Eventually(t, "no warning is left on disk", func() bool {
			left, _ := os.ReadDir(c.Path("/var/lib/kubelet/cleat/offline/events"))
			return len(left) == 0
		})
	})
}

// A pod that is evicted loses its containers, so nothing in the runtime keeps its image from being collected.
func TestFullDisk(t *testing.T) {
	c := Start(t, Options{
		Disk: 512 << 20, Flags: []string{"--offline-recovery"}, Config: "{evictionPressureTransitionPeriod: 1s, imageMinimumGCAge: 1ms}",
	})
	c.Exec(t, "sh", "-c", "mkdir /run/shop && echo "+Stock+" >/run/shop/stock")
	s := scene{Cluster: c}
	s.Shop = OpenShop(t, c, "/run/shop", s.tillImage(t, "first"))
	c.Run(t, Pod("bare", Idle, HostNetwork))
	Eventually(t, "the pods are on disk", func() bool { return strings.Contains(s.cleat(t, "check", "--offline"), "4 pods would come back") })
	c.Kill(t, APIServer)
	c.Kill(t, Registry)

	const fill = "fallocate -l $(($(stat -fc '%a * %S' /var/log) - 50000000)) /var/log/filler"
	c.Exec(t, "sh", "-c", fill)
	Eventually(t, "all are evicted", func() bool { return strings.Count(s.cleat(t, "pods"), " Evicted ") == 4 })
	Eventually(t, "the till waits for room", func() bool { return strings.Contains(s.cleat(t, "explain", s.Till), "DiskPressure") })
	c.Exec(t, "sh", "-c", "cat /dev/zero >>/var/log/filler || :")
	c.Kill(t, Agent) // this one knows the pods only from the disk when it collects images
	c.StartAgent(t)
	Eventually(t, "the next agent has evicted them too", func() bool { return strings.Count(s.cleat(t, "pods"), " Evicted ") == 4 })
	c.Exec(t, "rm", "/var/log/filler")
	s.sells(t, "with-room")

	c.Start(t, APIServer)
	c.Pods.Wait(t, "bare", "has been evicted for good", func(p *v1.Pod) bool { return p.Status.Reason == "Evicted" })
	c.WaitEvent(t, s.Till, "RestartedOffline")
	for _, pod := range s.Lasting() {
		c.Pods.Wait(t, pod, "reports a restart", func(p *v1.Pod) bool { return Ready(p) && Main(p).RestartCount > 0 })
		c.Pods.Always(t, pod, "has not ended", func(p *v1.Pod) bool { return !Ended(p) })
	}

	t.Run("online, an eviction is the controller's to mend", func(t *testing.T) {
		c.Exec(t, "sh", "-c", fill)
		c.Pods.Wait(t, s.Till, "has been evicted", func(p *v1.Pod) bool { return Failed(p) && p.Status.Reason == "Evicted" })
	})
}
