package sim

import (
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/test/sim/containerd"
)

// ConfigMaps, the volumes that are made from them, and images: what a start needs, and may have to wait for.

// debugVolume is mounted only by ephemeral containers. Each volume is named after its ConfigMap.
const debugVolume = "debug"

var configMaps = []string{"token", "settings", debugVolume}

// sources is the truth about the things outside the pods that they are made from.
type sources struct {
	versions map[string]int           // of each ConfigMap
	missing  map[string]time.Duration // until when
	images   map[string]bool          // those on the node
}

// projection is a volume's files. A refresh replaces them all, so a subPath that was bound before is left dangling.
type projection struct {
	version, writes int
	vanished        time.Duration
}

// binding is what the agent last found of a container's mount.
type binding struct {
	writes int
	at     time.Duration
}

type mountKey struct{ container, volume string }

func configMapVolume(name string) v1.Volume {
	source := &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: name}}
	return v1.Volume{Name: name, VolumeSource: v1.VolumeSource{ConfigMap: source}}
}

func (w *world) configMapChanged(name string) {
	dependency := podspec.Dependency{Kind: podspec.OnConfigMap, Name: name}
	w.versions[name]++
	w.changed("", dependency)
	if a := w.agent; a != nil {
		for _, uid := range slices.Sorted(maps.Keys(a.held)) {
			a.held[uid](dependency)
		}
	}
}

func (w *world) hideConfigMap(name string, length time.Duration) {
	w.missing[name] = max(w.missing[name], w.Elapsed()+length)
	w.configMapChanged(name)
	w.After(length, func() { w.configMapChanged(name) })
}

func (w *world) removeConfigMap() string {
	name, length := pick(w, configMaps...), w.Between(time.Second, 40*time.Second)
	w.hideConfigMap(name, length)
	return name + " for " + length.String()
}

// editConfigMap comes in bursts, so that some edit falls within a start.
func (w *world) editConfigMap() string {
	name, length := pick(w, configMaps[:2]...), w.Between(0, 3*time.Second)
	for at := time.Duration(0); at < length; at += w.Between(20*time.Millisecond, 400*time.Millisecond) {
		w.After(at, func() { w.configMapChanged(name) })
	}
	w.configMapChanged(name)
	if w.Chance(0.5) {
		w.killContainer()
	}
	return name
}

func (w *world) readConfigMap(name string) error {
	if w.Elapsed() < w.missing[name] {
		return podspec.Awaiting(podspec.Dependency{Kind: podspec.OnConfigMap, Name: name}, podspec.ObjectMissing, "configmap %q not found", name)
	}
	return nil
}

func (w *world) project(held *holdings, volume *v1.Volume) error {
	if err := w.readConfigMap(volume.ConfigMap.Name); err != nil {
		return err
	}
	files := held.projections[volume.Name]
	if version := w.versions[volume.ConfigMap.Name]; version != files.version || !held.volumes[volume.Name] {
		files.version, files.writes = version, files.writes+1
	}
	held.projections[volume.Name] = files
	return nil
}

// removeVolume is somebody's cleaning up of a pod's folder.
func (w *world) removeVolume() string {
	s := w.someSandbox()
	if s == nil {
		return nothing
	}
	held, name := w.holdingsOf(uidOf(s)), pick(w, configMaps[:2]...)
	if !held.volumes[name] {
		return nothing
	}
	files := held.projections[name]
	files.vanished = w.Elapsed()
	held.projections[name] = files
	if delete(held.volumes, name); w.Chance(0.7) {
		if c := w.alive(uidOf(s)); c != nil {
			w.runtime.Exit(c, 1)
		}
	}
	return string(uidOf(s)) + "/" + name
}

func isProjected(pod *v1.Pod, mount v1.VolumeMount) bool {
	return podspec.Volume(pod, mount.Name).ConfigMap != nil
}

// bind is the launcher's look at a container's volumes, and its making of their subPaths.
func (w *world) bind(pod *v1.Pod, c *v1.Container) error {
	held := w.holdingsOf(pod.UID)
	for _, mount := range c.VolumeMounts {
		if isProjected(pod, mount) && !held.volumes[mount.Name] {
			return podspec.Awaiting(podspec.Dependency{Kind: podspec.OnVolume, Name: mount.Name}, podspec.VolumeVanished, "volume %q has vanished", mount.Name)
		}
		held.bindings[mountKey{c.Name, mount.Name}] = binding{held.projections[mount.Name].writes, w.Elapsed()}
	}
	return nil
}

// checkMounts judges a start. The agent cannot know of what vanishes during the call, nor hold a refresh back for a
// call that it has given up on.
func (w *world) checkMounts(c *containerd.Container, story *story) {
	uid := uidOf(c.Sandbox)
	spec, _ := podspec.Container(story.pod, c.Name())
	held, called := w.holdingsOf(uid), w.fateOf(c.ID).startCalled
	for _, mount := range spec.VolumeMounts {
		files, bound := held.projections[mount.Name], held.bindings[mountKey{c.Name(), mount.Name}]
		switch {
		case files.vanished >= called:
		case !held.volumes[mount.Name] && isProjected(story.pod, mount):
			w.broke(MountsWhole, "%v starts without volume %s", c, mount.Name)
		case mount.SubPath != "" && bound.writes != files.writes && !w.fateOf(c.ID).startGivenUp():
			w.broke(MountsWhole, "%v starts with a file of volume %s that was replaced after %v", c, mount.Name, bound.at)
		}
	}
}

// failRegistry also prunes the node's images, or no pull would notice.
func (w *world) failRegistry() string {
	clear(w.images)
	length := w.last(registryDown, time.Minute)
	if w.Chance(0.5) {
		w.After(w.Between(0, length), func() {
			w.images["image"] = true
			w.count(imageTurnsUp, "")
		})
	}
	return "for " + length.String()
}

func (w *world) pull(image string) error {
	if !w.images[image] && w.holds(registryDown) {
		return errTimeout
	}
	w.images[image] = true
	return nil
}

func (w *world) findImage(uid types.UID, c *v1.Container) bool {
	w.Steps[plan.FindImage]++
	if w.images[c.Image] {
		w.changed(uid, podspec.Dependency{Kind: onImage, Name: c.Name})
	}
	return w.images[c.Image]
}
