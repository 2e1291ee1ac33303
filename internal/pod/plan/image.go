package plan

import (
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

const (
	// ReasonPullError is a pull that failed, and is retried with back-off.
	ReasonPullError = "ErrImagePull"
	// ReasonNoRegistry and ReasonBadSignature are such pulls too. Some runtimes name them.
	ReasonNoRegistry   = "RegistryUnavailable"
	ReasonBadSignature = "SignatureValidationFailed"
	// ReasonPullBackOff takes their place while the pull waits to be tried again.
	ReasonPullBackOff = "ImagePullBackOff"
	// ReasonCreateError is a failure of the runtime to create an instance, for example because its image has gone.
	ReasonCreateError = "CreateContainerError"

	// errorShown is how long status shows a failed pull before it shows the back-off.
	errorShown = 3 * pause
	// lookPeriod is how often the node is searched for an image whose pull backs off. Runtimes announce no images.
	lookPeriod = 10 * time.Second
)

// IsPullFailure is false for the reasons of an image that no registry was asked for.
func IsPullFailure(reason string) bool {
	return reason == ReasonPullError || reason == ReasonNoRegistry || reason == ReasonBadSignature
}

func (p *planner) pullStep(c *container) Step {
	return Step{
		Key: Key{Kind: PullImage, Container: c.Name}, Args: ImageArgs{c.Image, p.nextAttempt(c)},
		Why: Why{Motive: NeedsImage, Subject: c.Image},
	}
}

// hasImage reports whether the image for the container's next instance is in hand. If the runtime has since failed to
// create that instance the image may have gone, so the retry begins with the image.
func (p *planner) hasImage(c *container) bool {
	pulled := p.imageFor(c, ImageArgs{c.Image, p.nextAttempt(c)})
	if pulled == nil {
		return false
	}
	failed := p.failure(p.createStep(c))
	suspect := failed != nil && failed.Reason == ReasonCreateError && pulled.At.Before(failed.At)
	return !suspect || p.now.Before(p.retryAt(failed))
}

// imageFor is the latest step that got the images of one instance, if any has.
func (p *planner) imageFor(c *container, instance ImageArgs) *Success {
	pulled := p.success(Step{Key: Key{Kind: PullImage, Container: c.Name}, Args: instance})
	reused := p.success(Step{Key: Key{Kind: ReuseImage, Container: c.Name}, Args: instance})
	if len(resultOf[Pulled](reused)) > 0 && (pulled == nil || reused.At.After(pulled.At)) {
		return reused
	}
	return pulled
}

// noteImages records, for offline recovery, what the container's latest instance was made from.
func (p *planner) noteImages(c *container) {
	if !p.seen.Node.OfflineRecovery || c.last == nil || c.last.Hash != podspec.ContainerHash(c.Container) {
		return
	}
	images := resultOf[Pulled](p.imageFor(c, ImageArgs{c.Image, c.last.Attempt}))
	if madeByAnother := images == nil && c.marks.Images[c.Image] == ""; madeByAnother && c.last.ImageID != "" {
		images = Pulled{c.Image: c.last.ImageID}
	}
	if images != nil && !maps.Equal(images, c.marks.Images) {
		c.marks.Images = images
		p.mark(c)
	}
}

// reuseImage looks once, after each pull that did not reach the registry, for what the container ran last.
func (p *planner) reuseImage(c *container, failed *Failure) {
	step := Step{Key: Key{Kind: ReuseImage, Container: c.Name}, Args: failed.Args, Why: because(RegistryAway)}
	looked := p.success(step)
	if hasRun := p.seen.Node.OfflineRecovery && c.marks.Images[c.Image] != ""; hasRun && (looked == nil || looked.At.Before(failed.At)) {
		p.want(step)
	}
}

// pull reports whether getting the image is going well.
func (p *planner) pull(c *container) bool {
	step := p.pullStep(c)
	if failed := p.failure(step); failed != nil {
		if c.ImagePullPolicy != v1.PullAlways {
			p.lookForImage(failed)
		}
		if failed.Cause == podspec.RegistryUnreachable {
			p.reuseImage(c, failed)
		}
	}
	return p.want(step) && p.failure(p.createStep(c)) == nil
}

// pullAhead gets later containers' images while earlier ones run. It takes one at a time, in their order, and only once
// the images that are due are in hand, so that it competes with nothing that the pod waits for. With the policy Always
// a tag has to be resolved in its turn.
func (p *planner) pullAhead() {
	busy := p.seen.Node.DiskIsShort || p.anyContainer(func(c *container) bool { return c.state == needsImage })
	for i := range p.containers {
		c := &p.containers[i]
		step := Step{Key: Key{Kind: PullAhead, Container: c.Name}, Args: ImageArgs{Image: c.Image}, Why: Why{Motive: NeedsImageLater, Subject: c.Image}}
		shared := slices.ContainsFunc(p.containers[:i], func(earlier container) bool { return earlier.Image == c.Image })
		switch {
		case c.last != nil || c.ImagePullPolicy != v1.PullIfNotPresent || shared || p.success(step) != nil:
		case p.progress(step.Key).Running != nil && (c.state == notDue || c.state == needsImage): // its own pull joins this one
			p.add(step)
			busy = true
		case c.state == notDue && !busy:
			p.want(step)
			busy = true
		}
	}
}

// lookForImage searches the node now and then, for as long as that is sooner than the next pull.
func (p *planner) lookForImage(failed *Failure) {
	step := Step{Key: Key{Kind: FindImage, Container: failed.Container}, Args: failed.Args, Why: because(PullBacksOff)}
	latest := failed.At
	if looked := p.success(step); looked != nil && looked.At.After(latest) {
		latest = looked.At
	}
	switch {
	case !p.now.Before(p.retryAt(failed)):
	case p.within(latest, lookPeriod):
		p.wakeAt(latest.Add(lookPeriod))
	default:
		p.want(step)
	}
}

// pullCauseChanged reports whether the image is now on the node, or the pod's credentials are new.
func (p *planner) pullCauseChanged(failed *Failure) bool {
	looked := p.success(Step{Key: Key{Kind: FindImage, Container: failed.Container}, Args: failed.Args})
	if looked.Yes() && looked.At.After(failed.At) && !looked.At.After(p.now) {
		return true
	}
	return slices.ContainsFunc(p.Pod.Spec.ImagePullSecrets, func(secret v1.LocalObjectReference) bool {
		return p.seen.Changes.since(&failed.Attempt, podspec.Dependency{Kind: podspec.OnSecret, Name: secret.Name})
	})
}

func (p *planner) pullTrouble(c *container, failed *Failure) *podspec.Problem {
	switch {
	case !IsPullFailure(failed.Reason):
		return &failed.Problem
	case p.within(failed.At, errorShown):
		p.wakeAt(failed.At.Add(errorShown))
		return &failed.Problem
	}
	return podspec.Problemf(ReasonPullBackOff, "Back-off pulling image %q: %s: %s", c.Image, failed.Reason, failed.Message)
}
