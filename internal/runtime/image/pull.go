package image

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/base/sched"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri"
	"cleat/internal/runtime/image/credential"
)

const settleTimeout = 10 * time.Second

// pull is one pod's part in a pull, which it shares with every pod that would send the same request.
func (m *Manager) pull(ctx context.Context, r *request, before *runtimeapi.Image, credentials []credential.Credential) (*runtimeapi.Image, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	m.tellPulling(r)
	asked := time.Now()
	image, took, err := m.join(ctx, r, before, credentials)
	if err != nil {
		return nil, m.fail(ctx, r, "Failed", failure(plan.ReasonPullError, "pull", r.given, err))
	}
	m.tellPulled(r, image, took, time.Since(asked))
	return image, nil
}

// PullAhead implements worker.Images. Where pulls are rationed, it leaves them to the pods that wait for theirs.
func (m *Manager) PullAhead(ctx context.Context, pod *v1.Pod, c *v1.Container, sandbox *runtimeapi.RunPodSandboxRequest) bool {
	name, err := parseName(c.Image)
	if err != nil || !m.pulls.areSpare() {
		return false
	}
	r := &request{name: name, pod: pod, container: c.Name, sandbox: sandbox}
	if present, err := m.status(ctx, r.spec(r.tagged)); present != nil || err != nil {
		return false
	}
	asked := time.Now()
	image, took, err := m.join(ctx, r, nil, m.credentials.Find(ctx, pod, r.repository).Credentials)
	if err == nil {
		m.tellPulling(r)
		m.tellPulled(r, image, took, time.Since(asked))
	}
	return err == nil
}

func (m *Manager) join(ctx context.Context, r *request, before *runtimeapi.Image, credentials []credential.Credential) (*runtimeapi.Image, time.Duration, error) {
	key := []string{r.tagged, r.sandbox.GetRuntimeHandler()}
	for _, c := range credentials {
		key = append(key, fmt.Sprint(c.Hash(), c.Secret, c.Account))
	}
	return m.pulls.join(ctx, strings.Join(key, "\n"), r.registry(), func(ctx context.Context) (*runtimeapi.Image, error) {
		return m.fetch(ctx, r, before, credentials)
	})
}

func (m *Manager) tellPulling(r *request) {
	m.events.Pod(r.pod, r.container, v1.EventTypeNormal, "Pulling", fmt.Sprintf("Pulling image %q", r.given))
}

func (m *Manager) tellPulled(r *request, image *runtimeapi.Image, took, waited time.Duration) {
	metrics.Pulled(image.GetSize(), waited)
	m.events.Pod(r.pod, r.container, v1.EventTypeNormal, "Pulled", fmt.Sprintf(
		"Successfully pulled image %q in %v (%v including waiting). Image size: %d bytes.",
		r.given, min(took, waited).Truncate(time.Millisecond), waited.Truncate(time.Millisecond), image.GetSize()))
}

// fetch is the pull itself. What only some pods could fetch is marked first, so that no crash leaves it open to all.
func (m *Manager) fetch(ctx context.Context, r *request, before *runtimeapi.Image, credentials []credential.Credential) (*runtimeapi.Image, error) {
	restricted := slices.ContainsFunc(credentials, credential.Credential.Restricted)
	if restricted {
		if err := m.access.intend(r.name); err != nil {
			return nil, fmt.Errorf("recording the pull: %w", err)
		}
	}
	// A pull has a goroutine of its own, outside any pod's task. After a panic it is recorded like any that failed.
	log := slog.With("image", r.given)
	var image *runtimeapi.Image
	var used credential.Credential
	err := sched.Isolate(log, func() (err error) {
		image, used, err = m.tryEach(ctx, r, credentials)
		return err
	})
	var unrecorded error
	if err == nil {
		m.use(image.GetId(), time.Now())
		unrecorded = m.access.grant(image.GetId(), r.name, used)
		if image.GetId() != before.GetId() {
			m.changed()
		}
	} else if restricted {
		unrecorded = sched.Isolate(log, func() error { return m.restrictLeftover(context.WithoutCancel(ctx), r.tagged, before) })
	}
	if unrecorded != nil {
		log.Warn("Could not record an image pull; pods may have to pull the image again", "err", unrecorded)
	}
	if restricted {
		m.access.finish(r.name, unrecorded == nil)
	}
	return image, err
}

func (m *Manager) tryEach(ctx context.Context, r *request, credentials []credential.Credential) (*runtimeapi.Image, credential.Credential, error) {
	if len(credentials) == 0 {
		credentials = []credential.Credential{{}}
	}
	var failures []string
	var cause podspec.Cause
	var reason string
	for _, c := range credentials {
		call := &runtimeapi.PullImageRequest{Image: r.spec(r.tagged), SandboxConfig: r.sandbox.GetConfig()}
		if c.Login != (credential.Login{}) {
			call.Auth = &runtimeapi.AuthConfig{Username: c.Username, Password: c.Password, IdentityToken: c.IdentityToken, RegistryToken: c.RegistryToken}
		}
		reply, err := m.images.PullImage(ctx, call)
		if err != nil {
			problem := cri.Diagnose(plan.PullImage, err)
			reason = cmp.Or(reason, problem.Reason)
			if !slices.Contains(failures, problem.Message) {
				failures = append(failures, problem.Message)
			}
			// That one login is denied says little if another got further.
			if cause == "" || cause == podspec.RegistryDenied {
				cause = cmp.Or(problem.Cause, cause)
			}
			continue
		}
		image, err := m.status(ctx, r.spec(reply.GetImageRef()))
		if err == nil && image == nil {
			err = errVanished
		}
		return image, c, err
	}
	return nil, credential.Credential{}, &podspec.Problem{Reason: reason, Cause: cause, Message: strings.Join(failures, "; ")}
}

// restrictLeftover closes to all pods an image that a failed or interrupted pull may have brought all the same.
func (m *Manager) restrictLeftover(ctx context.Context, tagged string, before *runtimeapi.Image) error {
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	image, err := m.status(ctx, &runtimeapi.ImageSpec{Image: tagged})
	if err != nil || image == nil || image.GetId() == before.GetId() {
		return err
	}
	return m.access.restrict(image.GetId())
}
