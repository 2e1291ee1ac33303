package shadow

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/selinux/go-selinux"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/host/userns"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/crispec"
	"cleat/internal/runtime/image"
	"cleat/internal/runtime/launch"
	"cleat/internal/shadow/judge"
	"cleat/internal/volume"
	"cleat/internal/volume/safefs"
)

// noteInputs watches the pod's objects, and notes when anything changes that a request is made from.
func (p *subject) noteInputs(ctx context.Context, latest news) {
	pod := latest.pod
	if latest.withdrawn || podspec.IsTerminal(pod.Status.Phase) && p.inputs == "" {
		return
	}
	var inputs strings.Builder
	fmt.Fprintln(&inputs, pod.Generation, pod.Labels, pod.Annotations)
	p.objects.Hold(pod, func(podspec.Dependency) { p.wake() })
	// An object that is missing has no version, which is a version too.
	for _, name := range podspec.GivenSecrets(pod) {
		secret, _ := p.objects.SecretFor(ctx, pod, name)
		p.mask = p.mask.With(secret)
		fmt.Fprintln(&inputs, cmp.Or(secret, &v1.Secret{}).ResourceVersion)
	}
	for c := range podspec.Containers(pod) {
		for _, name := range launch.EnvConfigMaps(c) {
			configMap, _ := p.objects.ConfigMapFor(ctx, pod, name)
			fmt.Fprintln(&inputs, cmp.Or(configMap, &v1.ConfigMap{}).ResourceVersion)
		}
	}
	services, _ := p.objects.Services(ctx, pod)
	for _, service := range services {
		fmt.Fprintln(&inputs, service.Name, service.Spec.ClusterIP, service.Spec.Ports)
	}
	if sum := judge.Sealed([]byte(inputs.String())); sum != p.inputs {
		p.inputs, p.steadySince = sum, time.Now()
	}
}

// inspect adds to a look what takes the request builder or the disk.
func (p *subject) inspect(ctx context.Context, look *judge.Look) {
	pod := crispec.Pod{Pod: look.Pod, UserIDs: userns.Read(p.Launch.Layout, p.uid)}
	if look.Pod.Spec.HostNetwork {
		pod.IPs = look.Node.IPs
	} else if len(look.Runtime.Sandboxes) > 0 {
		pod.IPs = look.Runtime.Sandboxes[0].IPs
	}
	if len(pod.IPs) == 0 { // a sandbox that has stopped has lost them
		for _, ip := range pod.Status.PodIPs {
			pod.IPs = append(pod.IPs, ip.IP)
		}
	}
	if podspec.IsTerminal(pod.Status.Phase) && !p.judge.New {
		return // its objects are not watched, and may long have changed
	}
	requests := judge.Requests{Pod: look.Pod, Mask: p.mask, SELinux: selinux.GetEnabled()}
	for _, sandbox := range look.Runtime.Sandboxes {
		if requests.Steady = sandbox.CreatedAt.After(p.steadySince); p.isUncompared(sandbox.ID) {
			p.compareSandbox(ctx, &requests, pod, sandbox)
		}
	}
	look.Unready = map[string]*podspec.Problem{}
	for c := range podspec.Containers(look.Pod) {
		instance := look.Runtime.Newest(c.Name)
		if instance == nil || !instance.Live() {
			p.findObstacle(ctx, look, pod, c)
		}
		if instance != nil && p.isUncompared(instance.ID) {
			requests.Steady = instance.CreatedAt.After(p.steadySince)
			p.compareInstance(ctx, &requests, pod, c, instance, look.Runtime)
		}
	}
	p.note(requests.Unjudged...)
	look.Found = requests.Found
	if slices.ContainsFunc(look.Runtime.Instances, func(i plan.Instance) bool { return i.Live() }) && pod.DeletionTimestamp == nil {
		look.Found = slices.Concat(look.Found, p.compareVolumes(ctx, look.Pod), p.compareCgroup(look))
	}
	for id := range p.compared {
		if look.Runtime.Instance(id) == nil && look.Runtime.Sandbox(id) == nil {
			delete(p.compared, id)
		}
	}
}

func (p *subject) isUncompared(id string) bool {
	was := p.compared[id]
	p.compared[id] = true
	return !was
}

func (p *subject) launcher(held *runtimeapi.ContainerConfig, files unwritten) *launch.Launcher {
	return p.launch.With(placedVolumes{p, held}, files)
}

// heldConfig reads the request that containerd keeps, and shows to whoever asks for details.
func heldConfig[T any](info map[string]string) *T {
	var details struct{ Config *T }
	_ = json.Unmarshal([]byte(info["info"]), &details) // Other runtimes have none.
	return details.Config
}

func (p *subject) compareSandbox(ctx context.Context, r *judge.Requests, pod crispec.Pod, sandbox plan.Sandbox) {
	reply, err := p.runtime.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: sandbox.ID, Verbose: true})
	held := heldConfig[runtimeapi.PodSandboxConfig](reply.GetInfo())
	if err != nil || held == nil {
		p.note(judge.GapNoConfig)
		return
	}
	p.count(func(r *judge.Report) { r.Requests++ })
	if ours, err := p.launcher(nil, nil).Sandbox(ctx, pod, sandbox.Attempt); err != nil {
		r.Refused("", err)
	} else {
		r.Sandbox(held, ours.Config)
	}
}

