package ledger

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"
)

// turnsPerCPU is enough sandboxes in the making to keep a CPU busy.
const turnsPerCPU = 2

// SandboxTurn has the pod join the queue for making a sandbox, or leave it, and reports whether it has its turn.
// Turns go in the order of asking. Without them the first of a hundred pods would be ready when the last was.
func (l *Ledger) SandboxTurn(uid types.UID, needed bool) (has bool) {
	turns := turnsPerCPU * max(l.options.CPUs, 1)
	l.step(func() {
		place := slices.Index(l.queue, uid)
		switch {
		case needed && place < 0:
			place, l.queue = len(l.queue), append(l.queue, uid)
		case !needed && place >= 0:
			l.queue = slices.Delete(l.queue, place, place+1)
			if place < turns && len(l.queue) >= turns {
				next := l.queue[turns-1]
				l.after = append(l.after, func() { l.options.Wake(next) })
			}
		}
		has = needed && place < turns
	})
	return has
}
