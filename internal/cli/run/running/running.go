// Package running finds the nodes of `cleat run` on this machine. It goes by their processes, so that nothing is
// left to go stale when one is killed.
package running

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// NodeStage is the name that a node's process has. Its arguments are "run" and its workspace.
const NodeStage = "cleat-run-node"

// Root is the agent's --root-dir in a workspace.
func Root(workspace string) string { return filepath.Join(workspace, "node") }

// Roots lists the Root of each run.
func Roots() (roots []string) {
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline") // the pattern is sound
	for _, file := range files {
		line, _ := os.ReadFile(file) // the process may have ended
		args := strings.Split(string(line), "\x00")
		// Anybody can start a process of that name.
		if len(args) > 2 && args[0] == NodeStage && isRoots(file) && isRoots(args[2]) {
			roots = append(roots, Root(args[2]))
		}
	}
	return roots
}

// isRoots reports whether only root can change what is at the path.
func isRoots(path string) bool {
	var stat syscall.Stat_t
	return filepath.IsAbs(path) && syscall.Lstat(path, &stat) == nil && stat.Uid == 0 && stat.Mode&0o022 == 0
}
