package agent

import (
	"context"
	"fmt"
	"os"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/hardware"
	"cleat/internal/hardware/checkpoint"
	"cleat/internal/hardware/deviceplugin"
	"cleat/internal/hardware/dra"
	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/podresources"
)

// openHardware precedes the Node's first write, which must name the devices of the last run.
func (a *agent) openHardware(deviceDir string) stage {
	return func() error {
		machine, err := hardware.Inspect(PlacementOptions(a.cfg), os.DirFS("/sys"))
		if err != nil {
			return err
		}
		if checkpoint.NeverUsed(a.cfg.Layout.Root, deviceDir) {
			a.node.SetRemade()
		}
		files, stored, err := checkpoint.Open(a.cfg.Layout.Root, deviceDir, machine)
		if err != nil {
			return fmt.Errorf("reading the assigned devices, CPUs, memory and claims: %w", err)
		}
		a.background(files.Keep)
		a.hardware = hardware.New(hardware.Options{
			Context: a.ctx, Scheduler: a.scheduler, Machine: machine, Checkpoint: stored, Store: files, Claims: a.api.claims, Workers: a.pods,
			NoHealth: !a.cfg.Gate("ResourceHealthStatus"), NoHealthMessages: !a.cfg.Gate("ResourceHealthStatusMessage"),
			Node: func() inventory.Node {
				return inventory.Node{Allocatable: a.node.Current().Status.Allocatable, LacksCDI: a.facts.lacksCDI.Load()}
			},
			Offer: func(capacity, allocatable v1.ResourceList) {
				a.node.SetDevices(capacity, allocatable)
				a.learnNode()
			},
		})
		return nil
	}
}

// serveHardware opens the sockets that plugins and monitors call. Most pods need neither, so the node goes on without.
func (a *agent) serveHardware() error {
	a.background(func(ctx context.Context) { deviceplugin.Serve(ctx, deviceplugin.Dir, a.hardware) })
	options := podresources.Options{
		Pods: a.pods, Inventory: a.hardware.Inventory, ListFinished: !a.cfg.Gate("KubeletPodResourcesListUseActivePods"),
		NoGet: !a.cfg.Gate("KubeletPodResourcesGet"), NoClaims: !a.cfg.Gate("KubeletPodResourcesDynamicResources"),
	}
	a.background(func(ctx context.Context) { podresources.Serve(ctx, a.cfg.Layout.Root, options) })
	return nil
}

// findResourceSlices starts the clock for the DRA drivers that left while no agent ran.
func (a *agent) findResourceSlices() error {
	server := dra.Server{Client: a.client, NodeName: a.cfg.NodeName}
	a.background(func(ctx context.Context) { server.FindSlices(ctx, a.hardware.SlicesFound) })
	return nil
}
