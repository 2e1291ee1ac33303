package sim

import (
	"time"

	"cleat/internal/pod/plan"
)

// nothing is what an action returns if it found nothing to act on.
const nothing = "nothing"

// action is a fault or an edit that happens at a moment of its own. It returns what it acted on.
type action struct {
	Fault
	weight float64
	always bool // in every seed
	do     func(*world) string
}

// Faults that last for a while.
const (
	apiOutage    Fault = "API server is down"
	watchStalls  Fault = "watch goes stale"
	diskFull     Fault = "disk is full"
	networkDown  Fault = "pod network is not ready"
	busyWriter   Fault = "another writer keeps getting in first"
	registryDown Fault = "registry is down"
	powerOff     Fault = "node reboots"
)

func actions() []action {
	lasting := func(fault Fault) action {
		return action{fault, 1, false, func(w *world) string {
			length := w.last(fault, 30*time.Second)
			w.nodeChanged()
			w.After(length, w.nodeChanged)
			return "for " + length.String()
		}}
	}
	return append([]action{
		{"pod is created", 4, true, (*world).createPod},
		{"pod is deleted", 2, true, (*world).deletePod},
		{"pod is replaced under its name", 1.5, false, (*world).replacePod},
		{"image is changed", 2, false, (*world).changeImage},
		{"pod is resized", 8, false, (*world).resizePod},
		{"memory limit is lowered below use", 4, false, (*world).shrinkBelowUse},
		{"ephemeral container is added", 1, false, (*world).addEphemeral},
		{"labels change", 1, false, (*world).touchPod},
		{"ConfigMap is missing for a while", 1.5, false, (*world).removeConfigMap},
		{"ConfigMap is edited again and again", 2, false, (*world).editConfigMap},
		{"foreign condition is written", 1.5, false, (*world).writeGate},
		{"controller marks a pod unready", 1, false, (*world).markUnready},
		{"controller marks a pod failed", 0.3, false, (*world).markFailed},
		{"manifest is added or edited", 3, false, (*world).editManifest},
		{"manifest is removed", 1, false, (*world).removeManifest},
		{"mirror is deleted", 1, false, (*world).deleteMirror},

		{"agent crashes", 3, false, func(w *world) string { return w.crash(w.Between(0, 10*time.Second)) }},
		{powerOff, 1, false, func(w *world) string { return w.reboot(false) }},
		{"node reboots and the runtime loses its records", 0.3, false, func(w *world) string { return w.reboot(true) }},
		{"node shuts down gracefully", 0.5, false, (*world).shutDown},
		{"pod is restarted by hand", 1.5, false, (*world).restartByHand},
		{"runtime restarts", 1.5, false, (*world).restartRuntime},
		{"sandbox dies", 2, false, (*world).killSandbox},
		{"sandbox is removed behind the agent's back", 0.7, false, (*world).removeSandbox},
		{"container is killed", 2, false, (*world).killContainer},
		{"container is removed behind the agent's back", 1, false, (*world).removeContainer},
		{"container's memory grows", 4, false, (*world).growMemory},
		{"volume vanishes", 1.5, false, (*world).removeVolume},
		{registryDown, 1, false, (*world).failRegistry},
		{"probe fails", 2, false, func(w *world) string {
			return w.sicken(pick(w, plan.ProbeStartup, plan.ProbeReadiness, plan.ProbeLiveness))
		}},
		{"daemons take the node's memory", 1, false, (*world).squeezeMemory},
		{"files or images fill the node's disk", 1, false, (*world).squeezeDisk},
		{"pod writes files", 1.5, false, (*world).writeFiles},
		{pluginDown, 1.5, false, (*world).restartPlugin},
		{pluginDoubled, 1, false, (*world).doublePlugin},
		{gpuSickens, 1.5, false, (*world).sickenGPU},
		{draDriverDown, 1, false, (*world).restartDRADriver},
		{"allocatable changes", 0.7, false, (*world).changeAllocatable},
		{"record is damaged", 0.5, false, (*world).damageRecord},
		{"clock steps", 1, false, (*world).stepClock},
		{"watch breaks and lists again", 1, false, (*world).breakWatch},
		lasting(apiOutage), lasting(watchStalls), lasting(busyWriter), lasting(diskFull), lasting(networkDown),
	}, storageActions()...)
}
