package core

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	. "cleat/test/cluster"
)

func wantOutput(t *testing.T, c *Cluster, want string, args ...string) {
	t.Helper()
	if got := c.Kubectl(t, args...); got != want {
		t.Errorf("kubectl %s printed %q, not %q", strings.Join(args, " "), got, want)
	}
}

// stream starts kubectl, and returns its input and a function that reads the next line of its output.
func stream(t *testing.T, c *Cluster, args ...string) (io.Writer, func() string) {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	cmd := c.Command(ctx, append([]string{"kubectl"}, args...)...)
	in, err := cmd.StdinPipe()
	Must(t, err)
	out, err := cmd.StdoutPipe()
	Must(t, err)
	Must(t, cmd.Start())
	t.Cleanup(func() { cancel(); _ = cmd.Wait() })
	lines := bufio.NewScanner(out)
	return in, func() string {
		lines.Scan()
		return lines.Text()
	}
}

func kubectlLogs(t *testing.T, c *Cluster) {
	c.Create(t, Pod("talker", "if [ ! -e /m/talker ]; then touch /m/talker; echo crashed; exit 1; fi; echo one; echo two; "+
		Gate("talker-go")+"; echo three; "+Idle, HostNetwork))
	c.Pods.Wait(t, "talker", "is restarted", func(p *v1.Pod) bool { return Ready(p) && Main(p).RestartCount == 1 })
	_, next := stream(t, c, "logs", "--follow", "talker")
	followed := next() + " " + next()
	c.Mark(t, "talker-go")
	if followed += " " + next(); followed != "one two three" {
		t.Errorf("following gave %q", followed)
	}
	wantOutput(t, c, "crashed", "logs", "--previous", "talker")
	wantOutput(t, c, "two\nthree", "logs", "--tail=2", "talker")
	wantOutput(t, c, "one\nt", "logs", "--limit-bytes=5", "talker")
}

func kubectlExecAndCopy(t *testing.T, c *Cluster) {
	c.Run(t, Pod("shell", Idle, HostNetwork))
	out, err := c.Try(strings.NewReader("typed"), "kubectl", "exec", "-i", "shell", "--", "sh", "-c", "tr a-z A-Z; echo oops >&2; exit 9")
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 9 || out != "TYPED" || !strings.Contains(err.Error(), ": oops") {
		t.Errorf("exec gave %q and %v", out, err)
	}

	sent, there, back := make([]byte, 1<<20), filepath.Join(c.Dir, "sent"), filepath.Join(c.Dir, "fetched")
	_, _ = rand.Read(sent)
	Must(t, os.WriteFile(there, sent, 0o644))
	c.Kubectl(t, "cp", there, "shell:/tmp/file")
	c.Kubectl(t, "cp", "shell:/tmp/file", back)
	if fetched, err := os.ReadFile(back); err != nil || !bytes.Equal(fetched, sent) {
		t.Errorf("the file came back with %d other bytes: %v", len(fetched), err)
	}
}

func kubectlAttach(t *testing.T, c *Cluster) {
	c.Run(t, Pod("listener", `read word; echo "heard $word"; `+Idle, HostNetwork, func(p *v1.Pod) {
		p.Spec.Containers[0].Stdin = true
	}))
	in, next := stream(t, c, "attach", "-i", "listener")
	_, err := io.WriteString(in, "you\n")
	Must(t, err)
	if line := next(); line != "heard you" {
		t.Errorf("attach gave %q", line)
	}
	remove(t, c, "listener")
}

func kubectlPortForward(t *testing.T, c *Cluster) {
	c.Run(t, Pod("web", "echo served >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp; echo up >/m/web; "+Idle))
	c.WaitMarks(t, "web", "up")
	_, next := stream(t, c, "port-forward", "--address=127.0.0.1", "web", ":80")
	announced := strings.Fields(next()) // Forwarding from ADDRESS -> 80
	if len(announced) < 3 {
		t.Fatalf("port-forward said %q", announced)
	}
	reply, err := c.HTTP().Get("http://" + announced[2])
	Must(t, err)
	defer reply.Body.Close()
	if page, err := io.ReadAll(reply.Body); string(page) != "served\n" {
		t.Errorf("the port gave %q and %v", page, err)
	}
}

func kubectlDebug(t *testing.T, c *Cluster) {
	pod := c.Run(t, Pod("patient", ": patient-zero; "+Idle))
	c.Kubectl(t, "debug", "patient", "--image", Busybox, "--container", "doctor", "--target", "main", "--profile", "baseline",
		"--", "grep", "-o", "patient-zero", "/proc/1/cmdline")
	c.Pods.Wait(t, "patient", "has been examined", func(p *v1.Pod) bool { return Status(p, "doctor").State.Terminated != nil })
	wantOutput(t, c, "patient-zero", "logs", "patient", "-c", "doctor")
	stillRuns(t, c.Node, pod)
}
