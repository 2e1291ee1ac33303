package twins

import (
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"cleat/test/cluster"
	"cleat/test/twins/history"
	"cleat/test/twins/scenario"
)

// season is what all the plays of one run share.
type season struct {
	t        testing.TB
	actor    string // the program
	intended history.Intended
	starting chan struct{} // holds a token for each pod that has yet to run
	plays    atomic.Int32
	closes   time.Time // no play begins after it; zero for never
}

//go:embed intended.txt
var allowed string

var errClosed = errors.New("the time was up")

// cpus is as many as a run can use: a node has room for 250 pods.
var cpus = min(runtime.NumCPU(), 6)

func newSeason(t testing.TB) *season {
	manual, err := os.ReadFile(filepath.Join(cluster.Repository(), "docs/differences.md"))
	cluster.Must(t, err)
	intended, err := history.ParseIntended(allowed, string(manual))
	cluster.Must(t, err)
	return &season{t: t, actor: cluster.Build(t, "cleat/test/twins/actor"), intended: intended, starting: make(chan struct{}, cpus)}
}

// theatre is two nodes, and the plays on them.
type theatre struct {
	*season
	nodes [2]*node // the agent's, then upstream's
	turns *turns
}

func (s *season) openTheatre(width int) *theatre {
	th := &theatre{season: s, turns: newTurns(width)}
	agents := []string{cluster.Cleat(), cluster.Tool("kubelet")}
	th.onBoth(func(i int) { th.nodes[i] = startNode(s.t, agents[i], s.actor) })
	return th
}

// onBoth does something for each node at once, and ends the test if that fails.
func (th *theatre) onBoth(do func(i int)) {
	var (
		group sync.WaitGroup
		done  atomic.Int32
	)
	for i := range th.nodes {
		group.Go(func() { do(i); done.Add(1) })
	}
	if group.Wait(); int(done.Load()) < len(th.nodes) {
		th.t.FailNow()
	}
}

// play waits for the turn and plays the scenario. The recording may be nil.
func (th *theatre) play(s scenario.Scenario, turn *turn, recording []history.View) outcome {
	<-turn.goOn
	defer th.turns.leave(turn)
	number := int(th.plays.Add(1))
	// The ports lie below those that the kernel hands out, and above the agent's own.
	casting := scenario.Casting{Scenario: s, Name: fmt.Sprint("play-", number), FirstPort: 12000 + number%1000*scenario.PortsPerPod}
	p := &play{theatre: th, Scenario: s, turn: turn, recording: recording, twins: []*twin{newTwin(th.nodes[0], casting)}}
	if recording == nil {
		p.twins = append(p.twins, newTwin(th.nodes[1], casting))
	}
	for _, w := range p.twins {
		defer w.dismiss(th.t.Context())
	}
	o := p.run(th.t.Context())
	o.pod = casting.Name
	return o
}

// replay plays a scenario on both nodes, ahead of those that have not begun.
func (th *theatre) replay(s scenario.Scenario) outcome {
	return th.play(s, th.turns.ask(s.NodeAct(), true), nil)
}

// host performs the node-wide acts until the work is done. It must be called by the test's own goroutine.
func (th *theatre) host(work func()) {
	done := make(chan struct{})
	go func() { defer close(done); work() }()
	for {
		select {
		case <-done:
			return
		case parked := <-th.turns.due:
			th.restart(parked)
			th.turns.resume(parked)
		}
	}
}

// outage is about as long as a package's upgrade keeps a program down.
const outage = 5 * time.Second

// restart kills the agents or stops the runtimes, takes the steps that are meant for then, and starts them again.
func (th *theatre) restart(parked []*turn) {
	t, ofAgent := th.t, parked[0].act == scenario.RestartAgent
	var twins []*twin
	for _, turn := range parked {
		twins = append(twins, turn.play.twins...)
	}
	versions := map[*node]int{}
	for _, n := range th.nodes {
		versions[n] = len(n.Nodes.History(n.Name))
	}
	th.onBoth(func(i int) {
		if ofAgent {
			th.nodes[i].Kill(t, cluster.Agent)
		} else {
			th.nodes[i].Stop(t, cluster.Containerd)
		}
	})
	back := time.After(outage)
	for _, turn := range parked {
		turn.play.failure = turn.play.each(func(w *twin) error { return w.perform(t.Context(), turn.meanwhile) })
	}
	<-back
	for _, w := range twins {
		w.startClock()
	}
	defer watch(twins)()
	th.onBoth(func(i int) {
		if ofAgent {
			th.nodes[i].StartAgent(t)
		} else {
			th.nodes[i].Start(t, cluster.Containerd)
		}
	})
	th.onBoth(func(i int) { th.nodes[i].awaitAgent(t) })
	if ofAgent { // upstream's own start can make its node NotReady for a moment
		return
	}
	for _, w := range twins {
		w.note("node stays Ready", fmt.Sprint(w.node.wasReadySince(versions[w.node])))
	}
}
