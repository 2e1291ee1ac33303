package podspec

import (
	"cmp"
	"errors"
	"fmt"
)

// Problem is why something failed, as a value. Code decides by its typed fields, and never by its message.
type Problem struct {
	// Reason is what clients match on, such as ErrImagePull. If it is empty, the step that failed gives its own.
	Reason string
	// Message reaches pod status, events and logs, so it never holds a Secret's value.
	Message string
	// Quote is Message in its two parts, if that may quote what the pod wrote.
	Quote Complaint
	Cause Cause
	// Awaits is the thing whose change ends the back-off, if there is one.
	Awaits Dependency
	// Final means that trying again cannot help: the pod is rejected, unless it already runs.
	Final bool
}

func (p *Problem) Error() string { return p.Message }

// Problemf makes a Problem that is worth trying again.
func Problemf(reason, format string, args ...any) *Problem {
	return &Problem{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// Awaiting makes a Problem that lasts until the dependency changes.
func Awaiting(dependency Dependency, cause Cause, format string, args ...any) *Problem {
	return &Problem{Message: fmt.Sprintf(format, args...), Cause: cause, Awaits: dependency}
}

// ProblemOf describes any error. It keeps the typed fields of a Problem that the error wraps, and the whole message.
// The reason is for an error that names none.
func ProblemOf(err error, reason string) *Problem {
	var problem Problem
	if wrapped, ok := errors.AsType[*Problem](err); ok {
		problem = *wrapped
	}
	problem.Reason, problem.Message = cmp.Or(problem.Reason, reason), err.Error()
	return &problem
}
