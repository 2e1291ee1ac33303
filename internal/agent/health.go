package agent

import (
	"fmt"
	"time"
)

const (
	stepPatience = time.Minute
	lockPatience = 10 * time.Second
)

// health fails if the agent is wedged: a state machine is stuck in a step, or a lock that every pod needs is. Those
// are the faults that a restart cures. A dead runtime or API server is not the agent's, and shows in the Node instead.
func (a *agent) health() error {
	if err := a.scheduler.Stuck(stepPatience); err != nil {
		return err
	}
	// Checks share one goroutine, so that a stuck lock does not gather them.
	passed := a.lockCheck.DoChan("", func() (any, error) {
		a.pods.Ended()
		a.ledger.Usage()
		a.node.Pressure()
		a.facts.mu.Lock()
		defer a.facts.mu.Unlock()
		return struct{}{}, nil
	})
	select {
	case <-passed:
		return nil
	case <-time.After(lockPatience):
		return fmt.Errorf("the agent's shared state has been locked for %s", lockPatience)
	}
}
