package probe

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/crispec"
)

// runtimeSlack is the time that the runtime has, beyond a command's own, to start it and to answer. Without a
// limit, a child process that keeps the command's pipes open would hold up the answer for good.
const runtimeSlack = 15 * time.Second

func (p *Prober) execProbe(ctx context.Context, target podspec.Target, action *v1.ExecAction, timeout time.Duration) result {
	command, err := crispec.ProbeCommand(target.Container, action.Command)
	if err != nil {
		return result{impossible, err.Error()}
	}
	output, exitCode, err := p.exec(ctx, target.ID, command, timeout)
	switch code := status.Code(err); {
	case err == nil && exitCode == 0:
		return result{outcome: passed}
	case err == nil && output == "":
		return result{failed, fmt.Sprintf("command exited with code %d", exitCode)}
	case err == nil:
		return result{failed, output}
	case code == codes.DeadlineExceeded && p.runtimeAnswers(ctx):
		return result{failed, fmt.Sprintf("command timed out after %s", timeout)}
	case code == codes.DeadlineExceeded, code == codes.Unavailable, code == codes.Canceled:
		return result{runtimeAway, status.Convert(err).Message()}
	}
	return result{impossible, status.Convert(err).Message()}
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
