package agent

import (
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"cleat/internal/base/paths"
	"cleat/internal/config"
	"cleat/internal/node"
	"cleat/internal/pod/ledger"
)

func TestOnlyAWedgedAgentIsUnhealthy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newAgent(t.Context(), config.Default("node", paths.Layout{Root: t.TempDir()}))
		a.ledger = ledger.New(ledger.Options{})
		a.node = node.New(t.Context(), node.Options{NodeIPs: []netip.Addr{netip.MustParseAddr("127.0.0.1")}}, node.Parts{})
		steps, release := 0, make(chan struct{})
		wake := a.scheduler.Drive(func() (time.Time, bool) {
			if steps++; steps == 2 {
				<-release
			}
			return time.Time{}, false
		})
		after := func(d time.Duration) error {
			time.Sleep(d)
			return a.health()
		}

		wake()
		if err := after(time.Hour); err != nil || steps != 1 {
			t.Errorf("idle: %v, after %d steps", err, steps)
		}
		wake()
		if err := after(50 * time.Second); err != nil {
			t.Errorf("slow: %v", err)
		}
		if err := after(20 * time.Second); err == nil || !strings.Contains(err.Error(), "TestOnlyAWedgedAgent") {
			t.Errorf("wedged: %v", err)
		}
		close(release)
		if err := after(time.Second); err != nil {
			t.Errorf("recovered: %v", err)
		}
	})
}
