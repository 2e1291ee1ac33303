// Measure times whichever node agent runs in a box, as an API client sees it.
// It prints one "name value unit" line per figure: box in NAME measure [-pods N] [STEP...]
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
	watchtools "k8s.io/client-go/tools/watch"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/klog/v2"
)

const (
	pause   = "registry.k8s.io/pause:3.10.2"
	busybox = "registry.k8s.io/e2e-test-images/busybox:1.37.0-2"
)

var (
	runs    = flag.Int("runs", 15, "samples per latency")
	density = flag.Int("pods", 100, "pods in the burst and in the loaded idle window")
	crowded = flag.Int("crowd", 500, "pods on the crowded node; half as many are there when the agent restarts")
	window  = flag.Duration("window", time.Minute, "length of an idle window")
	ctx     = context.Background()
	api     *client.CoreV1Client
	runtime cri.RuntimeServiceClient
	images  cri.ImageServiceClient
	prefix  = fmt.Sprintf("m%d-", time.Now().Unix()%1e5)

	mu   sync.Mutex
	seen = map[string]*core.Pod{}
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "measure:", err)
		os.Exit(1)
	}
}

func main() {
	flag.Parse()
	klog.SetLogger(logr.Discard()) // the watch would complain throughout the outage
	config := must(clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG")))
	config.QPS = -1
	api = must(client.NewForConfig(config))
	conn := must(grpc.NewClient("unix:///run/containerd/containerd.sock", grpc.WithTransportCredentials(insecure.NewCredentials())))
	runtime, images = cri.NewRuntimeServiceClient(conn), cri.NewImageServiceClient(conn)
	// The server drops a watch whose client falls behind, as this one can on a full machine.
	version := must(api.Pods("default").List(ctx, meta.ListOptions{})).ResourceVersion
	go follow(must(watchtools.NewRetryWatcherWithContext(ctx, version, &cache.ListWatch{WatchFuncWithContext: api.Pods("default").Watch})))

	create("warm", busybox, nil, "true")
	until("warm", succeeded)
	remove("warm")
	steps := flag.Args()
	if len(steps) == 0 {
		steps = []string{"idle", "start", "job", "config", "dense"}
	}
	for _, step := range steps {
		run, known := map[string]func(){"idle": func() { idle("idle0") }, "start": start, "job": job, "config": reconfigure,
			"real": realPods, "join": join, "dense": dense, "busy": busy, "resume": resume, "crowd": crowd}[step]
		if !known {
			check(fmt.Errorf("no such step: %s", step))
		}
		run()
	}
}

func follow(w watch.Interface) {
	for event := range w.ResultChan() {
		pod, ok := event.Object.(*core.Pod)
		if !ok {
			return // it cannot be resumed
		}
		mu.Lock()
		if seen[pod.Name] = pod; event.Type == watch.Deleted {
			delete(seen, pod.Name)
		}
		mu.Unlock()
	}
}

func poll(what string, done func() bool) {
	for deadline := time.Now().Add(10 * time.Minute); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			check(fmt.Errorf("gave up on %s", what))
		}
	}
}

func until(name string, holds func(*core.Pod) bool) (pod *core.Pod) {
	poll(name, func() bool {
		mu.Lock()
		defer mu.Unlock()
		pod = seen[prefix+name]
		return holds(pod)
	})
	return pod
}

func succeeded(p *core.Pod) bool { return p != nil && p.Status.Phase == core.PodSucceeded }
func absent(p *core.Pod) bool    { return p == nil }
func ready(p *core.Pod) bool {
	return p != nil && slices.ContainsFunc(p.Status.Conditions, func(c core.PodCondition) bool {
		return c.Type == core.PodReady && c.Status == core.ConditionTrue
	})
}

// create binds an ordinary pod, service account token included, to the node. One with a command runs once.
func create(name, image string, volume *core.VolumeSource, command ...string) {
	spec := core.PodSpec{NodeName: "node1", Containers: []core.Container{{Name: "c", Image: image, Command: command}}}
	if command != nil {
		spec.RestartPolicy = core.RestartPolicyNever
	}
	if volume != nil {
		spec.Volumes = []core.Volume{{Name: "v", VolumeSource: *volume}}
		spec.Containers[0].VolumeMounts = []core.VolumeMount{{Name: "v", MountPath: "/v"}}
	}
	submit(name, spec)
}

