package agent

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/hardware"
	"cleat/internal/hardware/dra"
	"cleat/internal/kube"
	"cleat/internal/kube/certs"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/report"
	"cleat/internal/pod/worker"
	"cleat/internal/runtime/image/credential"
	"cleat/internal/runtime/launch"
	"cleat/internal/server"
	"cleat/internal/staticpod"
	"cleat/internal/volume/csi"
	"cleat/internal/volume/persistent"
	"cleat/internal/volume/pki"
	"cleat/internal/volume/projection"
)

// objects gives what pods refer to.
type objects interface {
	worker.Objects
	launch.Objects
	credential.Objects
}

type eventSink interface {
	worker.Events
	persistent.Recorder
}

// api is all that other parts have of the API server. connectAPI fills it in, or else doWithoutAPI.
type api struct {
	objects           objects
	bundles           projection.Bundles
	certificates      projection.Certificates
	events            eventSink
	pods              report.API // never called without a server, which alone can show a pod or the Node
	storage           persistent.API
	keptVolumes       persistent.Kept // nil without offline recovery
	driverObjects     csi.FollowObject
	reviewer          server.Reviewer
	mirror            func(ctx context.Context, namespace, name string) (*v1.Pod, error)
	claims            hardware.ClaimServer
	noController      bool
	certificateStates func() map[[2]string]int64
	// refreshNode brings the node manager's copy of the Node up to date.
	refreshNode func(context.Context) error
	explain     func(*explain.NodeFacts)
}

// connectAPI does not wait for the API server, which may be one of this node's static pods.
func (a *agent) connectAPI() (err error) {
	certs.RelinkClient(ClientOptions(a.cfg))
	if a.identity, err = certs.NewClient(ClientOptions(a.cfg)); err != nil {
		return err
	}
	if a.client, err = kube.New(a.identity.Config()); err != nil {
		return err
	}
	a.client.Observe(a.noteAPI)
	objects := kube.NewObjects(a.client)
	if a.cfg.ConfigMapAndSecretChangeDetectionStrategy != v1beta1.WatchChangeDetectionStrategy {
		objects.Poll(kube.Polling{Period: a.cfg.SyncFrequency.Duration, TTL: func() time.Duration {
			if a.cfg.ConfigMapAndSecretChangeDetectionStrategy == v1beta1.GetChangeDetectionStrategy {
				return 0
			}
			return kube.CacheTTL(a.node.Current())
		}})
	}
	events := report.NewEvents(a.client, a.cfg.NodeName, float32(*a.cfg.EventRecordQPS), int(a.cfg.EventBurst))
	events.NodeUID = func() types.UID { return a.node.Current().UID }
	issued := func(uid types.UID) { a.pods.DependencyChanged(uid, podspec.Dependency{Kind: podspec.OnCredentials}) }
	bundles, certificates := pki.NewBundles(a.client, issued), pki.NewCertificates(a.client, a.cfg.NodeName, events, issued)
	a.atExit(bundles.Close)
	a.atExit(certificates.Close)
	a.api = api{
		objects:           objects,
		bundles:           bundles,
		certificates:      certificates,
		certificateStates: certificates.States,
		events:            events,
		pods:              report.NewAPI(a.client),
		storage:           persistent.Server{Client: a.client},
		driverObjects:     csi.WatchObject(a.client, objects.KeptDriver),
		reviewer:          server.APIReviewer{Client: a.client},
		mirror:            a.client.Pod,
		refreshNode:       func(ctx context.Context) error { return a.reporter.Refresh(ctx) },
		explain:           a.explainAPI,
		claims:            dra.Server{Client: a.client, NodeName: a.cfg.NodeName},
	}
	a.background(func(ctx context.Context) { a.identity.Run(ctx, a.client) })
	a.background(a.identity.KeepStored)
	a.openOffline(objects, events)
	a.background(events.Run)
	return nil
}

func (a *agent) doWithoutAPI() error {
	a.api = api{
		objects:           kube.NoObjects{},
		bundles:           pki.NoServer{},
		certificates:      pki.NoServer{},
		events:            report.NewEventLog(a.cfg.NodeName),
		storage:           persistent.NoServer{},
		driverObjects:     csi.NoObject,
		reviewer:          server.NoReviewer{},
		mirror:            staticpod.NoMirror,
		refreshNode:       func(context.Context) error { return nil },
		explain:           func(*explain.NodeFacts) {},
		claims:            dra.NoServer{},
		noController:      true,
		certificateStates: func() map[[2]string]int64 { return nil },
	}
	return nil
}
