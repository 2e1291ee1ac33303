// Package image gets images onto the node, decides which pods may use those that are there, and removes the unused.
package image

import (
	"cmp"
	"context"
	_ "crypto/sha256" // the digests that an image name may have
	_ "crypto/sha512"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/distribution/reference"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/base/metrics"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri"
	"cleat/internal/runtime/crispec"
	"cleat/internal/runtime/image/credential"
)

// Options are the settings of pulls.
type Options struct {
	// Root is the agent's folder, which has the records of pulls.
	Root        string
	Credentials credential.Options

	SerializeImagePulls            bool
	MaxParallelImagePulls          int32 // 0 for no limit
	RegistryPullQPS, RegistryBurst int32 // likewise

	ImagePullCredentialsVerificationPolicy v1beta1.ImagePullCredentialsVerificationPolicy
	PreloadedImagesVerificationAllowlist   []string

	OfflineRecovery bool
}

// Manager implements worker.Images.
type Manager struct {
	images      runtimeapi.ImageServiceClient
	credentials *credential.Finder
	events      podspec.Recorder
	changed     func()
	access      *access
	pulls       *pulls

	mu       sync.Mutex
	lastUsed map[string]time.Time // by image ID
}

// New makes a Manager without calling the runtime. It calls changed when an image has come or gone.
func New(options Options, images runtimeapi.ImageServiceClient, objects credential.Objects, events podspec.Recorder, changed func()) (*Manager, error) {
	credentials, err := credential.NewFinder(options.Credentials, objects)
	if err != nil {
		return nil, err
	}
	access, err := openAccess(options)
	if err != nil {
		return nil, fmt.Errorf("reading the records of image pulls: %w", err)
	}
	return &Manager{
		images: images, credentials: credentials, events: events, changed: changed,
		access: access, pulls: newPulls(options), lastUsed: map[string]time.Time{},
	}, nil
}

// name is an image's name in the forms that are needed of it.
type name struct {
	given      string // as in the pod: busybox
	tagged     string // for the runtime, which has its own idea of the default registry: busybox:latest
	short      string // for pull records: busybox
	repository string // for credentials: docker.io/library/busybox
	full       string // as the runtime lists it: docker.io/library/busybox:latest
}

func parseName(given string) (name, error) {
	full, err := reference.ParseDockerRef(given)
	if err != nil {
		return name{}, err
	}
	n := name{given: given, tagged: given, short: given, repository: full.Name(), full: full.String()}
	if literal, err := reference.Parse(given); err == nil {
		if named, ok := literal.(reference.Named); ok {
			n.short = named.Name()
		}
	}
	if n.short == given {
		n.tagged += ":latest"
	}
	return n, nil
}

func (n name) registry() string {
	host, _, _ := strings.Cut(n.repository, "/")
	return host
}

// request is one pod's need of one image.
type request struct {
	name
	pod       *v1.Pod
	container string
	sandbox   *runtimeapi.RunPodSandboxRequest
}

func (r *request) spec(image string) *runtimeapi.ImageSpec {
	return &runtimeapi.ImageSpec{
		Image: image, UserSpecifiedImage: r.given, Annotations: r.pod.Annotations, RuntimeHandler: r.sandbox.GetRuntimeHandler(),
	}
}

// Ensure pulls, as their policies ask, the container's image and those of the image volumes that it mounts.
func (m *Manager) Ensure(ctx context.Context, pod *v1.Pod, c *v1.Container, sandbox *runtimeapi.RunPodSandboxRequest) (crispec.Images, error) {
	r := request{pod: pod, container: c.Name, sandbox: sandbox}
	return Gather(pod, c, func(given string, policy v1.PullPolicy) (*runtimeapi.Image, error) {
		return m.ensure(ctx, r, given, policy)
	})
}

// Gather gets the container's image, and those of the image volumes that it mounts.
func Gather(pod *v1.Pod, c *v1.Container, get func(given string, policy v1.PullPolicy) (*runtimeapi.Image, error)) (crispec.Images, error) {
	image, err := get(c.Image, c.ImagePullPolicy)
	if err != nil {
		return crispec.Images{}, err
	}
	held := crispec.Images{Ref: image.GetId(), Username: image.GetUsername()}
	if uid := image.GetUid(); uid != nil {
		held.UID, held.Username = new(uid.GetValue()), ""
	}
	for _, volume := range pod.Spec.Volumes {
		if volume.Image == nil || !podspec.Uses(c, volume.Name) {
			continue
		}
		image, err := get(volume.Image.Reference, volume.Image.PullPolicy)
		if err != nil {
			return crispec.Images{}, err
		}
		if held.Volumes == nil {
			held.Volumes = map[string]string{}
		}
		held.Volumes[volume.Name] = image.GetId()
	}
	return held, nil
}

// Present reports whether Ensure would need no pull. It asks no registry, and makes no event.
func (m *Manager) Present(ctx context.Context, pod *v1.Pod, c *v1.Container, sandbox *runtimeapi.RunPodSandboxRequest) bool {
	_, err := m.onNode(ctx, pod, c, sandbox, nil)
	return err == nil // an error leaves it to the next pull
}