func submit(name string, spec core.PodSpec) {
	must(api.Pods("default").Create(ctx, &core.Pod{ObjectMeta: meta.ObjectMeta{Name: prefix + name}, Spec: spec}, meta.CreateOptions{}))
}

func remove(names ...string) {
	for _, name := range names {
		check(api.Pods("default").Delete(ctx, prefix+name, meta.DeleteOptions{}))
	}
	for _, name := range names {
		until(name, absent)
	}
}

// timed pauses first, for a varying time, so that samples do not lock onto an agent's polling period.
func timed(samples *[]time.Duration, work func()) {
	time.Sleep(time.Duration(200+len(*samples)*379%1000) * time.Millisecond)
	began := time.Now()
	work()
	*samples = append(*samples, time.Since(began))
}

func report(name string, samples []time.Duration) {
	slices.Sort(samples)
	fmt.Printf("%s.median %d ms\n%s.max %d ms\n", name, samples[len(samples)/2].Milliseconds(), name, samples[len(samples)-1].Milliseconds())
}

// served counts the requests that the API server has answered, of those that carry all the labels.
func served(labels ...string) (total float64) {
	for line := range strings.Lines(string(must(api.RESTClient().Get().AbsPath("/metrics").DoRaw(ctx)))) {
		if strings.HasPrefix(line, "apiserver_request_total{") &&
			!slices.ContainsFunc(labels, func(label string) bool { return !strings.Contains(line, label) }) {
			total += must(strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndex(line, " "):]), 64))
		}
	}
	return total
}

func podReads() float64     { return served(`,resource="pods"`, `subresource=""`, `verb="GET"`) }
func statusWrites() float64 { return served(`,resource="pods"`, `subresource="status"`) }

// start takes each sample next to one of the floor, so that both meet the same noise.
func start() {
	var starts, restarts, deletes, bareStarts, bareRestarts, bareDeletes, apiStarts, apiDeletes []time.Duration
	for i := range *runs {
		name := fmt.Sprint("start", i)
		var pod *core.Pod
		timed(&starts, func() { create(name, pause, nil); pod = until(name, ready) })
		timed(&restarts, func() {
			_, id, _ := strings.Cut(pod.Status.ContainerStatuses[0].ContainerID, "://")
			must(runtime.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: id}))
			until(name, func(p *core.Pod) bool { return ready(p) && p.Status.ContainerStatuses[0].RestartCount == 1 })
		})
		timed(&deletes, func() { remove(name) })
		withoutAgent(func() {
			var bare barePod
			timed(&bareStarts, func() { bare = runBare(fmt.Sprint("one", i)) })
			timed(&bareRestarts, bare.restart)
			timed(&bareDeletes, bare.stop)
			bare.remove()
			timed(&apiStarts, func() { startOnPaper(name) })
			timed(&apiDeletes, func() { deleteOnPaper(name) })
		})
	}
	report("start", starts)
	report("restart", restarts)
	report("delete", deletes)
	report("floor.start", bareStarts)
	report("floor.restart", bareRestarts)
	report("floor.delete", bareDeletes)
	report("api.start", apiStarts)
	report("api.delete", apiDeletes)
}

func job() {
	var samples []time.Duration
	for i := range *runs {
		name := fmt.Sprint("job", i)
		timed(&samples, func() { create(name, busybox, nil, "true"); until(name, succeeded) })
		remove(name)
	}
	report("job", samples)
}

func reconfigure() {
	settings := &core.ConfigMap{ObjectMeta: meta.ObjectMeta{Name: prefix + "settings"}, Data: map[string]string{"k": "first"}}
	must(api.ConfigMaps("default").Create(ctx, settings, meta.CreateOptions{}))
	create("config", pause, &core.VolumeSource{ConfigMap: &core.ConfigMapVolumeSource{LocalObjectReference: core.LocalObjectReference{Name: settings.Name}}})
	file := fmt.Sprintf("/var/lib/kubelet/pods/%s/volumes/kubernetes.io~configmap/v/k", until("config", ready).UID)
	var samples []time.Duration
	for i := range 3 {
		time.Sleep(3 * time.Second) // changes that follow each other closely are merged
		settings.Data["k"] = strconv.Itoa(i)
		timed(&samples, func() {
			must(api.ConfigMaps("default").Update(ctx, settings, meta.UpdateOptions{}))
			poll(file, func() bool { got, _ := os.ReadFile(file); return string(got) == settings.Data["k"] })
		})
	}
	report("config", samples)
	remove("config")
}
