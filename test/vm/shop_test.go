package vm

import (
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/test/cluster"
	"cleat/test/offline"
)

// TestShop takes a shop through three blows with neither an API server nor a registry. The machine has no service proxy
// and no DNS of its own.
func TestShop(t *testing.T) {
	n := bootNode(t, "systemd", nil)
	n.Run(t, `mkdir -p /srv/shop; echo `+offline.Stock+` >/srv/shop/stock
		echo br_netfilter >/etc/modules-load.d/bridge.conf; modprobe br_netfilter
		sed -i 's|^ExecStart=.*|& --offline-recovery --cluster-domain cluster.local --eviction-hard nodefs.available<500Mi|' /etc/systemd/system/cleat.service
		sed -i '/WatchdogSec/d' /etc/systemd/system/cleat.service
		systemctl enable --quiet --now cleat.service`)
	n.c.Nodes.Wait(t, n.c.Name, "is Ready", cluster.NodeReady)
	shop := offline.OpenShop(t, n.c, "/srv/shop", cluster.Busybox)
	shows := func(what, command, want string) {
		t.Helper()
		var got string
		defer func() {
			if t.Failed() {
				t.Log(got, n.Run(t, "/payload/bin/cleat pods 2>&1 || :"))
			}
		}()
		cluster.Eventually(t, what, func() bool { got = n.Run(t, "{ "+command+"; } 2>/dev/null || :"); return strings.Contains(got, want) })
	}
	sells := func(order string) {
		t.Helper()
		n.Run(t, "echo "+order+" >/run/marks/order")
		defer func(began time.Time) { t.Logf("%s: a sale after %v", order, time.Since(began).Round(time.Second)) }(time.Now())
		shows("the till reaches its database after "+order, "sleep 2; cat /run/marks/sale", offline.Sale(order))
	}
	shows("every pod would come back", "/payload/bin/cleat check --offline", "3 pods would come back")
	n.c.Kill(t, cluster.APIServer)
	n.c.Kill(t, cluster.Registry)

	boot := n.WaitBoot(t, "")
	n.Run(t, "systemctl reboot")
	boot = n.WaitBoot(t, boot)
	sells("reboot")
	shows("the shutdown had stopped the pods", "journalctl -b -1 -u cleat | grep -c 'Pod is Failed.*reason=Terminated'", "3")

	n.Run(t, "systemd-run -q --no-block sh -c 'sleep 1; echo b >/proc/sysrq-trigger'") // nothing is stopped, or written out
	n.WaitBoot(t, boot)
	sells("power-cut")

	n.Run(t, "fallocate -l $(($(stat -fc '%a * %S' /) - 1000000)) /filler; cat /dev/zero >/filler2 2>/dev/null || :")
	shows("the full disk has evicted the shop", "sleep 2; /payload/bin/cleat pods | grep -c ' Evicted '", "3")
	n.Run(t, "rm /filler /filler2")
	sells("full-disk")

	shows("the monitor is back too", "/payload/bin/cleat pods | grep -c 1/1", "3")
	const running = "/payload/bin/ctr -n k8s.io tasks ls | sort"
	before := n.Run(t, running)
	n.c.Start(t, cluster.APIServer)
	for _, pod := range shop.Lasting() {
		n.c.Pods.Wait(t, pod, "reports its three restarts", func(p *v1.Pod) bool { return cluster.Ready(p) && cluster.Main(p).RestartCount == 3 })
		n.c.Pods.Always(t, pod, "has not ended", func(p *v1.Pod) bool { return !cluster.Ended(p) })
	}
	for _, reason := range []string{"Terminated", "Evicted", "RestartedOffline"} {
		n.c.WaitEvent(t, shop.Till, reason)
	}
	sells("reconnection")
	if after := n.Run(t, running); after != before {
		t.Errorf("this ran offline:\n%s\nand this runs now:\n%s", before, after)
	}
	n.expect(t, map[string]string{"cat /run/marks/report": "ran"})
}
