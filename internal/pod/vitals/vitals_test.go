package vitals

import (
	"slices"
	"testing"
	"time"
)

var start = time.Date(2030, 1, 2, 12, 0, 0, 0, time.UTC)

// second is what one second adds to the counters.
type second = Reading

var (
	full    = Quota{10, 10, 900 * time.Millisecond}
	calm    = second{Own: Quota{Periods: 10}}
	starved = second{Own: full}
	atPod   = second{Own: Quota{10, 3, 100 * time.Millisecond}, Pod: full}
	resting = second{Own: Quota{Periods: 1}, Pod: full}
	bursty  = second{Own: Quota{1, 1, 50 * time.Millisecond}}
	pinched = second{Own: Quota{10, 3, 800 * time.Millisecond}} // many threads, in few periods
	killing = second{Kills: 1}
)

func plus(a, b Quota) Quota { return a.since(Quota{}.since(b)) }

func lasting(s second, seconds int) []second { return slices.Repeat([]second{s}, seconds) }

// live reads an instance every so many seconds and at the end, and returns the minutes in which there was news.
func live(every int, stretches ...[]second) (chart Chart, told []int) {
	chart, sum, life := Begin(start), Reading{At: start}, slices.Concat(stretches...)
	for i, s := range life {
		sum = Reading{sum.At.Add(time.Second), sum.Kills + s.Kills, plus(sum.Own, s.Own), plus(sum.Pod, s.Pod)}
		if (i+1)%every == 0 || i == len(life)-1 {
			var news News
			if chart, news = chart.With(sum).Tell(); news != (News{}) {
				told = append(told, (i+1)/60)
			}
		}
	}
	return chart, told
}

func TestThrottlingIsJudgedByTheLatestMinute(t *testing.T) {
	for name, c := range map[string]struct {
		life  [][]second
		heavy bool
	}{
		"starved":                 {[][]second{lasting(starved, 90)}, true},
		"held at its pod's quota": {[][]second{lasting(atPod, 90)}, true},
		"beside a busy neighbour": {[][]second{lasting(resting, 90)}, false},
		"too young to say":        {[][]second{lasting(starved, 29)}, false},
		"starved after a day":     {[][]second{lasting(calm, 86400), lasting(starved, 120)}, true},
		"recovered after a day":   {[][]second{lasting(starved, 86400), lasting(calm, 120)}, false},
		"rarely has work":         {[][]second{lasting(bursty, 600)}, false},
		"held back now and then":  {[][]second{lasting(pinched, 600)}, false},
		"has no limit":            {[][]second{lasting(second{}, 600)}, false},
	} {
		for _, every := range []int{1, 7, 60} { // how often people ask changes nothing
			chart, _ := live(every, c.life...)
			if throttling, heavy := chart.Throttling(); heavy != c.heavy {
				t.Errorf("%s, read every %d s: got %+v, %t", name, every, throttling, heavy)
			}
		}
	}
}

func TestAKillCountsForAWhile(t *testing.T) {
	for name, c := range map[string]struct {
		every, quiet int
		lately       bool
	}{
		"just now":                 {60, 5, true},
		"long ago":                 {60, 600, false},
		"before the agent started": {9999, 5, false},
	} {
		chart, _ := live(c.every, lasting(calm, 3600), lasting(killing, 1), lasting(calm, c.quiet))
		if at := start.Add(3601 * time.Second); chart.KilledLately() != c.lately || at.Before(chart.KilledAfter) || at.After(chart.KilledBy) {
			t.Errorf("%s: got %+v", name, chart)
		}
	}
}

func TestNewsIsToldOnceAnHour(t *testing.T) {
	for name, c := range map[string]struct {
		life [][]second
		want []int
	}{
		"starved":        {[][]second{lasting(starved, 7300)}, []int{2, 62}},
		"a hungry start": {[][]second{lasting(starved, 40)}, nil},
		"one kill":       {[][]second{lasting(killing, 1), lasting(calm, 7300)}, []int{1}},
		"many kills":     {[][]second{lasting(killing, 7300)}, []int{1, 61, 121}},
	} {
		if _, told := live(60, c.life...); !slices.Equal(told, c.want) {
			t.Errorf("%s: told in the minutes %v", name, told)
		}
	}
	if _, told := live(1, lasting(starved, 200)); !slices.Equal(told, []int{1}) {
		t.Errorf("when people keep asking: told in the minutes %v", told)
	}
}
