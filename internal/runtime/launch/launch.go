// Package launch is the shell around crispec: it looks up what a request to the runtime refers to, and
// writes the files that the request names.
package launch

import (
	"context"
	"errors"
	"fmt"
	"sync"

	v1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/lru"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/crispec"
)

// Objects reads what pods refer to in the API. A missing object gives the API's NotFound error.
type Objects interface {
	ConfigMapFor(ctx context.Context, pod *v1.Pod, name string) (*v1.ConfigMap, error)
	SecretFor(ctx context.Context, pod *v1.Pod, name string) (*v1.Secret, error)
	// Services includes the API server's own, whatever the namespace. KnownServices does not wait for an answer.
	Services(ctx context.Context, pod *v1.Pod) ([]*v1.Service, error)
	KnownServices(namespace string) []*v1.Service
	RuntimeClass(ctx context.Context, name string) (*nodev1.RuntimeClass, error)
}

// Volumes knows where a pod's volumes are on the node.
type Volumes interface {
	// Source also makes the bind mount for a subPath.
	Source(ctx context.Context, pod *v1.Pod, container string, mountIndex int, mount *v1.VolumeMount, subPath string) (crispec.VolumeSource, error)
	Device(pod *v1.Pod, volumeName string) (hostPath string, err error)
	// ReadFile reads beneath the volume. A missing file gives fs.ErrNotExist.
	ReadFile(pod *v1.Pod, volumeName, path string, limit int64) ([]byte, error)
}

// Options is what a Launcher draws on. No function does I/O, and only Hardware may be nil.
type Options struct {
	Settings Settings
	Objects  Objects
	Volumes  Volumes
	Files    Files
	Recorder podspec.Recorder

	Capacity  v1.ResourceList // of the machine, with every huge page size
	SwapBytes int64

	Allocatable  func() v1.ResourceList
	HostIPs      func() []string
	CgroupParent func(pod *v1.Pod) string
	Hardware     func(uid types.UID, container string) crispec.Hardware
	// RuntimeStatus returns nil until the runtime has answered.
	RuntimeStatus func() *runtimeapi.StatusResponse
}

// Launcher builds requests for any number of pods at once. It keeps nothing that a pod depends on,
// so it serves an adopted pod like any other.
type Launcher struct {
	options   Options
	fixed     func() crispec.NodeSettings
	nodeHosts string
	warned    *lru.Cache
}

// rememberedWarnings covers the pods that start at about the same time. Forgetting costs one repeated event.
const rememberedWarnings = 256

// New makes a Launcher. It does no I/O.
func New(options Options) *Launcher {
	if options.Hardware == nil {
		options.Hardware = func(types.UID, string) crispec.Hardware { return crispec.Hardware{} }
	}
	return &Launcher{
		options:   options,
		fixed:     sync.OnceValue(func() crispec.NodeSettings { return describeNode(options, "/sys") }),
		nodeHosts: "/etc/hosts",
		warned:    lru.New(rememberedWarnings),
	}
}

// With returns a Launcher like this one, with other volumes and files.
func (l *Launcher) With(volumes Volumes, files Files) *Launcher {
	other := *l
	other.options.Volumes, other.options.Files = volumes, files
	return &other
}

func (l *Launcher) node() *crispec.NodeSettings {
	node := l.fixed()
	node.IPs, node.Allocatable, node.Runtime = l.options.HostIPs(), l.options.Allocatable(), l.options.RuntimeStatus()
	return &node
}

// Sandbox builds the request for a pod's sandbox and makes the pod's log folder.
func (l *Launcher) Sandbox(ctx context.Context, pod crispec.Pod, attempt int32) (*runtimeapi.RunPodSandboxRequest, error) {
	request, err := l.sandbox(ctx, pod, attempt)
	return request, asProblem(crispec.ReasonSandbox, err)
}

func (l *Launcher) sandbox(ctx context.Context, pod crispec.Pod, attempt int32) (*runtimeapi.RunPodSandboxRequest, error) {
	facts := crispec.SandboxFacts{Attempt: attempt, CgroupParent: l.options.CgroupParent(pod.Pod)}
	var err error
	if facts.Handler, err = l.handler(ctx, pod.Pod); err != nil {
		return nil, err
	}
	if path := l.options.Settings.ResolverConfig; path != "" && pod.Spec.DNSPolicy != v1.DNSNone {
		content, err := readNodeFile(path)
		if err != nil {
			return nil, fmt.Errorf("read resolvConf: %w", err)
		}
		facts.Resolver = crispec.ParseResolver(content)
	}
	request, warnings, err := crispec.Sandbox(l.node(), pod, facts)
	if err != nil {
		return nil, err
	}
	l.warnOnce(pod.Pod, warnings)
	if err := l.options.Files.MakeDir(request.Config.LogDirectory, logDirMode); err != nil {
		return nil, err
	}
	return request, nil
}

func (l *Launcher) warnOnce(pod *v1.Pod, warnings []crispec.Warning) {
	type said struct {
		uid types.UID
		crispec.Warning
	}
	for _, warning := range warnings {
		if _, repeated := l.warned.Get(said{pod.UID, warning}); !repeated {
			l.warned.Add(said{pod.UID, warning}, nil)
			l.options.Recorder.Pod(pod, "", v1.EventTypeWarning, warning.Reason, warning.Message)
		}
	}
}

func (l *Launcher) handler(ctx context.Context, pod *v1.Pod) (string, error) {
	name := ptr.Deref(pod.Spec.RuntimeClassName, "")
	if name == "" {
		return "", nil
	}
	class, err := l.options.Objects.RuntimeClass(ctx, name)
	if apierrors.IsNotFound(err) {
		return "", podspec.Awaiting(podspec.Dependency{Kind: podspec.OnRuntimeClass, Name: name}, "", "get RuntimeClass %q: %v", name, err)
	}
	if err != nil {
		return "", fmt.Errorf("get RuntimeClass %q: %w", name, err)
	}
	return class.Handler, nil
}

// Resources is what an in-place resize sends.
func (l *Launcher) Resources(pod *v1.Pod, c *v1.Container) *runtimeapi.LinuxContainerResources {
	return crispec.Resources(l.node(), pod, c, l.options.Hardware(pod.UID, c.Name))
}

// SandboxResources tells the runtime the pod's new size.
func (l *Launcher) SandboxResources(pod *v1.Pod, envelope podspec.Envelope) *runtimeapi.UpdatePodSandboxResourcesRequest {
	return crispec.SandboxResources(l.node(), pod, envelope)
}

// asProblem gives a reason to an error that has none. A cancelled step is no problem of the pod's.
func asProblem(reason string, err error) error {
	if err == nil || errors.Is(err, context.Canceled) {
		return err
	}
	return podspec.ProblemOf(err, reason)
}
