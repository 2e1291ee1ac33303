package metrics

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// Countdown is a gauge of the seconds left until a moment. It has no sample until the moment is set.
type Countdown struct {
	desc *prometheus.Desc
	end  atomic.Pointer[time.Time]
}

func countdown(name, help string) *Countdown {
	c := &Countdown{desc: prometheus.NewDesc(name, help, nil, nil)}
	Main.MustRegister(c)
	return c
}

// Set names the moment.
func (c *Countdown) Set(end time.Time) { c.end.Store(&end) }

// Describe implements prometheus.Collector.
func (c *Countdown) Describe(out chan<- *prometheus.Desc) { out <- c.desc }

// Collect implements prometheus.Collector.
func (c *Countdown) Collect(out chan<- prometheus.Metric) {
	if end := c.end.Load(); end != nil {
		out <- prometheus.MustNewConstMetric(c.desc, prometheus.GaugeValue, time.Until(*end).Seconds())
	}
}
