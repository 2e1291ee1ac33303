package faults

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	. "cleat/test/cluster"
)

// TestSoak churns pods in ten rounds. After each, with all pods gone, it reads what the agent still holds.
func TestSoak(t *testing.T) {
	if os.Getenv("CLEAT_SOAK") == "" {
		t.Skip("it is long: run `make soak`")
	}
	length, err := time.ParseDuration(os.Getenv("CLEAT_SOAK"))
	Must(t, err)
	const rounds = 10
	c := Start(t, Options{})
	pid := c.PID(t, Agent)
	gauges := []struct {
		name     string
		slack    float64
		readings []float64
	}{
		{name: "go_goroutines", slack: 5},
		{name: "process_open_fds", slack: 3},
		{name: "process_resident_memory_bytes", slack: 4 << 20},
	}
	for round := range rounds {
		churn(t, c, func(*testing.T) { time.Sleep(length / rounds) })
		awaitTidy(t, c)
		metrics := c.AgentGet(t, "/metrics")
		line := fmt.Appendf(nil, "round %d: %d pods", round+1, serial.Load())
		for i, gauge := range gauges {
			_, rest, _ := strings.Cut(metrics, "\n"+gauge.name+" ")
			text, _, _ := strings.Cut(rest, "\n")
			value, err := strconv.ParseFloat(text, 64)
			Must(t, err)
			gauges[i].readings = append(gauge.readings, value)
			line = fmt.Appendf(line, ", %s %.0f", gauge.name, value)
		}
		t.Log(string(line))
	}
	if _, err := os.Stat(c.Path("/proc", pid)); err != nil {
		t.Fatalf("the agent did not last: %v", err)
	}
	// Caches fill in the first rounds. A leak lifts even the lowest of the last readings.
	for _, gauge := range gauges {
		r := gauge.readings
		if early, late := max(r[2], r[3]), min(r[rounds-2], r[rounds-1]); late > early+gauge.slack {
			t.Errorf("%s grew from %.0f to %.0f", gauge.name, early, late)
		}
	}
}
