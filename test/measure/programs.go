package main

// The box's programs: ending and starting them, and what they use.

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func inBox(file string) string { return filepath.Join(os.Getenv("BOX"), file) }

func read(file string) string { return string(must(os.ReadFile(file))) }

func pid(program string) int {
	return must(strconv.Atoi(strings.TrimSpace(read(inBox(program + ".pid")))))
}

func end(program string, signal syscall.Signal) {
	process := pid(program)
	check(syscall.Kill(process, signal))
	poll("the end of "+program, func() bool { return syscall.Kill(process, 0) != nil })
}

// launch starts a program again as the box started it.
func launch(program string) {
	log := must(os.OpenFile(inBox(program+".log"), os.O_WRONLY|os.O_APPEND, 0))
	defer log.Close()
	command := exec.Command("bash", "-c", "exec "+read(inBox(program+".cmd")))
	command.Stdout, command.Stderr, command.SysProcAttr = log, log, &syscall.SysProcAttr{Setsid: true}
	check(command.Start())
	check(os.WriteFile(inBox(program+".pid"), []byte(strconv.Itoa(command.Process.Pid)), 0o644))
	go func() { _ = command.Wait() }() // only to reap it
}

const slowSampling = "[plugins.\"io.containerd.cri.v1.runtime\"]\nstats_collect_period = \"5m\"\n"

// tuneRuntime restarts containerd with its sampling of every container slowed, or as it comes.
func tuneRuntime(slow bool) {
	config := strings.TrimSuffix(read(inBox("containerd.toml")), slowSampling)
	if slow {
		config += slowSampling
	}
	check(os.WriteFile(inBox("containerd.toml"), []byte(config), 0o644))
	end("containerd", syscall.SIGTERM)
	launch("containerd")
	poll("containerd with its new period", func() bool {
		time.Sleep(100 * time.Millisecond)
		soon, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		status, err := runtime.Status(soon, &cri.StatusRequest{Verbose: true})
		return err == nil && strings.Contains(status.Info["config"], `"5m"`) == slow
	})
}

func cpuTime(program string) time.Duration { return must(processTime(pid(program))) }

// processTime reads a process's CPU clock, which unlike its threads' counters includes threads that have ended.
func processTime(process int) (time.Duration, error) {
	const scheduledTime = 2 // with the complemented PID above it, as clock_getcpuclockid builds a clock's ID
	var spent unix.Timespec
	err := unix.ClockGettime(^int32(process)<<3|scheduledTime, &spent)
	return time.Duration(spent.Nano()), err
}

// parts lists the processes that a node is made of, besides what its pods run.
func parts() map[string][]int {
	found := map[string][]int{"agent": {pid("agent")}, "containerd": {pid("containerd")}}
	for _, file := range must(filepath.Glob("/proc/[0-9]*/comm")) {
		name, _ := os.ReadFile(file) // it may have ended
		if part := map[string]string{"containerd-shim\n": "shims", "pause\n": "pause"}[string(name)]; part != "" {
			found[part] = append(found[part], must(strconv.Atoi(strings.Split(file, "/")[2])))
		}
	}
	return found
}

// mebibytes reads a figure from one of a process's files that give them in kB.
func mebibytes(process int, file, figure string) float64 {
	found := regexp.MustCompile(`(?m)^` + figure + `:\s+(\d+)`).FindStringSubmatch(read(fmt.Sprintf("/proc/%d/%s", process, file)))
	return must(strconv.ParseFloat(found[1], 64)) / 1024
}

// idle reports what the node uses and asks over one window, after a rest.
func idle(name string) {
	time.Sleep(*window / 3)
	processes, spent := parts(), map[string]float64{}
	count := func(sign float64) {
		for part, all := range processes {
			for _, process := range all {
				spent[part] += sign * must(processTime(process)).Seconds()
			}
		}
	}
	before, _ := audited()
	count(-1)
	time.Sleep(*window)
	count(1)
	after, watches := audited()
	fmt.Printf("%[1]s.requests %.1[2]f per-minute\n%[1]s.watches %[3]d open\n", name, float64(after-before)/window.Minutes(), watches)
	var cpu, memory float64
	for _, part := range []string{"agent", "containerd", "shims", "pause"} {
		millicores := 1000 * spent[part] / window.Seconds()
		fmt.Printf("%s.%s-cpu %.2f millicores\n", name, part, millicores)
		cpu += millicores
		for _, process := range processes[part] {
			memory += mebibytes(process, "smaps_rollup", "Pss") // the shims share most of their pages
		}
	}
	fmt.Printf("%[1]s.node-cpu %.2[2]f millicores\n%[1]s.node-pss %.0[3]f MiB\n", name, cpu, memory)
	fmt.Printf("%[1]s.agent-rss %.1[2]f MiB\n%[1]s.agent-rssanon %.1[3]f MiB\n", name, mebibytes(pid("agent"), "status", "VmRSS"), mebibytes(pid("agent"), "status", "RssAnon"))
}
