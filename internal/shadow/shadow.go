// Package shadow watches a node that another agent runs, and has package judge compare each pod with what cleat would
// have made of it. It only reads: see readonly.go.
package shadow

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
	"cleat/internal/host/cgroup"
	"cleat/internal/host/machine"
	"cleat/internal/kube"
	"cleat/internal/node"
	"cleat/internal/pod/admit"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/ledger"
	"cleat/internal/pod/plan"
	"cleat/internal/runtime/cri"
	"cleat/internal/runtime/launch"
	"cleat/internal/shadow/judge"
	"cleat/internal/staticpod"
)

// Options are the agent's own settings, and where to report.
type Options struct {
	NodeName       string
	API            *rest.Config
	Runtime, Image grpc.ClientConnInterface

	Machine      *machine.Info
	Host         admit.Host
	UserIDs      ledger.UserIDPool
	Launch       launch.Settings
	Static       staticpod.Options
	Cgroups      cgroup.Options
	CgroupDriver string
	MaxBackOff   time.Duration

	// Patience is how long upstream may take over what needs no time, and Resync how long to bring files up to date.
	Patience, Resync time.Duration
	// Found hears of each new entry of the report, one at a time. It returns where it has saved the recording, if it has.
	Found func(entry judge.Entry, difference judge.Difference) (recording string)
}

// Shadow is one comparison.
type Shadow struct {
	Options
	runtime runtimeapi.RuntimeServiceClient
	images  runtimeapi.ImageServiceClient
	client  *kube.Client
	objects *kube.Objects
	cgroups *cgroup.Preview
	ledger  *ledger.Ledger
	launch  *launch.Launcher
	health  atomic.Pointer[cri.Health]
	node    atomic.Pointer[v1.Node]
	// roomFreed is when a pod that ran last let go of its room, in Unix nanoseconds.
	roomFreed atomic.Int64
	// turns bounds the pods that ask the runtime at once.
	turns   chan struct{}
	running sync.WaitGroup

	subjects sync.Map // of types.UID to *subject
	sources  sources

	mu     sync.Mutex
	report *judge.Report
}

