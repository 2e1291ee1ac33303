package persistent

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
)

const (
	firstRetry, lastRetry = 250 * time.Millisecond, time.Minute
	// tendPeriod is how often a volume is published again, or its claim read, where its driver calls for that.
	// A node may not watch claims.
	tendPeriod = time.Minute
)

// progress is how far a step that changes the node has come.
type progress uint8

const (
	undone progress = iota
	maybe           // tried with an unknown outcome, perhaps before a crash
	done
)

// identity says which volume a use is of. It is empty for one whose record on the disk is damaged.
type identity struct {
	id             v1.UniqueVolumeName
	driver, handle string // CSI only
}

// shared is what the uses of one volume have in common.
type shared struct {
	uses int // guarded by Manager.mu

	// turn is held by the one use that is acting on the volume, and guards the rest.
	turn    chan struct{}
	holders map[place]string    // the uses that the disk shows, with the SELinux label that each has mounted it with
	staged  map[string]progress // by staging path
	size    resource.Quantity   // that this node has expanded it to, or first saw
}

// use is one pod's use of one volume.
type use struct {
	place
	identity
	shared *shared
	nudge  chan struct{}

	// Guarded by Manager.mu.
	volume              *Volume            // nil if only the disk knows of it
	stop                context.CancelFunc // nil until its goroutine runs
	ready, ending, gone bool
	listed              bool // it keeps the volume in the Node's volumesInUse
	label               string
	doing               string
	failure             error // of the latest attempt that ended
	failures            int
	trying              bool // another attempt is under way
	owed                bool // a caller has left without what it waited for
	news                chan struct{}

	// Its goroutine's own.
	published      progress
	publishContext map[string]string
	device         *os.File
}

// live is the goroutine of a use. The context ends when the use is to end.
func (m *Manager) live(ctx context.Context, u *use) {
	if m.current(u) != nil && m.persist(ctx, u, m.setUp) {
		m.tell(u, func() { u.ready = !u.ending })
		m.keepTending(ctx, u)
	}
	<-ctx.Done()
	if m.persist(m.life, u, m.tearDown) {
		m.tell(u, func() { m.drop(u) })
		m.list(u, false)
	} else {
		u.closeDevice()
	}
}

func (m *Manager) current(u *use) *Volume {
	m.mu.Lock()
	defer m.mu.Unlock()
	return u.volume
}

// persist tries a step until it works or the context ends.
func (m *Manager) persist(ctx context.Context, u *use, step func(context.Context, *use) error) bool {
	for failures := 1; ctx.Err() == nil; failures++ {
		drivers := m.Drivers.Changed()
		m.edit(u, func() { u.trying = true })
		err := step(ctx, u)
		if err == nil || ctx.Err() != nil {
			return err == nil
		}
		var adopted bool
		m.edit(u, func() {
			u.failure, u.trying, adopted = err, false, u.ready
			u.failures++
		})
		if adopted { // so nobody waits to hear of it
			m.warn(u, "FailedMount", fmt.Sprintf("Volume %q stays mounted, but setting it up again failed: %v", u.name, err))
		} else if u.uid == "" {
			slog.Warn("Cannot unstage a volume that no pod uses", "volume", u.id, "error", err)
		}
		select {
		case <-ctx.Done():
		case <-drivers:
		case <-time.After(sched.Jitter(retry.Delay(failures, firstRetry, lastRetry))):
		}
	}
	return false
}

func (m *Manager) setUp(ctx context.Context, u *use) error {
	volume := m.current(u)
	if u.kind == kindCSI {
		return m.setUpCSI(ctx, u, volume)
	}
	return m.setUpBuiltIn(ctx, u, volume)
}

func (m *Manager) tearDown(ctx context.Context, u *use) error {
	return m.inTurn(ctx, u, func() error {
		if _, held := u.shared.holders[u.place]; !held && !exists(m.trace(u.place)) {
			return nil
		}
		tearDown := m.tearDownBuiltIn
		if u.kind == kindCSI {
			tearDown = m.tearDownCSI
		}
		if err := tearDown(ctx, u); err != nil {
			return err
		}
		delete(u.shared.holders, u.place)
		return nil
	})
}

