package agent

import (
	"context"
	"maps"
	"time"

	"k8s.io/utils/ptr"

	"cleat/internal/evict/pressure"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/recorder"
	"cleat/internal/pod/vitals"
	"cleat/internal/server"
	"cleat/internal/staticpod"
)

// startExplaining comes early, since an agent that cannot finish starting has the most to explain.
// The parts that later stages build may be read only once a.server is set.
func (a *agent) startExplaining() error {
	explainer := &server.Explainer{
		NodeName: a.cfg.NodeName, Pods: a.pods, Refusals: a.refusedManifests, Vitals: a.vitalsOf, Node: a.nodeFacts, Awaiting: a.awaiting,
		Recorded: recorder.FolderOf(a.cfg.Layout).Named,
	}
	maps.Copy(a.routes, explainer.Routes())
	a.background(func(ctx context.Context) { explainer.ServeLocal(ctx, server.SocketPath(a.cfg.Layout), a.server.Load) })
	return nil
}

func (a *agent) awaiting(now time.Time) string {
	var facts explain.NodeFacts
	a.api.explain(&facts)
	return explain.Awaiting(a.pods.Awaited(), facts.API, ptr.Deref(a.recallAt.Load(), time.Time{}), now)
}

func (a *agent) refusedManifests() (refusals []explain.Refusal) {
	if a.server.Load() == nil {
		return nil
	}
	for _, refusal := range a.static.Refused() {
		if refusal.Scope == staticpod.OfManifest {
			refusals = append(refusals, explain.Refusal{Origin: refusal.Origin, Message: refusal.Message, Pods: refusal.Pods, Since: refusal.Since})
		}
	}
	return refusals
}

func (a *agent) vitalsOf(view *podview.Pod) map[string]vitals.Chart {
	if a.server.Load() == nil {
		return nil
	}
	return a.vitals.Of(view)
}

func (a *agent) nodeFacts(ctx context.Context) explain.NodeFacts {
	node, started := a.node.Current(), a.server.Load()
	facts := explain.NodeFacts{Name: a.cfg.NodeName, Unschedulable: node.Spec.Unschedulable, Conditions: node.Status.Conditions, Starting: started == nil}
	facts.Requested, facts.Allocatable = a.ledger.Usage()
	a.api.explain(&facts)
	if started == nil {
		return facts
	}
	if started.GetCertificate != nil {
		certificate := explain.Certificate{Use: "serving"}
		if serving, err := started.GetCertificate(nil); err != nil {
			certificate.Problem = err.Error()
		} else {
			certificate.NotBefore, certificate.NotAfter = serving.Leaf.NotBefore, serving.Leaf.NotAfter
		}
		facts.Certificates = append(facts.Certificates, certificate)
	}
	for _, gauge := range a.evictor.Gauges() {
		facts.Thresholds = append(facts.Thresholds, a.threshold(ctx, gauge))
	}
	return facts
}

func (a *agent) explainAPI(facts *explain.NodeFacts) {
	link := a.client.State()
	facts.API = &explain.API{
		Server: link.Server, Reachable: link.Reachable, Since: link.Since, Failure: link.Failure, Watches: link.Watches,
		Registered: a.node.Current().UID != "",
	}
	if leaf := a.identity.Certificate(); leaf != nil {
		certificate := explain.Certificate{Use: "client", NotBefore: leaf.NotBefore, NotAfter: leaf.NotAfter}
		if err := a.identity.Problem(); err != nil {
			certificate.Problem = err.Error()
		}
		facts.Certificates = append(facts.Certificates, certificate)
	}
}

func thresholdOf(gauge pressure.Gauge) explain.Threshold {
	return explain.Threshold{
		Signal: string(gauge.Signal), Condition: gauge.Signal.Condition(), Hard: gauge.Hard, Bytes: gauge.Signal.InBytes(),
		Known: gauge.Known, Available: gauge.Available, Limit: gauge.Limit(), CrossedAt: gauge.CrossedAt,
	}
}

func (a *agent) threshold(ctx context.Context, gauge pressure.Gauge) explain.Threshold {
	const victimsShown = 3
	threshold := thresholdOf(gauge)
	// Ranking by a disk signal scans every pod's files, which is worth it only when eviction is near.
	if threshold.Ranked = gauge.Known && (!gauge.Signal.OnDisk() || gauge.Headroom() < gauge.Limit()); !threshold.Ranked {
		return threshold
	}
	ranking := a.evictor.Ranking(ctx, gauge.Signal)
	for _, next := range ranking[:min(len(ranking), victimsShown)] {
		threshold.Victims = append(threshold.Victims, explain.Victim{
			Pod: podspec.FullName(next.Pod), Priority: podspec.Priority(next.Pod), Use: next.Use.Total, Request: next.Request,
		})
	}
	return threshold
}
