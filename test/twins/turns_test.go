package twins

import (
	"testing"

	"cleat/test/twins/scenario"
)

func TestANodeWideActReachesOnlyThoseWhoWaitForIt(t *testing.T) {
	s := newTurns(3)
	plain, agent1, runtime, agent2 := s.ask("", false), s.ask(scenario.RestartAgent, false), s.ask(scenario.RestartRuntime, false), s.ask(scenario.RestartAgent, false)
	expect := func(when string, due int, going ...*turn) {
		t.Helper()
		for _, turn := range going {
			if len(turn.goOn) == 0 {
				t.Fatalf("%s: a play with the act %q may not go on", when, turn.act)
			}
			<-turn.goOn
		}
		if others := len(plain.goOn) + len(agent1.goOn) + len(agent2.goOn) + len(runtime.goOn); others > 0 || len(s.due) != due {
			t.Fatalf("%s: %d more plays go on, and %d acts are due", when, others, len(s.due))
		}
	}
	expect("at first", 0, plain, agent1, agent2)
	s.park(agent1)
	s.leave(agent2)
	expect("while another plays", 0)
	s.leave(plain)
	expect("when all wait", 1)
	parked := <-s.due
	plain = s.ask("", true)
	expect("during the act", 0)
	s.resume(parked)
	expect("after it", 0, agent1, plain, runtime)
}