// keepTending returns at once for a volume that needs no tending.
func (m *Manager) keepTending(ctx context.Context, u *use) {
	if u.kind != kindCSI && !m.isFormatted(u) {
		return
	}
	for {
		drivers := m.Drivers.Changed()
		var due <-chan time.Time
		if u.kind != kindCSI || m.Drivers.NeedsTending(u.driver) {
			due = time.After(sched.Jitter(tendPeriod))
			drivers = nil // or a driver that often changes would put the timer off for ever
		}
		select {
		case <-ctx.Done():
			return
		case <-drivers:
			continue
		case <-due:
		case <-u.nudge:
		}
		if u.kind != kindCSI {
			_ = m.inTurn(ctx, u, func() error { m.expandLocal(ctx, u, m.current(u)); return nil })
		} else if err := m.tendCSI(ctx, u, m.current(u)); err != nil && ctx.Err() == nil {
			m.warn(u, "FailedMount", fmt.Sprintf("Volume %q stays mounted, but refreshing it failed: %v", u.name, err))
		}
	}
}

// inTurn runs act while no other use acts on the volume. A driver gets one call at a time for each volume.
func (m *Manager) inTurn(ctx context.Context, u *use, act func() error) error {
	if u.driver != "" {
		m.begin(u, "waiting for CSI driver %s to finish with the volume for another pod", u.driver)
	} else {
		m.begin(u, "waiting for another pod's use of the volume to be set up or torn down")
	}
	select {
	case u.shared.turn <- struct{}{}:
		defer func() { <-u.shared.turn }()
		return act()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// admit refuses a new holder that cannot share the volume with those that it has. It needs the turn.
func admit(u *use, volume *Volume, label string) error {
	if _, held := u.shared.holders[u.place]; held {
		return nil
	}
	for other, otherLabel := range u.shared.holders {
		switch {
		case other.uid == u.uid || other.uid == "":
		case volume.hasMode(v1.ReadWriteOncePod):
			return fmt.Errorf("it is ReadWriteOncePod, and the pod with UID %s uses it", other.uid)
		case otherLabel != label:
			return fmt.Errorf("conflicting SELinux labels: the pod with UID %s has it mounted with %q, and this pod needs %q", other.uid, otherLabel, label)
		}
	}
	return nil
}

// begin notes what the use is doing, for callers whose patience runs out.
func (m *Manager) begin(u *use, format string, args ...any) {
	m.mu.Lock()
	defer m.mu.Unlock()
	u.doing = fmt.Sprintf(format, args...)
}

func (m *Manager) edit(u *use, change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	close(u.news)
	u.news = make(chan struct{})
}

// tell is edit for what callers wait for.
func (m *Manager) tell(u *use, change func()) {
	var owed bool
	m.edit(u, func() { change(); owed, u.owed = u.owed, false })
	if owed {
		m.Changed(u.uid)
	}
}

// await waits until reached, which runs under m.mu, is true, or an attempt has failed.
func (m *Manager) await(ctx context.Context, u *use, patience time.Duration, reached func() bool) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	m.mu.Lock()
	earlier := u.failures
	m.mu.Unlock()
	for {
		m.mu.Lock()
		arrived, err, news := reached(), u.failure, u.news
		if u.trying && u.failures == earlier {
			err = nil // the attempt under way may do better
		}
		if err == nil && ctx.Err() != nil {
			err = fmt.Errorf("still %s", u.doing)
		}
		u.owed = u.owed || !arrived && err != nil
		m.mu.Unlock()
		if arrived {
			return nil
		}
		if err != nil {
			return err
		}
		select {
		case <-news:
		case <-ctx.Done():
		}
	}
}

func (m *Manager) warn(u *use, reason, message string) {
	m.Recorder.Pod(m.current(u).pod, "", v1.EventTypeWarning, reason, message)
}
