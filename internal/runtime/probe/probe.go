// Package probe runs containers' probes and lifecycle hooks. Both let a pod's author have the node send a request or
// run a command, so both go through the same guards: no proxy, no credentials, no redirect to another host, at most
// 10 KiB read, and a deadline for every probe.
package probe

import (
	"context"
	"net/http"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// maxOutput is the most that is read of a response, or kept of a command's output.
const maxOutput = 10 << 10

// Prober runs probes and hooks for all pods. It has no goroutine of its own.
type Prober struct {
	// ExcusesTimeouts has an exec probe that runs out of time count for nothing.
	ExcusesTimeouts bool

	runtime    runtimeapi.RuntimeServiceClient
	events     podspec.Recorder
	http, h2c  *http.Client
	counters   counters
	beatOrigin time.Time
}

// New makes a Prober.
func New(runtime runtimeapi.RuntimeServiceClient, events podspec.Recorder) *Prober {
	var h2c http.Protocols
	h2c.SetUnencryptedHTTP2(true)
	return &Prober{
		runtime: runtime, events: events,
		http: newClient(nil), h2c: newClient(&h2c),
		counters:   counters{containers: map[containerKey]*containerCounters{}},
		beatOrigin: time.Now(),
	}
}

// Watch runs the container's probe of that kind until its thresholds give an answer other than the one that holds, which
// it returns. A startup probe ends on either answer. It calls tell for each attempt that has something to complain of,
// and for the first to pass after those. It returns an error only if the context ends.
func (p *Prober) Watch(ctx context.Context, target podspec.Target, kind plan.Kind, args plan.ProbeArgs, tell func(Result)) (bool, error) {
	spec := probeOf(target.Container, kind)
	if spec == nil {
		<-ctx.Done()
		return args.Passing, ctx.Err()
	}
	count, release := p.counters.hold(target)
	defer release()

	origin := time.Now()
	probing := args.Begin(kind, spec, origin)
	for complained := false; ; {
		after, early := probing.Next()
		next := origin.Add(after)
		if probing.Steady() && spec.Exec == nil {
			next = p.onBeat(next)
		}
		if !sched.Sleep(ctx, time.Until(next)) {
			return args.Passing, ctx.Err()
		}
		began := time.Since(origin)
		attempt := p.persist(ctx, target, spec)
		if ctx.Err() != nil {
			return args.Passing, ctx.Err()
		}
		count(nameOf(kind), attempt.Outcome, time.Since(origin)-began)
		if attempt.Outcome != Passed || complained {
			attempt.Early = early && attempt.Outcome != Warned
			tell(attempt)
		}
		complained = attempt.Outcome != Passed

		switch attempt.Outcome {
		case Passed, Warned:
			if probing.Passed(began) {
				return true, nil
			}
		case Failed:
			if probing.Failed(began, time.Since(origin)) {
				return false, nil
			}
		case Impossible, RuntimeAway:
			probing.Skipped(began, time.Since(origin))
		}
	}
}

// onBeat moves a time to the nearest of the beats that all probes share, one a second. Waking the process costs more
// than a network probe does, so those of healthy containers run together. Commands are too heavy to run at once.
func (p *Prober) onBeat(at time.Time) time.Time {
	return p.beatOrigin.Add(at.Sub(p.beatOrigin).Round(time.Second))
}

func probeOf(c *v1.Container, kind plan.Kind) *v1.Probe {
	switch kind {
	case plan.ProbeStartup:
		return c.StartupProbe
	case plan.ProbeReadiness:
		return c.ReadinessProbe
	default:
		return c.LivenessProbe
	}
}

// nameOf is the kind of probe as events and metrics spell it.
func nameOf(kind plan.Kind) string {
	switch kind {
	case plan.ProbeStartup:
		return "Startup"
	case plan.ProbeReadiness:
		return "Readiness"
	default:
		return "Liveness"
	}
}

// persist tries again at once if the probe could not be run, so that a passing fault costs no period and makes no event.
func (p *Prober) persist(ctx context.Context, target podspec.Target, spec *v1.Probe) Result {
	const most = 3
	for tries := 1; ; tries++ {
		if result := p.attempt(ctx, target, spec); result.Outcome != Impossible || tries == most || ctx.Err() != nil {
			return result
		}
	}
}

func (p *Prober) attempt(ctx context.Context, target podspec.Target, spec *v1.Probe) Result {
	timeout := seconds(spec.TimeoutSeconds)
	if spec.Exec != nil {
		return p.execProbe(ctx, target, spec.Exec, timeout)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch {
	case spec.HTTPGet != nil:
		return p.httpProbe(ctx, target, spec.HTTPGet)
	case spec.TCPSocket != nil:
		return tcpProbe(ctx, target, spec.TCPSocket)
	case spec.GRPC != nil:
		return grpcProbe(ctx, target, spec.GRPC, timeout)
	}
	return said(Impossible, "the probe has no handler that this node knows")
}

// seconds is a period or a timeout, which the API promises to be at least one second.
func seconds(n int32) time.Duration { return time.Duration(max(n, 1)) * time.Second }

// text makes a container's output fit for an event.
func text(output []byte) string {
	return strings.ToValidUTF8(string(output[:min(len(output), maxOutput)]), "?")
}
