package stats

import (
	"maps"
	"slices"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"
)

// samples collects the samples of one scrape. A scrape of a full node has thousands, so they are built directly:
// a registry would hash, check and sort the labels of each.
type samples struct {
	families map[string]*dto.MetricFamily
}

// series is a metric's name, meaning and type.
type series struct {
	name, help string
	kind       dto.MetricType
}

func counter(name, help string) series { return series{name, help, dto.MetricType_COUNTER} }
func gauge(name, help string) series   { return series{name, help, dto.MetricType_GAUGE} }

// row adds samples that share their labels and their time.
type row struct {
	samples *samples
	labels  []*dto.LabelPair
	at      *int64
}

// row takes label names and values in turn. Its samples have no time of their own.
func (s *samples) row(labels ...string) row { return row{samples: s}.with(labels...) }

func (r row) with(labels ...string) row {
	r.labels = slices.Grow(slices.Clip(r.labels), len(labels)/2)
	for pair := range slices.Chunk(labels, 2) {
		// A pod can name its network interfaces with any bytes, and one bad label would lose a scraper the whole page.
		r.labels = append(r.labels, &dto.LabelPair{Name: &pair[0], Value: new(strings.ToValidUTF8(pair[1], "\uFFFD"))})
	}
	slices.SortFunc(r.labels, func(a, b *dto.LabelPair) int { return strings.Compare(a.GetName(), b.GetName()) })
	return r
}

// now stamps the samples, so that a rate is worked out from when they were read.
func (r row) now() row {
	r.at = new(time.Now().UnixMilli())
	return r
}

func (r row) count(s series, value int64) { r.add(s, float64(value)) }

func (r row) add(s series, value float64) {
	if r.samples.families == nil {
		r.samples.families = map[string]*dto.MetricFamily{}
	}
	family := r.samples.families[s.name]
	if family == nil {
		family = &dto.MetricFamily{Name: new(s.name), Help: new(s.help), Type: new(s.kind)}
		r.samples.families[s.name] = family
	}
	sample := &dto.Metric{Label: r.labels, TimestampMs: r.at}
	if s.kind == dto.MetricType_COUNTER {
		sample.Counter = &dto.Counter{Value: &value}
	} else {
		sample.Gauge = &dto.Gauge{Value: &value}
	}
	family.Metric = append(family.Metric, sample)
}

// Gather implements prometheus.Gatherer.
func (s *samples) Gather() ([]*dto.MetricFamily, error) {
	return slices.SortedFunc(maps.Values(s.families), func(a, b *dto.MetricFamily) int {
		return strings.Compare(a.GetName(), b.GetName())
	}), nil
}

func (s *samples) processStart() {
	s.row().add(gauge("process_start_time_seconds", "Start time of the process since unix epoch in seconds."), unixSeconds(startedAt))
}

func unixSeconds(t time.Time) float64 { return float64(t.UnixMilli()) / 1000 }
