package check

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
)

// Agent is a node agent's process.
type Agent struct {
	Process string // its folder in /proc
	Program string
	Args    []string
}

// RunningAgent finds the kubelet, or the cleat, of this machine. One in a container is another node's.
func RunningAgent() (Agent, error) {
	processes, err := filepath.Glob("/proc/[0-9]*")
	if err != nil {
		return Agent{}, err
	}
	for _, process := range processes {
		line, _ := os.ReadFile(process + "/cmdline") // it may have ended
		words := strings.Split(strings.TrimSuffix(string(line), "\x00"), "\x00")
		name := filepath.Base(words[0])
		if name != "kubelet" && name != "cleat" || len(words) < 2 || !strings.HasPrefix(words[1], "-") {
			continue
		}
		// Any user can give a process that name, and the files that it names can make a check run programs.
		if isRootsOwn(process) {
			return Agent{process, words[0], words[1:]}, nil
		}
	}
	return Agent{}, errors.New("found no running kubelet to take the flags from: run this as root, or give the agent's flags")
}

// isRootsOwn is false for a process that a user started, and for one that has a second ID in a namespace of its own.
func isRootsOwn(process string) bool {
	status, _ := os.ReadFile(process + "/status")
	return strings.Contains(string(status), "\nUid:\t0\t0\t") && strings.Contains(string(status), "\nNSpid:\t"+filepath.Base(process)+"\n")
}