// New fails if the runtime or the API server does not answer.
func New(ctx context.Context, options Options) (s *Shadow, err error) {
	s = &Shadow{
		Options: options, turns: make(chan struct{}, 4), report: judge.NewReport(options.NodeName, time.Now()),
		runtime: runtimeapi.NewRuntimeServiceClient(readingConn{options.Runtime}), images: runtimeapi.NewImageServiceClient(readingConn{options.Image}),
	}
	s.API, s.Runtime, s.Image = nil, nil, nil // only the reading halves stay
	if s.client, err = readingClient(options.API); err != nil {
		return nil, err
	}
	s.objects = kube.NewObjects(s.client)
	s.ledger = ledger.New(ledger.Options{Wake: s.wake, UserIDs: options.UserIDs, Refresh: func(done func()) {
		s.running.Go(func() {
			_ = s.readNode(ctx) // The watch's copy stands.
			done()
		})
	}})
	driver, err := cri.CgroupDriver(ctx, s.runtime, options.CgroupDriver)
	if err == nil {
		err = s.askRuntime(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("the container runtime does not answer: %s", cri.Describe(err))
	}
	if s.cgroups, err = cgroup.NewPreview(options.Cgroups, options.Machine, driver); err != nil {
		return nil, err
	}
	s.launch = launch.New(launch.Options{
		Settings: options.Launch, Objects: s.objects, Recorder: untold{}, Capacity: options.Machine.Capacity, SwapBytes: options.Machine.SwapBytes,
		Allocatable:   func() v1.ResourceList { return s.node.Load().Status.Allocatable },
		HostIPs:       func() []string { return node.HostIPsOf(s.node.Load()) },
		CgroupParent:  s.cgroups.Parent,
		RuntimeStatus: func() *runtimeapi.StatusResponse { return s.health.Load().Status },
	})
	if err := s.readNode(ctx); err != nil {
		return nil, fmt.Errorf("reading Node %s: %w", options.NodeName, err)
	}
	s.judgeNode()
	return s, nil
}

// listPeriod is how soon a change shows that no status tells of. Without events, it is all that an idle shadow does.
const listPeriod = 10 * time.Second

// Run compares until the context ends.
func (s *Shadow) Run(ctx context.Context) {
	defer s.running.Wait()
	s.running.Go(func() {
		kube.Follow(ctx, s.client, kube.Selection{Resource: "nodes", Name: s.NodeName}, kube.Handler[*v1.Node]{
			Listed: func(nodes []*v1.Node) {
				for _, node := range nodes {
					s.setNode(node)
				}
			},
			Changed: s.setNode, Deleted: func(*v1.Node) {},
		})
	})
	s.running.Go(func() { s.followPods(ctx) })
	for sched.Sleep(ctx, min(listPeriod, s.Patience)) {
		if err := s.survey(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("The container runtime does not answer", "error", cri.Describe(err))
		}
	}
}

func (s *Shadow) askRuntime(ctx context.Context) (err error) {
	var health cri.Health
	if health.Version, err = s.runtime.Version(ctx, &runtimeapi.VersionRequest{}); err != nil {
		return err
	}
	if health.Status, err = s.runtime.Status(ctx, &runtimeapi.StatusRequest{}); err == nil {
		s.health.Store(&health)
	}
	return err
}

func (s *Shadow) readNode(ctx context.Context) error {
	var node v1.Node
	err := s.client.Core().Get().Resource("nodes").Name(s.NodeName).Do(ctx).Into(&node)
	if err == nil {
		s.setNode(&node)
	}
	return err
}

// setNode takes pressure and devices from what upstream has reported.
func (s *Shadow) setNode(node *v1.Node) {
	s.node.Store(node)
	info := admit.NodeInfo{Object: node, Runtime: s.health.Load().Status, Host: s.Host}
	for _, c := range node.Status.Conditions {
		if c.Status == v1.ConditionTrue && explain.IsPressure(c.Type) {
			info.Pressure = append(info.Pressure, c.Type)
		}
	}
	s.ledger.SetNode(info)
}

// judgeNode compares the room that the scheduler would be told of.
func (s *Shadow) judgeNode() {
	for _, name := range slices.Sorted(maps.Keys(s.Machine.Allocatable)) {
		if theirs, ours := s.node.Load().Status.Allocatable[name], s.Machine.Allocatable[name]; !ours.Equal(theirs) {
			s.found("", judge.Difference{Mismatch: judge.Mismatch{
				Area: judge.Status, Field: "allocatable." + string(name), Upstream: theirs.String(), Cleat: ours.String(),
			}})
		}
	}
}

func (s *Shadow) planningFacts() plan.NodeState {
	health := s.health.Load()
	return plan.NodeState{
		RuntimeName: health.Version.GetRuntimeName(), IPs: node.HostIPsOf(s.node.Load()), NetworkError: health.NetworkError(),
		RecursiveReadOnly: health.HasRecursiveReadOnly(), MaxBackOff: s.MaxBackOff,
	}
}

func (s *Shadow) subject(uid types.UID) *subject {
	found, _ := s.subjects.Load(uid)
	each, _ := found.(*subject)
	return each
}

func (s *Shadow) each(yield func(*subject) bool) {
	s.subjects.Range(func(_, each any) bool { return yield(each.(*subject)) })
}

func (s *Shadow) wake(uid types.UID) {
	if each := s.subject(uid); each != nil {
		each.wake()
	}
}

func (s *Shadow) found(pod string, difference judge.Difference) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if entry := s.report.Add(pod, difference); entry != nil {
		entry.Recording = s.Found(*entry, difference)
	}
}

func (s *Shadow) count(change func(*judge.Report)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(s.report)
}

// Report is what the comparison has come to so far. It lacks the costs.
func (s *Shadow) Report() judge.Report {
	var wouldRestart []string
	pending := map[judge.Gap]int{}
	for each := range s.each {
		if latest := each.latest.Load(); latest != nil {
			if latest.Restarts {
				wouldRestart = append(wouldRestart, each.name)
			}
			for _, area := range latest.Doubts {
				pending[judge.GapPending(area)]++
			}
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	report := s.report.Concluded(time.Now(), wouldRestart)
	maps.Copy(report.NotJudged, pending)
	return report
}
