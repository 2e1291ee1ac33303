package sched

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestMachineStepsOnMessagesAndOnTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		scheduler, began := NewReal(ctx), time.Now()
		var mailbox *Mailbox
		var steps []time.Duration
		var wakeAt time.Time
		mailbox = NewMailbox(scheduler, func() (time.Time, bool) {
			wakeAt = time.Time{}
			mailbox.Deliver()
			steps = append(steps, time.Since(began))
			return wakeAt, false
		})
		time.Sleep(time.Second)
		mailbox.Send(func() { wakeAt = time.Now().Add(time.Minute) })
		time.Sleep(24 * time.Hour)
		stop()
		scheduler.Wait()
		if want := []time.Duration{time.Second, time.Second + time.Minute}; !slices.Equal(steps, want) {
			t.Errorf("stepped at %v, want %v", steps, want)
		}
	})
}

func TestPanicLosesOnlyItsOwnMessage(t *testing.T) {
	mailbox, delivered := &Mailbox{wake: func() {}}, 0
	mailbox.Send(func() { panic("bug") })
	mailbox.Send(func() { delivered++ })
	func() {
		defer func() { _ = recover() }()
		mailbox.Deliver()
	}()
	if mailbox.Deliver(); delivered != 1 {
		t.Errorf("the second message came %d times", delivered)
	}
}