func (p *subject) compareInstance(ctx context.Context, r *judge.Requests, pod crispec.Pod, c *v1.Container, instance *plan.Instance, runtime plan.Runtime) {
	if p.needsHardware(pod.Pod) {
		p.note(judge.GapHardware)
		return
	}
	reply, err := p.runtime.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: instance.ID, Verbose: true})
	held := heldConfig[runtimeapi.ContainerConfig](reply.GetInfo())
	if err != nil || held == nil {
		p.note(judge.GapNoConfig)
		return
	}
	wanted := crispec.Instance{Container: c, Attempt: instance.Attempt}
	for _, ephemeral := range pod.Spec.EphemeralContainers {
		if target := runtime.Newest(ephemeral.TargetContainerName); ephemeral.Name == c.Name && target != nil {
			wanted.TargetID = target.ID
		}
	}
	if wanted.Images, err = p.imagesOf(ctx, pod.Pod, c); err != nil || len(pod.IPs) == 0 {
		p.note(judge.GapChanged)
		return
	}
	p.count(func(r *judge.Report) { r.Requests++ })
	files := unwritten{}
	ours, err := p.launcher(held, files).Container(ctx, pod, wanted)
	if err != nil {
		r.Refused(c.Name, err)
		return
	}
	r.Container(c, held, ours)
	if instance.Live() {
		r.Found = append(r.Found, p.compareHosts(files)...)
	}
}

func (p *subject) needsHardware(pod *v1.Pod) bool {
	pins := (p.Host.StaticCPU || p.Host.StaticMemory) && podspec.QOS(pod) == v1.PodQOSGuaranteed
	for name := range podspec.Requests(pod) {
		pins = pins || podspec.IsExtended(name)
	}
	return pins || len(pod.Spec.ResourceClaims) > 0
}

var errNoImage = errors.New("the image is not on the node")

func (p *subject) imagesOf(ctx context.Context, pod *v1.Pod, c *v1.Container) (crispec.Images, error) {
	return image.Gather(pod, c, func(name string, _ v1.PullPolicy) (*runtimeapi.Image, error) {
		reply, err := p.images.ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: name}})
		if err == nil && reply.GetImage() == nil {
			err = errNoImage
		}
		return reply.GetImage(), err
	})
}

// findObstacle asks what would keep cleat from making a container that upstream has not made.
func (p *subject) findObstacle(ctx context.Context, look *judge.Look, pod crispec.Pod, c *v1.Container) {
	if len(look.Runtime.Sandboxes) == 0 || podspec.IsTerminal(pod.Status.Phase) {
		return
	}
	images, err := p.imagesOf(ctx, pod.Pod, c)
	if err != nil {
		look.Unready[c.Name] = nil
	} else if _, err := p.launcher(nil, unwritten{}).Container(ctx, pod, crispec.Instance{Container: c, Images: images}); err != nil {
		look.Unready[c.Name] = podspec.ProblemOf(err, "")
	} else if c.ImagePullPolicy == v1.PullAlways {
		look.Unready[c.Name] = nil
	}
}

// placedVolumes says where cleat would have a pod's own volumes. For a persistent one it takes upstream's word.
type placedVolumes struct {
	*subject
	held *runtimeapi.ContainerConfig // may be nil
}

func (v placedVolumes) Source(_ context.Context, pod *v1.Pod, container string, index int, mount *v1.VolumeMount, subPath string) (crispec.VolumeSource, error) {
	if source, own := volume.PreviewSource(v.Launch.Layout, pod, podspec.Volume(pod, mount.Name), container, index, subPath); own {
		return source, nil
	}
	v.note(judge.GapPersistent)
	for _, held := range v.held.GetMounts() {
		if path.Join("/", held.ContainerPath) == path.Join("/", mount.MountPath) {
			return crispec.VolumeSource{HostPath: held.HostPath, ReadOnly: held.Readonly, Relabel: held.SelinuxRelabel}, nil
		}
	}
	return crispec.VolumeSource{}, nil
}

func (v placedVolumes) Device(pod *v1.Pod, volumeName string) (string, error) {
	v.note(judge.GapPersistent)
	c, _ := podspec.Container(pod, v.held.GetMetadata().GetName())
	for _, held := range v.held.GetDevices() {
		if slices.ContainsFunc(c.VolumeDevices, func(d v1.VolumeDevice) bool {
			return d.Name == volumeName && path.Join("/", d.DevicePath) == path.Join("/", held.ContainerPath)
		}) {
			return held.HostPath, nil
		}
	}
	return "", nil
}

func (v placedVolumes) ReadFile(pod *v1.Pod, volumeName, file string, limit int64) ([]byte, error) {
	source, own := volume.PreviewSource(v.Launch.Layout, pod, podspec.Volume(pod, volumeName), "", 0, "")
	if !own {
		return nil, fs.ErrNotExist
	}
	return safefs.ReadFile(source.HostPath, file, limit)
}
