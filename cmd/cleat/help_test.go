package main

import (
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

func printed(t *testing.T, args ...string) string {
	t.Helper()
	return captured(t, &os.Stdout, func() error {
		if err := dispatch(t.Context(), args); !errors.Is(err, exitCode(0)) {
			return err
		}
		return nil
	})
}

func TestHelpFitsOnAScreen(t *testing.T) {
	help, rows := printed(t, "--help"), 1 // for the next prompt
	for line := range strings.Lines(help) {
		rows += 1 + (len(line)-2)/80
	}
	if rows > 24 {
		t.Errorf("this takes %d rows of 80 columns:\n%s", rows, help)
	}
}

func TestEachCommandHasItsOwnHelp(t *testing.T) {
	for _, c := range commands() {
		if help := printed(t, "help", c.name); !strings.Contains(help, "Usage:") || !strings.Contains(help, "cleat "+c.name) {
			t.Errorf("cleat help %s printed:\n%s", c.name, help)
		}
	}
	if want := "  port, --port (default 10250)\n      The port to serve on. Takes 1..65535\n"; !strings.Contains(printed(t, "help", "fields"), want) {
		t.Errorf("cleat help fields lacks %q", want)
	}
	for _, topic := range []string{"nothing", "--v=0", ""} { // the last two must not start an agent
		if err := runHelp(t.Context(), []string{topic}); err == nil {
			t.Errorf("there is help for %q", topic)
		}
	}
}

func TestCompletionOffersEachCommandsOwnFlags(t *testing.T) {
	// Each of these has the script as its first argument, and then the words that were typed.
	drivers := map[string][]string{
		"bash": {"-c", `eval "$1"; COMP_WORDS=("${@:2}") COMP_CWORD=$(($# - 2)); _cleat; echo "${COMPREPLY[@]}"`, "-"},
		"zsh":  {"-fc", `words=("${@:2}") CURRENT=$(($# - 1)) PREFIX=$@[-1]; compadd() { echo ${(M)@[2,-1]:#$PREFIX*} }; eval "$1"`, "-"},
		"fish": {"-Nc", `echo $argv[1] | source; complete -C "$argv[2..]"`, "--"},
	}
	for name, driver := range drivers {
		t.Run(name, func(t *testing.T) {
			if _, err := exec.LookPath(name); err != nil {
				t.Skip(err)
			}
			script := printed(t, "completion", name)
			for typed, want := range map[string]string{
				"run --ti": "--timeout", "logs --ti": "--timestamps", "pods --max-p": "", "--max-p": "--max-pods", "--v=2 --max-p": "--max-pods",
				"check --max-p": "--max-pods", "run a.yaml --pub": "--publish", "expl": "explain", "help expl": "explain",
			} {
				out, err := exec.Command(name, slices.Concat(driver, []string{script, "cleat"}, strings.Fields(typed))...).CombinedOutput()
				if got := strings.TrimSpace(string(out)); err != nil || got != want {
					t.Errorf("cleat %s: got %q and %v, want %q", typed, got, err, want)
				}
			}
		})
	}
}
