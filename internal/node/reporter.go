package node

import (
	"context"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/kube"
	"cleat/internal/pod/podspec"
)

// ReporterOptions say whether and how often the Node and its lease are written.
type ReporterOptions struct {
	RegisterNode                                         bool
	NodeLeaseDurationSeconds                             int32
	NodeStatusUpdateFrequency, NodeStatusReportFrequency time.Duration
	NodeStatusMaxImages                                  int32 // negative for all
}

// ReporterParts is what a Reporter needs from the rest of the agent.
type ReporterParts struct {
	Client     *kube.Client
	Recorder   podspec.Recorder
	ListImages func(ctx context.Context) ([]*runtimeapi.Image, error)
}

// Reporter keeps the API server's Node as a Manager wants it, and tells the Manager what others have written.
type Reporter struct {
	*Manager
	ReporterParts
	reporting ReporterOptions
}

// NewReporter does no I/O.
func NewReporter(m *Manager, options ReporterOptions, parts ReporterParts) *Reporter {
	return &Reporter{m, parts, options}
}

// Run registers the Node and keeps it and its lease up to date, until the context ends.
func (r *Reporter) Run(ctx context.Context) {
	var group sync.WaitGroup
	defer group.Wait()
	r.Recorder.Node(v1.EventTypeNormal, "Starting", "Starting cleat.")
	group.Go(func() { r.watch(ctx) })
	group.Go(func() { r.keepStatus(ctx) })
	group.Go(func() { r.keepLease(ctx) })
	group.Go(func() { r.keepImages(ctx) })
}

// Refresh reads the Node anew, for a decision that must not rest on a lagging watch.
func (r *Reporter) Refresh(ctx context.Context) error {
	_, err := r.call(ctx, r.Client.Core().Get().Name(r.options.NodeName))
	return err
}

func (r *Reporter) watch(ctx context.Context) {
	what := kube.Selection{Resource: "nodes", Name: r.options.NodeName, Fresh: true}
	kube.Follow(ctx, r.Client, what, kube.Handler[*v1.Node]{
		Listed: func(all []*v1.Node) {
			// Taken even if it is older than a reply: the watch goes on from here, and so a restore of etcd shows.
			r.edit(func() {
				if r.stored, r.absent = nil, len(all) == 0; !r.absent {
					r.stored = all[0]
				}
			})
		},
		Changed: r.saw,
		Deleted: func(node *v1.Node) {
			r.edit(func() {
				if r.stored == nil || r.stored.UID == node.UID {
					r.stored, r.absent = nil, true
				}
			})
		},
	})
}

func (r *Reporter) saw(node *v1.Node) {
	r.edit(func() {
		if r.stored != nil {
			if order, err := resourceversion.CompareResourceVersion(node.ResourceVersion, r.stored.ResourceVersion); order <= 0 && err == nil {
				return
			}
		}
		r.stored, r.absent = node, false
	})
}
