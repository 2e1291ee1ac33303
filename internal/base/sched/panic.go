package sched

import (
	"fmt"
	"log/slog"
	"runtime/debug"
)

// Isolate runs one pod's work, and turns a panic into a failure of that work alone.
func Isolate(log *slog.Logger, work func() error) (err error) {
	defer func() {
		switch bug := recover().(type) {
		case nil:
		case unrecoverable:
			panic(bug)
		default:
			log.Error("A bug in cleat failed a pod's work", "panic", fmt.Sprint(bug), "stack", string(debug.Stack()))
			err = fmt.Errorf("internal error: %v", bug)
		}
	}()
	return work()
}

type unrecoverable string

// Unrecoverable is deferred by an owner of shared state for as long as it changes that. A panic then ends the agent,
// whoever called: the state may be half updated, and only a restart makes it anew.
func Unrecoverable() {
	if bug := recover(); bug != nil {
		panic(unrecoverable(fmt.Sprintf("%v\n\n%s", bug, debug.Stack())))
	}
}
