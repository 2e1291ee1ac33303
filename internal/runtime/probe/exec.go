package probe

import (
	"context"
	"errors"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/base/sched"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri"
	"cleat/internal/runtime/crispec"
)

const (
	// runtimeSlack is the most time that the runtime has, beyond a command's own, to start it and to answer.
	runtimeSlack = 15 * time.Second
	// answerTime is what a runtime that is not busy needs for that.
	answerTime = 250 * time.Millisecond
)

func (p *Prober) execProbe(ctx context.Context, target podspec.Target, action *v1.ExecAction, timeout time.Duration) Result {
	command, err := crispec.ProbeCommand(target.Container, action.Command)
	if err != nil {
		return said(Impossible, err.Error())
	}
	output, exitCode, err := p.execWithin(ctx, target.ID, command, timeout)
	switch fault := cri.FaultOf(err); {
	case err == nil && exitCode == 0:
		return Result{Outcome: Passed}
	case err == nil && output == "":
		return said(Failed, fmt.Sprintf("command exited with code %d", exitCode))
	case err == nil:
		return Result{Outcome: Failed, Complaint: podspec.Complaint{Output: output}}
	case errors.Is(err, errOverdue), fault == cri.TimedOut && p.runtimeAnswers(ctx):
		result := said(Failed, fmt.Sprintf("command timed out after %s", timeout))
		if p.ExcusesTimeouts {
			result.Outcome = Impossible
		}
		return result
	case fault == cri.TimedOut, fault == cri.Unreachable:
		return said(RuntimeAway, cri.Describe(err))
	}
	return said(Impossible, cri.Describe(err))
}

var errOverdue = errors.New("the command has had its time")

// execWithin does not wait for a child of the command, which holds up the runtime's answer for as long as it keeps the
// pipes open. But a late answer may also mean that a busy runtime was slow to start the command, and that must not
// cost a container its life. Once the runtime has dealt with a later request, the command has surely begun.
func (p *Prober) execWithin(ctx context.Context, id string, command []string, timeout time.Duration) (output string, exitCode int32, err error) {
	ctx, stop := context.WithTimeout(ctx, timeout+runtimeSlack)
	defer stop()
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	defer time.AfterFunc(timeout+2*answerTime, func() {
		_, _, err := p.exec(ctx, id, []string{noCommand}, timeout)
		if fault := cri.FaultOf(err); fault != cri.TimedOut && fault != cri.Unreachable && sched.Sleep(ctx, timeout+answerTime) {
			giveUp(errOverdue)
		}
	}).Stop()
	if output, exitCode, err = p.exec(ctx, id, command, timeout); err != nil && errors.Is(context.Cause(ctx), errOverdue) {
		err = errOverdue
	}
	return output, exitCode, err
}

// noCommand takes the runtime all the way into the container, and runs nothing there: no image has files in /proc.
const noCommand = "/proc/cleat-checks-that-exec-answers"

// exec takes a timeout of zero for none.
func (p *Prober) exec(ctx context.Context, id string, command []string, timeout time.Duration) (output string, exitCode int32, err error) {
	reply, err := p.runtime.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: command, Timeout: int64(timeout / time.Second)})
	return text([]byte(text(reply.GetStdout()) + text(reply.GetStderr()))), reply.GetExitCode(), err
}

// runtimeAnswers tells a command that took too long from a runtime that hangs. Both give the same error.
func (p *Prober) runtimeAnswers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	_, err := p.runtime.Version(ctx, &runtimeapi.VersionRequest{})
	return err == nil
}
