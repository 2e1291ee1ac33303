package main

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"k8s.io/klog/v2"
)

// captured returns what the function writes to one of the standard streams.
func captured(t *testing.T, stream **os.File, run func() error) string {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "out"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	original := *stream
	defer func() { *stream = original }()
	*stream = file
	if err := run(); err != nil {
		t.Fatal(err)
	}
	out, _ := os.ReadFile(file.Name())
	return string(out)
}

func TestWhatCommandsPrint(t *testing.T) {
	for line, want := range map[string]string{
		"--version":       `^Kubernetes v1\.\d+\.\d+\+cleat[\w.]+\n$`, // kubeadm parses this
		"--help":          `(?s)check .*cleat help flags.*cleat-swap`,
		"help flags":      `--max-pods \(default 110\)`,
		"version":         `commit \w+`,
		"check --help":    `cleat check FILE`,
		"completion bash": `--kubeconfig`,
	} {
		out := captured(t, &os.Stdout, func() error { return dispatch(t.Context(), strings.Fields(line)) })
		if !regexp.MustCompile(want).MatchString(out) {
			t.Errorf("cleat %s printed:\n%s", line, out)
		}
	}
}

func TestNoVerbosityLogsRequestBodies(t *testing.T) {
	defer slog.SetDefault(slog.Default())
	defer klog.ClearLogger()
	out := captured(t, &os.Stderr, func() error {
		setUpLog("json", 10)
		slog.Debug("own")
		klog.Background().V(6).Info("request")
		klog.Background().V(8).Info("body")
		return nil
	})
	if !strings.Contains(out, `"msg":"own"`) || !strings.Contains(out, `"msg":"request"`) || strings.Contains(out, "body") {
		t.Errorf("logged:\n%s", out)
	}
}

func TestTheNameAloneOnATerminalStartsNoAgent(t *testing.T) {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR, 0)
	if err != nil {
		t.Skip(err)
	}
	defer terminal.Close()
	defer func(original *os.File) { os.Stdin = original }(os.Stdin)
	if os.Stdin = terminal; !onTerminal() {
		t.Fatal("the terminal is not recognised") // and going on would start an agent on this machine
	}
	out := captured(t, &os.Stdout, func() error {
		err = dispatch(t.Context(), nil)
		return nil
	})
	if !errors.Is(err, exitCode(2)) || !strings.Contains(out, "Usage:") {
		t.Errorf("got %v after:\n%s", err, out)
	}
}
