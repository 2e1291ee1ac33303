package sim

import (
	"encoding/json"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/admit"
	"cleat/internal/pod/fleet"
	"cleat/internal/pod/ledger"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/worker"
	"cleat/internal/runtime/cri"
	"cleat/test/sim/apiserver"
	"cleat/test/sim/loop"
)

const runtimeName = "model"

var nodeIPs = []string{"192.0.2.1"}

// agent is one run of the agent. It stands in for the parts that have goroutines and a clock of their own:
// the two watches and the source of manifests.
type agent struct {
	*loop.Process
	w      *world
	index  *fleet.Index
	ledger *ledger.Ledger
	fleet  *fleet.Fleet
	meter  *meter // nil until the evictor starts

	storage *agentStorage

	podStream, runtimeStream *stream               // nil while not connected
	toKeep                   map[types.UID]*v1.Pod // for offline recovery; nil for one that has gone
	listed                   bool                  // the API server has listed the pods
	recalled                 []*v1.Pod
	diskIsShort              bool
	reading                  bool // the manifests have been read once
	shuttingDown             bool
	pressure                 []v1.NodeConditionType

	books
	deviceLinks
	attempts map[errand]*attempts
	held     map[types.UID]func(podspec.Dependency) // pods whose API objects are watched
	tracked  map[string]bool                        // instances whose logs are rotated
}

// stream is one connection. What was on its way when the connection broke is lost.
type stream struct{ busyUntil time.Duration }

func (w *world) startAgent() {
	if w.agent != nil || w.rebooting {
		return
	}
	w.note("agent", "starts")
	a := &agent{
		Process: w.NewProcess(), w: w, index: fleet.NewIndex(),
		books: w.openBooks(), attempts: map[errand]*attempts{},
		held: map[types.UID]func(podspec.Dependency){}, tracked: map[string]bool{}, toKeep: map[types.UID]*v1.Pod{},
	}
	w.agent, w.agentStarted = a, w.Elapsed()
	w.expireGrounds()
	a.ledger = ledger.New(ledger.Options{Wake: func(uid types.UID) {
		a.grantChanged(uid)
		a.index.Wake(uid)
	}})
	w.nodeChanged()
	a.startHardware()
	node := nodePorts{a}
	env := &worker.Env{
		Context: a.Context, Scheduler: a.Process, Node: w.planningFacts, Runtime: &runtimeLink{agent: a}, API: apiLink{a},
		Events: node, Ledger: ledgerPort{a}, Records: node, Objects: objectsPort{a}, Volumes: volumesPort{node}, Hardware: hardwarePort{a.hardware, a},
		Cgroups: node, Images: node, Launcher: node, Prober: node, Logs: logsPort{a},
	}
	if w.Recordings != nil {
		env.Recorder = w.newRecorder()
	}
	a.openStorage(env)
	a.pace(env)
	if w.recovery.enabled {
		a.index.Observe(a.sawView)
	}
	a.fleet = fleet.New(env, a.index, a.ledger, fleet.Past{
		Records: w.loadRecords(), UserIDs: func(types.UID) *podspec.IDRange { return nil }, Spared: func(types.UID) bool { return false },
		Admitted: func(*v1.Pod) *v1.Pod { return nil },
	})
	var traces []fleet.Trace
	for _, uid := range slices.Sorted(maps.Keys(w.holdings)) {
		if held := w.holdings[uid]; !held.empty() {
			traces = append(traces, fleet.Trace{UID: uid})
		}
	}
	for _, uid := range a.hardware.Holders() {
		traces = append(traces, fleet.Trace{UID: uid})
	}
	a.fleet.Found(traces)
	a.Go(a.watchRuntime)
}

func (w *world) loadRecords() (records map[string]plan.Record) {
	text, err := json.Marshal(w.records)
	if err == nil {
		err = json.Unmarshal(text, &records)
	}
	if err != nil {
		w.broke(NoPanic, "the records do not survive the disk: %v", err)
	}
	return records
}

func (w *world) planningFacts() plan.NodeState {
	node := plan.NodeState{RuntimeName: runtimeName, IPs: nodeIPs, MaxBackOff: longestCrashWait, OfflineRecovery: w.recovery.enabled}
	node.DiskIsShort = w.agent != nil && w.agent.diskIsShort
	if w.holds(networkDown) {
		node.NetworkError = "no plugin"
	}
	return node
}

