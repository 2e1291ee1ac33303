package sim

import (
	"fmt"
	"runtime"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"cleat/test/sim/containerd"
)

// fullOf returns a calm world in which that many pods run.
func fullOf(tb testing.TB, pods int) *world {
	tb.Helper()
	w := newWorld(1, Options{})
	tb.Cleanup(w.Close)
	w.capacity += int64(pods) * restingMemory
	w.startAgent()
	for i := range pods {
		w.submit(w.plainPod(fmt.Sprint("pod", i)))
	}
	w.run(time.Minute/2 + time.Duration(pods)*100*time.Millisecond) // sandboxes are made in turns
	for _, pod := range w.api.List() {
		if !isTrue(pod, v1.PodReady) {
			tb.Fatalf("%v is not ready: %v", status{pod}, w.Violation)
		}
	}
	return w
}

// crashOne makes a container exit, and runs until the API shows its successor.
func crashOne(tb testing.TB, w *world, c *containerd.Container) {
	tb.Helper()
	name := c.Sandbox.Config.Metadata.Name
	restarted := func() bool {
		shown := w.api.Pod(name).Status.ContainerStatuses[0]
		return shown.Ready && bareID(shown.ContainerID) != c.ID
	}
	w.runtime.Exit(c, 1)
	if w.Run(time.Minute, restarted); !restarted() || w.Violation != nil {
		tb.Fatalf("%v was not restarted: %v", c, w.Violation)
	}
}

func heapBytes() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func TestOneEventCostsTheSameOnAFullNode(t *testing.T) {
	allocations := map[int]float64{}
	for _, pods := range []int{20, 1100} {
		w, next := fullOf(t, pods), 0
		allocations[pods] = testing.AllocsPerRun(15, func() {
			crashOne(t, w, w.runtime.Containers[next])
			next++
		})
	}
	if allocations[1100] > 1.2*allocations[20] {
		t.Errorf("allocations for one restart, by the number of pods: %v", allocations)
	}
}

func TestAnIdleNodeTakesNoSteps(t *testing.T) {
	w := fullOf(t, 100)
	const minutes = 4
	before := w.agent.Steps
	w.run(minutes * time.Minute)
	if steps := w.agent.Steps - before; steps > minutes*7 { // the fleet's for each listing, and the evictor's for each sample
		t.Errorf("%d steps in %d idle minutes", steps, minutes)
	}
}

// BenchmarkRestart times all that follows from one container's exit, with the models' share and without.
// Its memory is what the agent lets go of when it dies: the heap, without goroutines' stacks.
func BenchmarkRestart(b *testing.B) {
	const batch = 100 // first restarts, which have no back-off
	for _, pods := range []int{110, 550, 1100} {
		b.Run(fmt.Sprint(pods, "pods"), func(b *testing.B) {
			b.ReportAllocs()
			var spent time.Duration
			for done := 0; done < b.N; {
				b.StopTimer()
				w := fullOf(b, pods)
				w.agent.Spent = 0
				b.StartTimer()
				for i := 0; i < batch && done < b.N; i, done = i+1, done+1 {
					crashOne(b, w, w.runtime.Containers[i])
				}
				spent += w.agent.Spent
			}
			b.StopTimer()
			b.ReportMetric(float64(spent)/float64(b.N), "agent-ns/op")
			w := fullOf(b, pods)
			with := heapBytes()
			w.rebooting = true // so that it stays down
			w.crash(0)
			w.run(time.Hour)
			w.Close()
			b.ReportMetric((with-heapBytes())/float64(pods), "heap-B/pod")
		})
	}
}
