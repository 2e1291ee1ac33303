package main

// A pod as people run them: init containers, a sidecar, probes, a ConfigMap, a Secret, and images that take time to pull.

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync"
	"time"

	"golang.org/x/time/rate"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	slowRegistry   = "127.0.0.1:5081"
	bytesPerSecond = 20e6
	initWork       = 2 * time.Second
	listenDelay    = 300 * time.Millisecond
)

// In the order in which the pod needs them.
var bulky = []string{slowRegistry + "/bulky/init:1", slowRegistry + "/bulky/sidecar:1", slowRegistry + "/bulky/app:1"}

type throttled struct {
	http.ResponseWriter
	limit *rate.Limiter
}

func (t throttled) Write(data []byte) (int, error) {
	check(t.limit.WaitN(ctx, len(data)))
	return t.ResponseWriter.Write(data)
}

// serveSlowly stands before the box's registry. All pulls share its rate.
func serveSlowly() {
	proxy, limit := httputil.NewSingleHostReverseProxy(must(url.Parse("http://127.0.0.1:5080"))), rate.NewLimiter(bytesPerSecond, 1<<18)
	serve(slowRegistry, func(w http.ResponseWriter, r *http.Request) { proxy.ServeHTTP(throttled{w, limit}, r) })
}

func serve(address string, handler http.HandlerFunc) {
	listener := must(net.Listen("tcp", address))
	go func() { check(http.Serve(listener, handler)) }()
}

func realSpec() core.PodSpec {
	settings := core.LocalObjectReference{Name: prefix + "real"}
	container := func(name, image, script string) core.Container {
		return core.Container{Name: name, Image: image, Command: []string{"sh", "-c", script},
			EnvFrom:      []core.EnvFromSource{{SecretRef: &core.SecretEnvSource{LocalObjectReference: settings}}},
			VolumeMounts: []core.VolumeMount{{Name: "settings", MountPath: "/settings"}}}
	}
	server := func(name string, port int32) core.Container {
		c := container(name, bulky[2], fmt.Sprintf("sleep %g; exec httpd -f -p %d", listenDelay.Seconds(), port))
		c.ReadinessProbe = &core.Probe{PeriodSeconds: 1, ProbeHandler: core.ProbeHandler{TCPSocket: &core.TCPSocketAction{Port: intstr.FromInt32(port)}}}
		return c
	}
	work := fmt.Sprintf("sleep %g", initWork.Seconds())
	sidecar := container("sidecar", bulky[1], "exec sleep 3600")
	sidecar.RestartPolicy = new(core.ContainerRestartPolicyAlways)
	return core.PodSpec{
		NodeName: "node1", TerminationGracePeriodSeconds: new(int64(1)),
		Volumes:        []core.Volume{{Name: "settings", VolumeSource: core.VolumeSource{ConfigMap: &core.ConfigMapVolumeSource{LocalObjectReference: settings}}}},
		InitContainers: []core.Container{container("migrate", bulky[0], work), container("warm", bulky[0], work), sidecar},
		Containers:     []core.Container{server("web", 8080), server("api", 8081)},
	}
}

func realPods() {
	serveSlowly()
	named := meta.ObjectMeta{Name: prefix + "real"}
	must(api.ConfigMaps("default").Create(ctx, &core.ConfigMap{ObjectMeta: named, Data: map[string]string{"mode": "live"}}, meta.CreateOptions{}))
	must(api.Secrets("default").Create(ctx, &core.Secret{ObjectMeta: named, StringData: map[string]string{"KEY": "none"}}, meta.CreateOptions{}))
	var samples, floors [2][]time.Duration // with the images absent, and present
	for i := range (*runs + 2) / 3 {
		forgetImages()
		for state := range samples {
			name := fmt.Sprint("real", i, "-", state)
			timed(&samples[state], func() { submit(name, realSpec()); until(name, ready) })
			remove(name)
		}
		withoutAgent(func() {
			forgetImages()
			for state := range floors {
				var bare barePod
				timed(&floors[state], func() { bare = criticalPath(fmt.Sprint("real", i, "-", state), state == 0) })
				bare.remove()
			}
		})
	}
	for state, name := range []string{"real.absent", "real.present"} {
		report(name, samples[state])
		report("floor."+name, floors[state])
	}
}

func forgetImages() {
	poll("the agent's clean-up", runtimeIsEmpty) // a container holds its image's layers
	for _, image := range bulky {
		must(images.RemoveImage(ctx, &cri.RemoveImageRequest{Image: &cri.ImageSpec{Image: image}}))
	}
}

// criticalPath makes the pod's calls with no agent. The images come one after the other, from the first moment.
func criticalPath(name string, pull bool) barePod {
	arrived := map[string]*sync.WaitGroup{}
	for _, image := range bulky {
		arrived[image] = new(sync.WaitGroup)
		arrived[image].Add(1)
	}
	go func() {
		for _, image := range bulky {
			if pull {
				must(images.PullImage(ctx, &cri.PullImageRequest{Image: &cri.ImageSpec{Image: image}}))
			}
			arrived[image].Done()
		}
	}()
	pod, spec := bareSandbox(name), realSpec()
	start := func(c core.Container) {
		arrived[c.Image].Wait()
		config := pod.request.Config
		config.Metadata.Name, config.LogPath, config.Image.Image, config.Command = c.Name, c.Name+".log", c.Image, c.Command
		pod.start()
	}
	for _, c := range spec.InitContainers {
		if start(c); c.RestartPolicy == nil {
			time.Sleep(initWork - 50*time.Millisecond) // polling would slow the runtime
			poll(c.Name, func() bool {
				return must(runtime.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: pod.container})).Status.State == cri.ContainerState_CONTAINER_EXITED
			})
		}
	}
	for _, c := range spec.Containers {
		start(c)
	}
	ip := must(runtime.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: pod.sandbox})).Status.Network.Ip
	for _, c := range spec.Containers {
		poll(c.Name, func() bool {
			conn, err := net.Dial("tcp", net.JoinHostPort(ip, c.ReadinessProbe.TCPSocket.Port.String()))
			return err == nil && conn.Close() == nil
		})
	}
	return pod
}
