package agent

import (
	"context"

	"cleat/internal/config"
	"cleat/internal/hardware/deviceplugin"
)

// stage builds or starts some parts. It may use what the earlier stages built.
type stage func() error

// Run is the node agent. It returns when the context ends, and leaves every pod running.
func Run(ctx context.Context, cfg *config.Config) error {
	a := newAgent(ctx, cfg)
	if cfg.Kubeconfig == "" {
		return a.run(a.standaloneNode())
	}
	return a.run(a.clusterNode())
}

// Each mode is a list of stages, which is its whole start order. No stage and no other package asks which mode it is in.

// clusterNode stands in for a kubelet that has a kubeconfig.
func (a *agent) clusterNode() []stage {
	return []stage{
		a.takeLock,
		a.takeOver,
		a.readMachine,
		a.startRecording,
		a.prepareHost,
		a.connectAPI,
		a.connectRuntime,
		a.openLedger,
		a.startNode,
		a.reportNode,
		a.startExplaining,
		a.openHardware(deviceplugin.Dir),
		a.openPluginFolders,
		a.serveHardware,
		a.findResourceSlices,
		a.watchHost,
		a.prepareCgroups, // waits for the runtime, which names the driver
		a.openVolumes,
		a.keepCSINode,
		a.openLogs,
		a.openImages,
		a.openStaticPods,
		a.watchPlugins,
		a.openMeters,
		a.startFleet, // waits until all that is on the node is known
		a.protectNode,
		a.watchShutdown,
		a.routeStatistics,
		a.loadServingCertificate,
		a.rotateServingCertificate,
		a.buildServer,
		a.openPorts,
		a.servePodsAPI,
		a.followStaticPods,
		a.followAPIPods,
		a.routeOffline,
		a.recallPods,
		a.announceReady,
	}
}

// standaloneNode stands in for a kubelet that has none, and runs static pods alone.
func (a *agent) standaloneNode() []stage {
	return []stage{
		a.takeLock,
		a.takeOver,
		a.readMachine,
		a.startRecording,
		a.prepareHost,
		a.doWithoutAPI,
		a.connectRuntime,
		a.openLedger,
		a.startNode,
		a.startExplaining,
		a.openHardware(deviceplugin.Dir),
		a.openPluginFolders,
		a.serveHardware,
		a.watchHost,
		a.prepareCgroups,
		a.openVolumes,
		a.openLogs,
		a.openImages,
		a.openStaticPods,
		a.watchPlugins,
		a.openMeters,
		a.startFleet,
		a.protectNode,
		a.watchShutdown,
		a.routeStatistics,
		a.loadServingCertificate,
		a.buildServer,
		a.openPorts,
		a.servePodsAPI,
		a.followStaticPods,
		a.leaveAPIPods,
		a.announceReady,
	}
}

// privateNode may share its machine with a real agent. It touches no machine-wide setting, and listens only in its own network.
func (a *agent) privateNode(p *Private) []stage {
	return []stage{
		a.readMachine,
		a.startRecording,
		a.doWithoutAPI,
		p.takeObjects,
		a.connectRuntime,
		a.openLedger,
		a.startNode,
		a.startExplaining,
		a.openHardware(a.cfg.Layout.State()),
		a.prepareCgroups,
		a.openVolumes,
		a.openLogs,
		a.openImages,
		a.openStaticPods,
		a.openMeters,
		a.startFleet,
		a.protectNode,
		a.buildServer, // for the local socket
		p.routeServices,
		a.leaveAPIPods,
	}
}
