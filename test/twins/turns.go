package twins

import (
	"slices"
	"sync"

	"cleat/test/twins/scenario"
)

// turns says which plays may be on the nodes. A node-wide act takes place when all that are there wait for it, so that
// no scenario undergoes one that it did not ask for, or at another point.
type turns struct {
	width int // the most plays at once
	// due has the plays that wait for a node-wide act, once that may go ahead. Its reader calls resume.
	due chan []*turn

	mu      sync.Mutex
	queue   []*turn
	playing int
	bound   []*turn // have the same node-wide act ahead of them
	parked  []*turn // those of them that have come to it
}

// turn is one play's.
type turn struct {
	act       scenario.Act // node-wide, or none
	goOn      chan struct{}
	play      *play
	meanwhile []scenario.Step
}

func newTurns(width int) *turns { return &turns{width: width, due: make(chan []*turn, 1)} }

// ask queues a play, which may begin when goOn says so.
func (s *turns) ask(act scenario.Act, first bool) *turn {
	t := &turn{act: act, goOn: make(chan struct{}, 1)}
	s.change(func() {
		if first {
			s.queue = slices.Insert(s.queue, 0, t)
		} else {
			s.queue = append(s.queue, t)
		}
	})
	return t
}

// park says that the play has come to its node-wide act. goOn says when that is over.
func (s *turns) park(t *turn) { s.change(func() { s.playing--; s.parked = append(s.parked, t) }) }

func (s *turns) resume(parked []*turn) {
	s.change(func() {
		s.playing, s.bound = len(parked), nil
		for _, t := range parked {
			t.goOn <- struct{}{}
		}
	})
}

func (s *turns) leave(t *turn) {
	s.change(func() {
		s.playing--
		s.bound = slices.DeleteFunc(s.bound, func(other *turn) bool { return other == t })
	})
}

func (s *turns) change(edit func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	edit()
	if actUnderWay := s.playing == 0 && len(s.bound) > len(s.parked); actUnderWay {
		return
	}
	for i := s.next(); i >= 0; i = s.next() {
		t := s.queue[i]
		s.queue = slices.Delete(s.queue, i, i+1)
		if s.playing++; t.act != "" {
			s.bound = append(s.bound, t)
		}
		t.goOn <- struct{}{}
	}
	if s.playing == 0 && len(s.parked) > 0 {
		s.due <- s.parked
		s.parked = nil
	}
}

// next is the place in the queue of a play that may begin, or -1. Those that share an act go together, after the others.
func (s *turns) next() int {
	with := func(act scenario.Act) int {
		return slices.IndexFunc(s.queue, func(t *turn) bool { return t.act == act })
	}
	switch {
	case s.playing >= s.width, len(s.bound) >= s.width, len(s.queue) == 0:
		return -1
	case len(s.bound) > 0:
		return with(s.bound[0].act)
	}
	return max(with(""), 0)
}
