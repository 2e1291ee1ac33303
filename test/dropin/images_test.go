package dropin

import (
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"cleat/test/cluster"
)

// privateImage serves an image that takes a password, and makes the Secret "login" that has it.
func privateImage(t *testing.T, c *cluster.Cluster) string {
	t.Helper()
	const password = "open-sesame"
	c.AddImage(t, "private:1", cluster.Image{})
	registry := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "127.0.0.1:5080"})
	registry.Transport = c.HTTP().Transport
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, given, _ := r.BasicAuth(); given != password {
			w.Header().Set("WWW-Authenticate", `Basic realm="private"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		registry.ServeHTTP(w, r)
	})}
	listener := c.Listen(t, "127.0.0.1:5081")
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })

	hosts := filepath.Join(c.Dir, "certs.d/private.test")
	cluster.Must(t, os.Mkdir(hosts, 0o755))
	cluster.Must(t, os.WriteFile(hosts+"/hosts.toml", []byte("server = \"http://127.0.0.1:5081\"\n[host.\"http://127.0.0.1:5081\"]\n"), 0o644))
	c.Kubectl(t, "create", "secret", "docker-registry", "login", "--docker-server=private.test", "--docker-username=ann", "--docker-password="+password)
	return "private.test/private:1"
}

func using(image string, policy v1.PullPolicy, secrets ...string) func(*v1.Pod) {
	return func(p *v1.Pod) {
		p.Spec.Containers[0].Image, p.Spec.Containers[0].ImagePullPolicy = image, policy
		for _, name := range secrets {
			p.Spec.ImagePullSecrets = append(p.Spec.ImagePullSecrets, v1.LocalObjectReference{Name: name})
		}
	}
}

func waitsFor(reason string) func(*v1.Pod) bool {
	return func(p *v1.Pod) bool {
		waiting := cluster.Main(p).State.Waiting
		return waiting != nil && strings.Contains(waiting.Reason, reason)
	}
}

func testPrivateImage(t *testing.T, c *cluster.Cluster) {
	image := privateImage(t, c)
	c.Run(t, cluster.Pod("owner", cluster.Idle, using(image, v1.PullIfNotPresent, "missing", "login")))
	c.Create(t, cluster.Pod("stranger", cluster.Idle, using(image, v1.PullIfNotPresent)))
	c.Pods.Wait(t, "stranger", "cannot pull", waitsFor("ImagePull"))
	c.Run(t, cluster.Pod("colleague", cluster.Idle, using(image, v1.PullNever, "login")))
	if strings.Contains(c.Log(cluster.Agent), "open-sesame") {
		t.Error("the password is in the log")
	}
}
