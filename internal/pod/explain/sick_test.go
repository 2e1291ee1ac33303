package explain

import (
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/redact"
	"cleat/internal/pod/vitals"
)

func limited(view *podview.Pod) {
	view.Pod.Spec.Containers[0].Resources.Limits = v1.ResourceList{v1.ResourceCPU: resource.MustParse("20m"), v1.ResourceMemory: resource.MustParse("32Mi")}
}

func TestAReadyPodMayBeSick(t *testing.T) {
	read := func(seconds int, r vitals.Reading) vitals.Chart {
		r.At = now
		return vitals.Begin(ago(seconds)).With(r)
	}
	blind := podview.Entry{Kind: plan.ProbeLiveness, Container: "main", CannotRun: true, Failure: podspec.Complaint{Words: "no such file"}}
	mended := blind
	mended.CannotRun = false
	starved := vitals.Begin(ago(61)).With(vitals.Reading{At: ago(60)}).
		With(vitals.Reading{At: now, Own: vitals.Quota{Periods: 600, ThrottledPeriods: 540, Time: 50 * time.Second}})
	for want, c := range map[string]struct {
		view    *podview.Pod
		chart   vitals.Chart
		settled bool
	}{
		"): the liveness probe of container main checks nothing (exec check).\nNo such file.": {view: ready(doing(blind))},
		"): it is running and Ready.\nIt waits for nothing.":                                  {view: ready(doing(mended)), settled: true},
		"): container main runs on, but has lost a process to the OOM killer.\nIt ran out of memory 3 times, the latest in the last 60s; its limit is 32Mi.": {
			view: ready(limited), chart: read(60, vitals.Reading{Kills: 3}),
		},
		"Also: container main runs on, but has lost a process to the OOM killer.\nIt ran out of memory in the last 24h; it has no limit": {
			view: ready(), chart: read(86400, vitals.Reading{Kills: 1}), settled: true,
		},
		"): container main is heavily throttled by its CPU limit of 20m.\nIn the last 60s it used up its quota in 90% of": {view: ready(limited), chart: starved},
		"): it was deleted": {view: ready(limited, deleted, doing(blind)), chart: starved},
	} {
		options := Options{Now: now, Vitals: func(*podview.Pod) map[string]vitals.Chart { return map[string]vitals.Chart{"main": c.chart} }}
		got := OfPod(c.view, options)
		if !strings.Contains(got.Text(false), want) || got.Settled != c.settled || (RowOf(c.view, options).Why == "") != c.settled {
			t.Errorf("want %q and settled %t, got %t:\n%s", want, c.settled, got.Settled, got.Text(false))
		}
	}
}

func TestTheTimelineShowsAnOutageAsOne(t *testing.T) {
	probed := func(began, failingSince, ended int, failure string) podview.Entry {
		entry := podview.Entry{Kind: plan.ProbeReadiness, Container: "main", Began: ago(began), Ended: ago(ended), Failure: podspec.Complaint{Output: failure}}
		if failure != "" {
			entry.FailingSince = ago(failingSince)
		}
		return entry
	}
	started := func(at int) podview.Entry {
		return podview.Entry{Kind: plan.StartContainer, Container: "main", Began: ago(at + 1), Ended: ago(at)}
	}
	lapsed := did(started(99), probed(99, 0, 97, ""), probed(97, 52, 50, "busy"))
	for name, c := range map[string]struct {
		view  *podview.Pod
		wants []string
	}{
		"over": {ready(lapsed, did(probed(50, 0, 10, ""))), []string{
			"Ready. Until 10s ago, container main was not ready for 40.0s.",
			"11:59:08.000 2.0s ProbeReadiness main failed: busy 11:59:10.000 40.0s NotReady main its readiness probe failed: busy",
		}},
		"going on": {
			ready(lapsed, waiting(plan.Wait{Cause: plan.WaitReadiness, Container: "main"}), doing(podview.Entry{Kind: plan.ProbeReadiness, Container: "main", Began: ago(50)})),
			[]string{"50.0s+ NotReady main its readiness probe failed: busy"},
		},
		"ended by a restart": {ready(lapsed, did(started(40), probed(40, 0, 10, ""))), []string{"slowest step of its start was ProbeReadiness main, at 30.0s"}},
	} {
		text := OfPod(c.view, Options{Now: now}).Text(false)
		for _, want := range c.wants {
			if !strings.Contains(strings.Join(strings.Fields(text), " "), want) {
				t.Errorf("%s: want %q in:\n%s", name, want, text)
			}
		}
	}
}

func TestACauseThatManyPodsShareIsTheNodesHeadline(t *testing.T) {
	rows := func(count int, cause podspec.Cause) (rows []Row) {
		for i := range count {
			view := ready(failing(plan.RunSandbox, cause, "said hunter2"))
			view.Pod.Name, view.Mask = fmt.Sprint("web-", i), view.Mask.With(&v1.Secret{Data: map[string][]byte{"password": []byte("hunter2")}})
			rows = append(rows, RowOf(view, Options{Now: now}))
		}
		return rows
	}
	for _, c := range []struct {
		rows    []Row
		healthy bool
		want    string
	}{
		{rows(3, podspec.DiskReadOnly), false, "n: 3 pods are held up by one cause: a file system is read-only.\nFor default/web-0: said " + redact.Hidden},
		{append(rows(3, podspec.DiskFull), rows(4, podspec.NetworkPluginFailed)...), false, "n: 4 pods are held up by one cause: the network plugin"},
		{append(rows(9, podspec.ImageNotFound), rows(3, podspec.DiskFull)...), false, "n: 3 pods are held up by one cause: the disk is full"},
		{rows(3, podspec.ImageNotFound), true, "n: it is Ready, but 3 pods are held up by one cause: the registry has no such image"},
		{rows(2, podspec.DiskFull), true, "n: it is Ready, and under no pressure"},
		{rows(5, ""), true, "n: it is Ready, and under no pressure"},
	} {
		if got := OfNode(NodeFacts{Name: "n"}, c.rows, now); !strings.HasPrefix(got.Text(false), "Node "+c.want) || got.Healthy != c.healthy {
			t.Errorf("want %q and healthy %t, got %t:\n%s", c.want, c.healthy, got.Healthy, got.Text(false))
		}
	}
}
