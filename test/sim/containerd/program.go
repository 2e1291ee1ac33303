package containerd

import "fmt"

// Forever is a run time, in seconds, that no test outlasts.
const Forever = 1_000_000

// Program is what a container does.
type Program struct {
	Seconds  int
	ExitCode int32
	// Deaf means that it ignores the stop signal. Otherwise the signal makes it exit with 0.
	Deaf bool
}

const (
	script    = `trap %q TERM; sleep %d & wait; exit %d`
	obedience = "exit 0"
)

// Command is the program as both the model and a real shell understand it.
func (p Program) Command() []string {
	onSignal := obedience
	if p.Deaf {
		onSignal = ""
	}
	return []string{"sh", "-c", fmt.Sprintf(script, onSignal, p.Seconds, p.ExitCode)}
}

func parseProgram(command []string) (p Program, err error) {
	if len(command) != 3 || command[0] != "sh" {
		return p, fmt.Errorf("exec: %q: executable file not found", command)
	}
	var onSignal string
	_, err = fmt.Sscanf(command[2], script, &onSignal, &p.Seconds, &p.ExitCode)
	p.Deaf = onSignal != obedience
	return p, err
}
