package agent

import (
	"context"
	"log/slog"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/config"
	"cleat/internal/evict/pressure"
	"cleat/internal/host/hostfacts"
	"cleat/internal/host/userns"
	"cleat/internal/node"
	"cleat/internal/pod/admit"
	"cleat/internal/pod/ledger"
	"cleat/internal/pod/plan"
	"cleat/internal/runtime/cri"
)

// facts is what admission and planning know of the node. Its sources change it through agent.learn.
type facts struct {
	mu          sync.Mutex // keeps the ledger from getting two updates out of order
	admission   admit.NodeInfo
	health      cri.Health // the latest answer, never an error
	diskIsShort bool

	// These are read on every pod's path, without the lock.
	planning      atomic.Pointer[plan.NodeState]
	runtimeStatus atomic.Pointer[runtimeapi.StatusResponse]
	lacksCDI      atomic.Bool
}

// learn changes the facts, and passes them on to the ledger and, if they bear on plans, to every worker.
func (a *agent) learn(change func(*facts)) {
	f := &a.facts
	f.mu.Lock()
	defer f.mu.Unlock()
	change(f)
	f.admission.Object, f.admission.Runtime = a.node.Current(), f.health.Status
	f.runtimeStatus.Store(f.health.Status)
	f.lacksCDI.Store(f.health.LacksCDI())
	admission := f.admission
	admission.Pressure = a.node.Pressure()
	a.ledger.SetNode(admission)

	planning := &plan.NodeState{
		RuntimeName: f.health.Version.GetRuntimeName(), IPs: a.node.HostIPs(), NetworkError: f.health.NetworkError(),
		DiskIsShort: f.diskIsShort, OfflineRecovery: a.offline != nil,
		MaxBackOff:        a.cfg.CrashLoopBackOff.MaxContainerRestartPeriod.Duration,
		RecursiveReadOnly: f.health.HasRecursiveReadOnly(),
	}
	if !reflect.DeepEqual(f.planning.Swap(planning), planning) {
		a.pods.WakeAll()
	}
}

func (a *agent) learnNode() { a.learn(func(*facts) { a.noteConditions(a.node.Current()) }) }

func (a *agent) learnRuntime(health cri.Health) {
	a.noteRuntime(health)
	a.node.SetRuntime(health)
	if health.Err == nil {
		a.learn(func(f *facts) { f.health = health })
	}
}

func (a *agent) learnPressure(now pressure.Pressure) {
	a.node.SetPressure(now.Conditions)
	a.learn(func(f *facts) { f.diskIsShort = now.DiskIsShort })
}

// UserIDPool reads which user IDs the node has for pods.
func UserIDPool(cfg *config.Config) (ledger.UserIDPool, error) {
	pool, err := userns.Pool("/etc/subuid")
	perPod := uint32(1 << 16)
	if given := cfg.UserNamespaces; given != nil && given.IDsPerPod != nil {
		perPod = uint32(*given.IDsPerPod)
	}
	return ledger.UserIDPool{First: pool.First, PerPod: perPod, Ranges: pool.Length / perPod}, err
}

func (a *agent) openLedger() error {
	userIDs, err := UserIDPool(a.cfg)
	if err != nil {
		return err
	}
	a.facts.admission.Host = hostfacts.Read(HostFactsOptions(a.cfg))
	a.ledger = ledger.New(ledger.Options{
		Wake:     a.pods.Wake,
		CPUs:     int(a.machine.Capacity.Cpu().Value()),
		UserIDs:  userIDs,
		Rejected: func(pod *v1.Pod, short v1.ResourceName) { a.hardware.Rejected(pod, short) },
		Refresh: func(done func()) {
			a.background(func(ctx context.Context) {
				if err := a.api.refreshNode(ctx); err != nil {
					slog.Warn("Judging a pod by the Node as last seen", "error", err)
				}
				a.learnNode()
				done()
			})
		},
	})
	return nil
}

func (a *agent) startNode() error {
	changed := make(chan struct{}, 1)
	a.node = node.New(a.ctx, nodeOptions(a.cfg), node.Parts{
		Capacity: a.machine.Capacity, Allocatable: a.machine.Allocatable, System: a.machine.System, BootTime: a.machine.BootTime,
		SetPodCIDRs: func(ctx context.Context, cidrs []string) error {
			_, err := a.runtime.UpdateRuntimeConfig(ctx, &runtimeapi.UpdateRuntimeConfigRequest{
				RuntimeConfig: &runtimeapi.RuntimeConfig{NetworkConfig: &runtimeapi.NetworkConfig{PodCidr: strings.Join(cidrs, ",")}},
			})
			return err
		},
		OnChange: func() {
			select {
			case changed <- struct{}{}:
			default:
			}
		},
	})
	a.learnNode()
	a.background(a.node.Run)
	a.background(func(ctx context.Context) {
		for {
			select {
			case <-ctx.Done():
				return
			case <-changed:
				a.learnNode()
			}
		}
	})
	return nil
}

func (a *agent) reportNode() error {
	a.reporter = node.NewReporter(a.node, reporterOptions(a.cfg), node.ReporterParts{
		Client: a.client, Recorder: a.api.events,
		ListImages: func(ctx context.Context) ([]*runtimeapi.Image, error) {
			reply, err := a.imageAPI.ListImages(ctx, &runtimeapi.ListImagesRequest{})
			return reply.GetImages(), err
		},
	})
	a.background(a.reporter.Run)
	return nil
}
