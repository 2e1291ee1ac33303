package explain_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"cleat/test/cluster"
)

// streams takes each kind of stream from kubectl through the API server and the agent to the runtime.
func streams(t *testing.T, c *cluster.Cluster) {
	c.Run(t, pod("shell", `mkdir /tmp/www; echo served >/tmp/www/index.html; httpd -p 127.0.0.1:8099 -h /tmp/www; echo up >/m/shell
		read word; echo $word >/m/attached; `+cluster.Idle, func(_ *v1.Pod, c *v1.Container) { c.Stdin = true }))
	c.WaitMarks(t, "shell", "up")

	large := strings.Repeat("0123456789", 200_000)
	out, err := c.Try(strings.NewReader(large), "kubectl", "exec", "-i", "shell", "--", "sh", "-c", "cat; exit 7")
	if out != large || err == nil || !strings.Contains(err.Error(), "exit code 7") {
		t.Errorf("exec gave back %d of %d bytes, and %v", len(out), len(large), err)
	}

	c.Kubectl(t, "cp", "shell:/tmp/www/index.html", c.Dir+"/copied")
	if copied, _ := os.ReadFile(c.Dir + "/copied"); string(copied) != "served\n" {
		t.Errorf("cp brought %q", copied)
	}

	_, err = c.Try(strings.NewReader("typed\n"), "kubectl", "attach", "-i", "shell")
	cluster.Must(t, err)
	c.WaitMarks(t, "attached", "typed")

	forward := c.Command(t.Context(), "kubectl", "port-forward", "shell", "8100:8099")
	progress, err := forward.StdoutPipe()
	cluster.Must(t, err)
	cluster.Must(t, forward.Start())
	_, err = bufio.NewReader(progress).ReadString('\n')
	cluster.Must(t, err)
	reply, err := c.HTTP().Get("http://127.0.0.1:8100/")
	cluster.Must(t, err)
	defer reply.Body.Close()
	if page, _ := io.ReadAll(reply.Body); reply.StatusCode != http.StatusOK || string(page) != "served\n" {
		t.Errorf("port-forward gave %s: %q", reply.Status, page)
	}
}

func rotatedLogs(t *testing.T, c *cluster.Cluster) {
	const batches, batch = 3, 1000
	c.Run(t, pod("talker", fmt.Sprintf("for i in $(seq %d); do seq $((i * %[2]d - %[2]d + 1)) $((i * %[2]d)); %s; done", batches, batch, cluster.Gate("talk$i")),
		func(p *v1.Pod, _ *v1.Container) { cluster.Never(p) }))
	var followed strings.Builder
	follower := c.Command(t.Context(), "kubectl", "logs", "-f", "talker")
	follower.Stdout = &followed
	cluster.Must(t, follower.Start())
	for i := 1; i <= batches; i++ {
		cluster.Eventually(t, "the log is rotated", func() bool {
			rotated, _ := filepath.Glob(c.Path("/var/log/pods/default_talker_*/main/0.log.*"))
			// A file that is being gzipped has several names.
			stamp := func(path string) string { return strings.Split(filepath.Base(path), ".")[2] }
			return len(slices.CompactFunc(rotated, func(a, b string) bool { return stamp(a) == stamp(b) })) >= i
		})
		c.Mark(t, fmt.Sprint("talk", i))
	}
	cluster.Must(t, follower.Wait())

	var all []string
	for line := range batches * batch {
		all = append(all, fmt.Sprint(line+1))
	}
	if followed.String() != strings.Join(all, "\n")+"\n" {
		t.Errorf("followed %d lines of %d, or not in order", strings.Count(followed.String(), "\n"), len(all))
	}
	if tail := c.Kubectl(t, "logs", "talker", "--tail=2500"); tail != strings.Join(all[500:], "\n") {
		t.Errorf("the tail begins %.20q", tail)
	}
}
