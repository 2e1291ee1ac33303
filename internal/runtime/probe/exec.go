package probe

import (
	"context"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/cri"
	"cleat/internal/runtime/crispec"
)

// runtimeSlack is the time that the runtime has, beyond a command's own, to start it and to answer. Without a
// limit, a child process that keeps the command's pipes open would hold up the answer for good.
const runtimeSlack = 15 * time.Second

func (p *Prober) execProbe(ctx context.Context, target podspec.Target, action *v1.ExecAction, timeout time.Duration) Result {
	command, err := crispec.ProbeCommand(target.Container, action.Command)
	if err != nil {
		return said(Impossible, err.Error())
	}
	output, exitCode, err := p.exec(ctx, target.ID, command, timeout)
	switch fault := cri.FaultOf(err); {
	case err == nil && exitCode == 0:
		return Result{Outcome: Passed}
	case err == nil && output == "":
		return said(Failed, fmt.Sprintf("command exited with code %d", exitCode))
	case err == nil:
		return Result{Failed, podspec.Complaint{Output: output}}
	case fault == cri.TimedOut && p.runtimeAnswers(ctx):
		return said(Failed, fmt.Sprintf("command timed out after %s", timeout))
	case fault == cri.TimedOut, fault == cri.Unreachable:
		return said(RuntimeAway, cri.Describe(err))
	}
	return said(Impossible, cri.Describe(err))
}

func (p *Prober) exec(ctx context.Context, id string, command []string, timeout time.Duration) (output string, exitCode int32, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout+runtimeSlack)
	defer cancel()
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