// Reuse is Ensure with the images that the container ran last. The pod has proved its right to those.
func (m *Manager) Reuse(ctx context.Context, pod *v1.Pod, c *v1.Container, sandbox *runtimeapi.RunPodSandboxRequest, ran plan.Pulled) (crispec.Images, bool, error) {
	images, err := m.onNode(ctx, pod, c, sandbox, ran)
	if errors.Is(err, errNeedsPull) {
		return images, false, nil
	} else if err != nil {
		return images, false, err
	}
	m.events.Pod(pod, c.Name, v1.EventTypeNormal, "Pulled", fmt.Sprintf("The registry is out of reach, so image %q is used as the container last ran it", c.Image))
	return images, true, nil
}

var errNeedsPull = errors.New("the image has to be pulled")

// onNode gathers the images that the pod has run, or may use without a pull.
func (m *Manager) onNode(ctx context.Context, pod *v1.Pod, c *v1.Container, sandbox *runtimeapi.RunPodSandboxRequest, ran plan.Pulled) (crispec.Images, error) {
	return Gather(pod, c, func(given string, policy v1.PullPolicy) (*runtimeapi.Image, error) {
		name, err := parseName(given)
		id := ran[given]
		if err != nil || policy == v1.PullAlways && id == "" {
			return nil, errNeedsPull
		}
		r := request{name: name, pod: pod, sandbox: sandbox}
		image, err := m.status(ctx, r.spec(cmp.Or(id, r.tagged)))
		credentials := func() []credential.Credential { return m.credentials.Find(ctx, pod, name.repository).Credentials }
		if image == nil || id == "" && !m.access.allows(image, name, credentials) {
			return nil, cmp.Or(err, errNeedsPull)
		}
		m.use(image.GetId(), time.Now())
		return image, nil
	})
}

func (m *Manager) ensure(ctx context.Context, r request, given string, policy v1.PullPolicy) (*runtimeapi.Image, error) {
	var err error
	if r.name, err = parseName(given); err != nil {
		return nil, m.fail(ctx, &r, "InspectFailed", &podspec.Problem{
			Reason: "InvalidImageName", Cause: podspec.ImageNameInvalid, Message: fmt.Sprintf("Failed to apply default image tag %q: %v", given, err),
		})
	}
	present, err := m.status(ctx, r.spec(r.tagged))
	if err != nil && policy != v1.PullAlways { // a pull may mend an image that is damaged
		return nil, m.fail(ctx, &r, "InspectFailed", failure("ImageInspectError", "inspect", given, err))
	}
	find := sync.OnceValue(func() credential.Found { return m.credentials.Find(ctx, r.pod, r.repository) })
	credentials := func() []credential.Credential { return find().Credentials }
	usable := present != nil && policy != v1.PullAlways && m.access.allows(present, r.name, credentials)
	metrics.ImagesNeeded.WithLabelValues(strings.ToLower(string(policy)), strconv.FormatBool(present != nil), strconv.FormatBool(!usable)).Inc()
	if usable {
		m.use(present.GetId(), time.Now())
		m.events.Pod(r.pod, r.container, v1.EventTypeNormal, "Pulled",
			fmt.Sprintf("Container image %q already present on machine and can be accessed by the pod", given))
		return present, nil
	}
	if policy == v1.PullNever {
		// The same words for an image that the pod may not use, so that it learns nothing of other pods' images.
		return nil, m.fail(ctx, &r, "ErrImageNeverPull", &podspec.Problem{
			Reason: "ErrImageNeverPull", Cause: podspec.ImageNotOnNode, Message: fmt.Sprintf("Container image %q is not present with pull policy of Never", given),
		})
	}
	image, err := m.pull(ctx, &r, present, credentials())
	if err != nil && ctx.Err() == nil {
		for _, failure := range find().Failures {
			m.events.Pod(r.pod, "", v1.EventTypeWarning, "FailedToRetrieveImagePullSecret", failure)
		}
	}
	return image, err
}

func (m *Manager) status(ctx context.Context, spec *runtimeapi.ImageSpec) (*runtimeapi.Image, error) {
	reply, err := m.images.ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: spec})
	return reply.GetImage(), err
}

// fail reports a problem, unless the pod has stopped waiting and so caused it.
func (m *Manager) fail(ctx context.Context, r *request, event string, problem *podspec.Problem) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if problem.Cause == podspec.RuntimeUnavailable { // that is the node's news, not the pod's
		return problem
	}
	m.events.Pod(r.pod, r.container, v1.EventTypeWarning, event, problem.Message)
	m.events.Pod(r.pod, r.container, v1.EventTypeWarning, "Failed", "Error: "+problem.Reason)
	return problem
}

func (m *Manager) use(id string, now time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastUsed[id] = now
}

// failure describes an error of the runtime's image service.
func failure(reason, doing, image string, err error) *podspec.Problem {
	problem := cri.Diagnose(plan.PullImage, err)
	problem.Reason, problem.Message = cmp.Or(problem.Reason, reason), fmt.Sprintf("Failed to %s image %q: %s", doing, image, problem.Message)
	return problem
}

var errVanished = errors.New("the runtime no longer has the image that it pulled")
