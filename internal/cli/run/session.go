package run

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"cleat/internal/agent"
	"cleat/internal/pod/podview"
	"cleat/internal/staticpod/workload"
)

// claimsDir is the folder of the workspace that stands in for storage.
const claimsDir = "claims"

// Why pods are stopped.
var (
	errInterrupted = errors.New("the run was interrupted")
	errTimedOut    = errors.New("the time is up")
	errOver        = errors.New("the run is over")
)

// session gives the agent the manifests as they change, and decides when the run ends.
type session struct {
	out       printer
	manifests *manifests
	images    *images
	ports     *publisher

	node      *agent.Private
	show      *show
	set       *workload.Set // the one in effect
	addresses workload.Addresses
}

// run returns the exit code once the pods have ended. It stops them when stop ends.
func (s *session) run(ctx, stop context.Context, node *agent.Private) (code int, err error) {
	s.node, s.show, s.addresses.Last = node, newShow(s.out, node), clusterDNS
	ctx, cancel := context.WithCancel(ctx)
	defer s.show.reading.Wait()
	defer cancel()
	defer s.images.keeping.Wait()

	s.ports.serve(node.Pods)
	first := s.set
	s.set = &workload.Set{}
	if err := s.apply(first); err != nil {
		return 0, err
	}
	following, enough := context.WithCancel(stop)
	defer enough()
	why := s.follow(ctx, following)
	enough()

	code = exitCodeOf(s.views(), why)
	switch {
	case ctx.Err() != nil:
		return 1, nil // the agent has the reason
	case errors.Is(why, errInterrupted):
		s.out.say("Interrupted. Stopping the pods; interrupt again to kill them.")
	case errors.Is(why, errTimedOut):
		s.explainUnsettled()
	}
	s.stopPods(ctx, why)
	if errors.Is(why, errInterrupted) { // how they stop is then their result
		code = exitCodeOf(s.views(), why)
	}
	return code, nil
}

// follow applies edits until the run should end, and says why it should.
func (s *session) follow(ctx, stop context.Context) (why error) {
	edits := make(chan edit)
	go s.manifests.follow(stop, func(e edit) {
		if e.set != nil {
			s.images.provide(stop, e.set.Pods)
		}
		select {
		case edits <- e:
		case <-stop.Done():
		}
	})
	for {
		changed := s.refresh(ctx)
		if isOver(s.views()) {
			return errOver
		}
		select {
		case <-changed:
		case e := <-edits:
			s.edited(e)
		case <-stop.Done():
			return context.Cause(stop)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// refresh shows what has happened, and returns a channel that is closed when more does.
func (s *session) refresh(ctx context.Context) <-chan struct{} {
	changed := s.node.Pods.Changed()
	present := s.node.Pods.All()
	for _, view := range slices.Concat(s.node.Gone(), present) {
		s.show.update(ctx, view)
		s.images.keep(ctx, view)
	}
	return changed
}

// views has the latest snapshot of each pod of the manifests, or nil for one that has not begun.
func (s *session) views() (views []*podview.Pod) {
	for _, pod := range s.set.Pods {
		views = append(views, s.show.viewOf(pod))
	}
	return views
}

func (s *session) edited(e edit) {
	switch {
	case e.set != nil:
		s.out.say("The manifests have changed.")
		e.err = s.apply(e.set)
	case e.err == nil:
		s.out.say("The manifests are again as they were.")
	}
	if s.node.SetRefused(e.err); e.err != nil {
		s.out.say("The edit is not applied, and the pods run on: %v", e.err)
	}
}

func (s *session) apply(set *workload.Set) error {
	if err := makeClaims(set.Folders); err != nil {
		return fmt.Errorf("making a claim's folder: %w", err)
	}
	s.addresses.Assign(set.Services)
	if err := s.node.Apply(set); err != nil {
		return err
	}
	for _, note := range set.Notes {
		if !slices.Contains(s.set.Notes, note) {
			s.out.say("%s", note)
		}
	}
	s.set = set
	s.ports.update(set)
	return nil
}

// makeClaims opens each folder to any user that a container may run as. Their parents keep the machine's users out.
func makeClaims(folders []string) error {
	for _, folder := range folders {
		if _, err := os.Stat(folder); err == nil {
			continue // its pods may have changed the mode
		}
		if err := errors.Join(os.MkdirAll(folder, 0o700), os.Chmod(folder, 0o777)); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) explainUnsettled() {
	s.out.say("The time is up.")
	for i, view := range s.views() {
		switch {
		case view == nil:
			s.out.say("%s: has not begun", label(s.set.Pods[i]))
		case !isSettled(view):
			s.show.explain(view)
		}
	}
}

func (s *session) stopPods(ctx context.Context, why error) {
	s.show.stopping = why
	s.node.StopPods()
	for changed := s.refresh(ctx); !s.show.allEnded(); changed = s.refresh(ctx) {
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}
