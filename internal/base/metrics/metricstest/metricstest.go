// Package metricstest reads the agent's counters in tests.
package metricstest

import "cleat/internal/base/metrics"

// Growth returns a function that tells by how much a series has grown since this call, over all its labels.
func Growth(name string) func() float64 {
	before := total(name)
	return func() float64 { return total(name) - before }
}

func total(name string) (sum float64) {
	families, _ := metrics.Main.Gather() // what could not be gathered shows as no growth
	for _, family := range families {
		if family.GetName() != name {
			continue
		}
		for _, sample := range family.GetMetric() {
			sum += sample.GetCounter().GetValue() + sample.GetGauge().GetValue()
		}
	}
	return sum
}