func (w *world) nodeChanged() {
	a := w.agent
	if a == nil {
		return
	}
	node := admit.NodeInfo{
		Object:       &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName}, Status: v1.NodeStatus{Allocatable: w.allocatable.list()}},
		ShuttingDown: a.shuttingDown, Pressure: a.pressure,
	}
	a.ledger.SetNode(node)
	a.index.WakeAll()
}

// watchRuntime lists when cri.Watcher would. The sources are asked once the runtime has answered.
func (a *agent) watchRuntime() {
	w, sourcesAsked, round := a.w, false, 0
	for wait := time.Duration(0); w.Sleep(a.Context, wait) == nil; {
		if a.runtimeStream == nil {
			a.runtimeStream, round = &stream{}, 0
		}
		listing, err := cri.List(a.Context, &runtimeLink{agent: a})
		if err != nil {
			a.runtimeStream, wait = nil, w.Between(250*time.Millisecond, 500*time.Millisecond)
			continue
		}
		a.fleet.Listed(listing, round == 0)
		if !sourcesAsked {
			sourcesAsked = true
			a.startEvictor()
			w.After(w.Between(0, 300*time.Millisecond), a.readManifests)
			w.After(w.Between(0, 300*time.Millisecond), a.listPods)
			if w.recovery.enabled {
				a.startRouter()
				w.After(pick(w, time.Second, 10*time.Second), a.recall)
			}
		}
		if round, wait = round+1, time.Second; w.hasEvents && round > 1 {
			wait = a.awaitRelist()
		}
	}
}

// awaitRelist returns early if the connection breaks, which only a fault does.
func (a *agent) awaitRelist() (rest time.Duration) {
	rest = time.Minute
	for ; a.w.rates != nil && rest > 0 && a.runtimeStream != nil && a.w.Sleep(a.Context, time.Second) == nil; rest -= time.Second {
	}
	if a.runtimeStream == nil {
		return 0
	}
	return rest
}

func (w *world) runtimeEvent(event *runtimeapi.ContainerEventResponse) {
	a, hint := w.agent, cri.HintOf(event)
	if a == nil || a.runtimeStream == nil || !w.hasEvents || hint.UID == "" || w.strikes(eventLost) {
		return
	}
	deliver := func() { a.fleet.Hinted(hint) }
	if w.strikes(eventDoubled) {
		w.After(w.Between(0, 20*time.Second), deliver)
	}
	if w.strikes(eventLate) {
		w.After(w.Between(0, 5*time.Second), deliver)
		return
	}
	w.inOrder(a.runtimeStream, 0, deliver)
}

func (w *world) inOrder(s *stream, notBefore time.Duration, deliver func()) {
	s.busyUntil = max(s.busyUntil, notBefore, w.Elapsed()+w.Between(0, 10*time.Millisecond))
	w.After(s.busyUntil-w.Elapsed(), deliver)
}

func (a *agent) readManifests() {
	a.reading = true
	var pods []*v1.Pod
	for _, name := range slices.Sorted(maps.Keys(a.w.manifests)) {
		pods = append(pods, a.w.manifests[name])
	}
	a.toldAll(pods, true)
	a.fleet.SetPods(podspec.SourceFile, pods)
	a.fleet.SetPods(podspec.SourceHTTP, nil)
}

func (a *agent) listPods() {
	switch w := a.w; {
	case a.Dead():
	case w.holds(apiOutage):
		w.After(time.Second, a.listPods)
	default:
		w.note("agent", "lists the pods")
		a.podStream, a.listed = &stream{}, true
		a.keepAll(w.api.List())
		a.toldAll(w.api.List(), false)
		a.fleet.SetPods(podspec.SourceAPI, w.api.List())
		a.fleet.SetNode(nodeName)
	}
}

func (w *world) apiChanged(event apiserver.Event) {
	if !podspec.IsMirror(event.Pod) {
		w.specChanged(event.Pod)
		w.storage.wakeController()
	}
	a := w.agent
	if a == nil || a.podStream == nil {
		return
	}
	connection := a.podStream
	w.inOrder(connection, max(w.until[watchStalls], w.until[apiOutage]), func() {
		if a.podStream != connection {
			return
		}
		a.keep(event.Pod, event.Deleted)
		if a.told(event.Pod, event.Deleted); event.Deleted {
			a.fleet.PodDeleted(event.Pod)
		} else {
			a.fleet.PodChanged(event.Pod)
		}
	})
}
