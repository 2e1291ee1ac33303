package cri

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

func said(words string) error { return status.Error(codes.Unknown, words) }

func TestDiagnoseFindsTheCause(t *testing.T) {
	for _, c := range []struct {
		kind plan.Kind
		err  error
		want podspec.Cause
	}{
		{plan.PullImage, said(`failed to resolve reference "denied/unauthorized:401": not found`), podspec.ImageNotFound},
		{plan.PullImage, said("pull access denied, repository not found"), podspec.RegistryDenied},
		{plan.PullImage, said("unexpected status: 429 Too Many Requests"), podspec.RegistryRateLimited},
		{plan.PullImage, said("no match for platform in manifest: not found"), podspec.ImageWrongPlatform},
		{plan.PullImage, said("dial tcp 127.0.0.1:1: connect: connection refused"), podspec.RegistryUnreachable},
		{plan.PullImage, said("failed to extract layer: write /x: no space left on device"), podspec.DiskFull},
		{plan.PullImage, status.Error(codes.Unavailable, "dial unix /run/c.sock: connect: connection refused"), podspec.RuntimeUnavailable},
		{plan.RunSandbox, said(`failed to setup network for sandbox "a": plugin type="bridge" failed`), podspec.NetworkPluginFailed},
		{plan.Store, &fs.PathError{Op: "write", Path: "a", Err: syscall.ENOSPC}, podspec.DiskFull},
		{plan.Store, &fs.PathError{Op: "open", Path: "a", Err: syscall.EROFS}, podspec.DiskReadOnly},
		{plan.RunSandbox, said("mkdir /var/lib/containerd/x: read-only file system"), podspec.DiskReadOnly},
		{plan.RemoveFiles, errors.Join(errors.New("a"), syscall.EBUSY), podspec.FilesBusy},
		{plan.PostStart, fmt.Errorf("hook: %w", status.Error(codes.Unavailable, "EOF")), podspec.RuntimeUnavailable},
		{plan.PostStart, status.Error(codes.DeadlineExceeded, "context deadline exceeded"), podspec.RuntimeUnavailable},
		{plan.SetCgroup, fmt.Errorf("a new size: %w", status.Error(codes.Unavailable, "EOF")), podspec.RuntimeUnavailable},
		{plan.PreStop, status.Error(codes.Canceled, "context canceled"), podspec.RuntimeUnavailable},

		// Only the runtime's words are read, and only where they can mean that.
		{plan.PullImage, errors.New(`RuntimeClass "a" not found`), ""},
		{plan.CreateContainer, said("snapshot not found"), ""},
		{plan.SetCgroup, syscall.EBUSY, ""},
		{plan.AssignHardware, status.Error(codes.Unavailable, "a plugin is away"), ""},
		{plan.PostStart, podspec.Complaint{Words: "exited with 1", Output: "no space left on device"}.Problem(), ""},
	} {
		if got := Diagnose(c.kind, c.err); got.Cause != c.want || got.Reason != "" {
			t.Errorf("%s, %v: got %+v, want the cause %q", c.kind, c.err, *got, c.want)
		}
	}
}

func TestACallThatTheRuntimeLacksIsUnsupported(t *testing.T) {
	for _, err := range []error{status.Error(codes.Unimplemented, "unknown method"), said("not implemented yet")} {
		if FaultOf(err) != Unsupported {
			t.Errorf("%v is not taken for unsupported", err)
		}
	}
}

func TestDiagnoseKeepsWhatIsKnown(t *testing.T) {
	known := podspec.Problem{
		Reason: "Why", Message: "no space left on device", Cause: podspec.KeyMissing, Final: true,
		Awaits: podspec.Dependency{Kind: podspec.OnSecret, Name: "a"},
	}
	want := known
	want.Message = "volume a: " + known.Message
	if got := Diagnose(plan.CreateContainer, fmt.Errorf("volume a: %w", &known)); *got != want {
		t.Errorf("got %+v, want %+v", *got, want)
	}
}

func TestDescribeDropsOnlyTheWrapping(t *testing.T) {
	for want, err := range map[string]error{"no": said("no"), "hook: no": fmt.Errorf("hook: %w", said("no")), "ours": errors.New("ours"), "": nil} {
		if got := Describe(err); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
