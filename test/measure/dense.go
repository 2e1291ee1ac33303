package main

// Many pods at once.

import (
	"fmt"
	"time"
)

// dense ends the agent, so it comes last.
func dense() {
	names := burst("burst", *density)
	idle("loaded")
	tuneRuntime(true)
	time.Sleep(*window / 3) // the agent finds the runtime again
	idle("tuned")
	tuneRuntime(false)
	drain("drain", names)
	floorBurst()
}

// crowd slows containerd's sampling, which would otherwise take most of a small machine.
func crowd() {
	tuneRuntime(true)
	names := burst("crowd.burst", *crowded)
	idle("crowd")
	scrape() // the first one fills caches
	began, cpu := time.Now(), cpuTime("agent")
	scrape()
	fmt.Printf("crowd.scrape.wall %d ms\ncrowd.scrape.agent-cpu %d ms\n", time.Since(began).Milliseconds(), (cpuTime("agent") - cpu).Milliseconds())
	drain("crowd.drain", names)
}

func burst(figure string, pods int) (names []string) {
	reads, writes := podReads(), statusWrites()
	began, cpu, runtimeCPU := time.Now(), cpuTime("agent"), cpuTime("containerd")
	for i := range pods {
		names = append(names, fmt.Sprint("dense", i))
		create(names[i], pause, nil)
	}
	for _, name := range names {
		until(name, ready)
	}
	fmt.Printf("%[1]s.wall %[2]d ms\n%[1]s.agent-cpu %.1[3]f ms-per-pod\n%[1]s.containerd-cpu %.1[4]f ms-per-pod\n", figure, time.Since(began).Milliseconds(),
		1000*(cpuTime("agent")-cpu).Seconds()/float64(pods), 1000*(cpuTime("containerd")-runtimeCPU).Seconds()/float64(pods))
	fmt.Printf("%[1]s.pod-gets %.2[2]f per-pod\n%[1]s.status-writes %.2[3]f per-pod\n", figure, (podReads()-reads)/float64(pods), (statusWrites()-writes)/float64(pods))
	return names
}

func drain(figure string, names []string) {
	began := time.Now()
	remove(names...)
	fmt.Printf("%s.wall %d ms\n", figure, time.Since(began).Milliseconds())
}
