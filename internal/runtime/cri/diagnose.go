package cri

import (
	"errors"
	"slices"
	"strings"
	"syscall"

	"google.golang.org/grpc/status"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// answer is an error that came from the other end of a call.
type answer interface {
	error
	GRPCStatus() *status.Status
}

// Describe gives an error's text without gRPC's wrapping, which tells a user nothing.
func Describe(err error) string {
	if err == nil {
		return ""
	}
	if said, ok := errors.AsType[answer](err); ok {
		return strings.Replace(err.Error(), said.Error(), said.GRPCStatus().Message(), 1)
	}
	return err.Error()
}

// Diagnose describes the failure of a step. It keeps the typed fields of a Problem that the error wraps, and looks
// for a cause if that names none. The reason is empty unless the error names one.
func Diagnose(kind plan.Kind, err error) *podspec.Problem {
	problem := podspec.ProblemOf(err, "")
	problem.Message = Describe(err)
	if problem.Cause == "" {
		problem.Cause = causeOf(kind, err)
	}
	for _, reason := range []string{plan.ReasonNoRegistry, plan.ReasonBadSignature} {
		if kind == plan.PullImage && strings.HasPrefix(problem.Message, reason) { // CRI has no codes for these
			problem.Reason = reason
		}
	}
	return problem
}

func causeOf(kind plan.Kind, err error) podspec.Cause {
	said, answered := errors.AsType[answer](err)
	switch {
	case isHook(kind):
		// A hook's output says nothing about the node.
	case failedWith(err, syscall.ENOSPC):
		return podspec.DiskFull
	case failedWith(err, syscall.EROFS):
		return podspec.DiskReadOnly
	case failedWith(err, syscall.EBUSY) && slices.Contains(removing, kind):
		return podspec.FilesBusy
	}
	if !answered || !slices.Contains(callingTheRuntime, kind) {
		return ""
	}
	// A hook has no timeout of its own, so that is the runtime's too.
	fault := FaultOf(said)
	if gaveUp := fault == TimedOut || fault == Overloaded; fault == Unreachable || gaveUp && isHook(kind) {
		return podspec.RuntimeUnavailable
	}
	words := strings.ToLower(said.GRPCStatus().Message())
	for _, symptom := range symptoms[kind] {
		if slices.ContainsFunc(symptom.phrases, func(phrase string) bool { return strings.Contains(words, phrase) }) {
			return symptom.cause
		}
	}
	return ""
}

func isHook(kind plan.Kind) bool { return kind == plan.PostStart || kind == plan.PreStop }

// failedWith also knows the kernel's words for the error, which is all that a runtime, a driver or mount(8) passes on.
func failedWith(err error, errno syscall.Errno) bool {
	return errors.Is(err, errno) || strings.Contains(strings.ToLower(err.Error()), errno.Error())
}

var (
	removing          = []plan.Kind{plan.UnmountVolumes, plan.RemoveFiles}
	callingTheRuntime = []plan.Kind{
		plan.RunSandbox, plan.PullImage, plan.FindImage, plan.ReuseImage, plan.CreateContainer, plan.StartContainer, plan.PostStart, plan.ResizeContainer,
		plan.SetCgroup, plan.SetCPUs, plan.PreStop, plan.StopContainer, plan.StopSandbox, plan.RemoveContainer, plan.RemoveSandbox,
	}
)

// symptom is what runtimes say for one cause. A phrase has a space in it, so that no name in a message can match.
type symptom struct {
	cause   podspec.Cause
	phrases []string
}

// symptoms is needed because runtimes pass on what registries and network plugins say as text. The first match counts.
var symptoms = map[plan.Kind][]symptom{
	plan.PullImage: {
		{podspec.RegistryUnreachable, []string{"dial tcp"}}, // even if it was on the way to a token
		{podspec.RegistryDenied, []string{
			"401 unauthorized", "403 forbidden", "access denied", "authorization failed", "failed to authorize", "basic auth credentials", "denied: ",
		}},
		{podspec.RegistryRateLimited, []string{"too many requests"}},
		{podspec.ImageWrongPlatform, []string{"no match for platform"}},
		{podspec.ImageNotFound, []string{"not found", "manifest unknown"}},
		{podspec.RegistryUnreachable, []string{
			"no such host", "connection refused", "i/o timeout", "x509: ", "tls: ", "network is unreachable", "connection reset", ": eof",
			"handshake timeout", "timeout awaiting", "deadline exceeded", "bad gateway", "service unavailable", "gateway time",
		}},
	},
	plan.RunSandbox:  {networkPlugin},
	plan.StopSandbox: {networkPlugin},
}

var networkPlugin = symptom{podspec.NetworkPluginFailed, []string{"setup network", "destroy network", "cni plugin", "plugin type="}}
