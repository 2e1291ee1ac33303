// Package services lets the pods of one node reach each other by their Services' names and addresses, where the cluster
// cannot see to that. Package routing makes the decisions. A Router says when the node stands in for the cluster, and a
// Local does so, with one nftables table and a small DNS server.
package services

import (
	"context"
	"log/slog"
	"reflect"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/pod/podview"
	"cleat/internal/services/routing"
)

const (
	// How often the cluster's own routing is looked at, while the API server is away and once it is back.
	awayPeriod, backPeriod = 5 * time.Second, time.Second
	// Lease is how long what has been set up outlasts an agent that has gone. It is renewed long before.
	Lease   = 5 * time.Minute
	renewal = time.Minute
)

// Setup is what the node serves. With no duties that is nothing.
type Setup struct {
	routing.Duties
	Table           routing.Table
	ClusterDNSWorks bool
}

// Pods is the part of *fleet.Index that a Router uses.
type Pods interface {
	All() []*podview.Pod
	Awaited() podview.Awaited
	AfterChange(wake func())
}

// Options are what a Router is made from.
type Options struct {
	Domain string
	// Inherited means that an earlier agent was standing in when it stopped.
	Inherited bool
	// Alone means that there is no cluster to hand over to. Away and Look are then not called, and pods have names too.
	Alone bool

	Scheduler sched.Scheduler
	Pods      Pods
	Services  func() []*v1.Service
	// Away reports whether the API server does not answer.
	Away func() bool
	// Serve replaces the setup. Its calls never overlap, and nor do those of Look.
	Serve func(Setup) error
	// Look does without the API server unless that is connected.
	Look func(ctx context.Context, members []routing.Members, connected bool) routing.Findings
}

// Router is a state machine. It has the node stand in from when pods start from disk, or get an address that the
// cluster cannot hear of, until the cluster routes to them again. At other times it only looks at each change of a pod.
type Router struct {
	Options
	ctx     context.Context
	mailbox *sched.Mailbox

	handover routing.Handover
	dnsWorks bool
	watching bool

	served           Setup
	serving, looking bool
	failures         int
	// serveAt and lookAt are the latest times for the next call. One that lies further ahead than its period is due.
	serveAt, lookAt time.Time
}

// Start returns a Router that works until the context ends.
func Start(ctx context.Context, options Options) *Router {
	r := &Router{Options: options, ctx: ctx}
	if options.Inherited || options.Alone {
		r.handover.Begin()
	}
	r.mailbox = sched.NewMailbox(options.Scheduler, r.step)
	r.mailbox.Wake()
	return r
}

// ServicesChanged has the Router read them again.
func (r *Router) ServicesChanged() { r.mailbox.Wake() }

func (r *Router) connected() bool { return !r.Alone && r.Pods.Awaited().Answered && !r.Away() }

func (r *Router) step() (wakeAt time.Time, done bool) {
	r.mailbox.Deliver()
	if !r.watching {
		r.watching = true
		r.Pods.AfterChange(func() { r.mailbox.Send(func() { r.watching = false }) })
	}
	if !r.connected() && (r.Pods.Awaited().Recalled || slices.ContainsFunc(r.Pods.All(), routing.HasMoved)) {
		r.handover.Begin()
	}
	now, wanted := r.Scheduler.Now(), Setup{}
	isDue := func(at time.Time, period time.Duration) bool { return !now.Before(at) || at.Sub(now) > period }
	standsIn := r.handover.Duties != routing.Duties{}
	if standsIn {
		wanted = Setup{r.handover.Duties, routing.Build(r.Services(), r.Pods.All(), r.Domain), r.dnsWorks}
		if r.Alone {
			wanted.Table.NamePods(r.Pods.All())
		} else if !r.looking && isDue(r.lookAt, awayPeriod) {
			r.look(wanted.Table.Members)
		}
		if !r.looking {
			wakeAt = r.lookAt
		}
	}
	// Until the pods are known, what an earlier agent has set up is better than an empty table.
	if awaited := r.Pods.Awaited(); r.serving || !awaited.Answered && !awaited.Recalled {
		return wakeAt, false
	}
	switch changed := !reflect.DeepEqual(wanted, r.served); {
	case !standsIn && !changed && r.failures == 0 && !r.Inherited:
	case changed && r.failures == 0, isDue(r.serveAt, renewal):
		r.serve(wanted)
	default:
		wakeAt = sched.Earliest(wakeAt, r.serveAt)
	}
	return wakeAt, false
}

func (r *Router) look(members []routing.Members) {
	connected := r.connected()
	r.looking = true
	r.Scheduler.Go(func() {
		found := r.Look(r.ctx, members, connected)
		r.mailbox.Send(func() {
			now, period := r.Scheduler.Now(), awayPeriod
			if connected {
				period = backPeriod
			}
			r.looking, r.lookAt, r.dnsWorks = false, now.Add(period), found.DNS
			r.handover.Saw(found, connected && r.connected(), now)
		})
	})
}

func (r *Router) serve(setup Setup) {
	r.serving = true
	r.Scheduler.Go(func() {
		err := sched.Isolate(slog.Default(), func() error { return r.Serve(setup) })
		r.mailbox.Send(func() {
			now := r.Scheduler.Now()
			if r.serving = false; err != nil {
				if r.failures++; r.failures == 1 {
					slog.Warn("Cannot route Services on the node; trying on", "error", err)
				}
				r.serveAt = now.Add(retry.Delay(r.failures, time.Second, 30*time.Second))
				return
			}
			if setup.Duties != r.served.Duties {
				slog.Info("The node's part in Services has changed", "routes", setup.Routes, "names", setup.Names)
			}
			r.served, r.serveAt, r.failures, r.Inherited = setup, now.Add(renewal), 0, false
		})
	})
}
