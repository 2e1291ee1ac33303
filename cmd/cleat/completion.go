package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	"cleat/internal/config"
)

// shell has the formats of a completion script. The whole takes the commands' names, the agent's flags and the cases.
// A case takes a command's name and its flags.
type shell struct{ whole, oneCase string }

var shells = map[string]shell{
	"bash": {`_cleat() {
  local word=${COMP_WORDS[COMP_CWORD]} choices=
  if [[ $word == -* ]]; then
    case ${COMP_WORDS[1]} in
%[3]s    -*) choices='%[2]s' ;;
    esac
  elif ((COMP_CWORD == 1)) || [[ ${COMP_WORDS[1]} == help ]]; then
    choices='%[1]s'
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _cleat cleat
`, "    %s) choices='%s' ;;\n"},
	"zsh": {`#compdef cleat
if [[ $PREFIX == -* ]]; then
  case $words[2] in
%[3]s  -*) compadd -- %[2]s ;;
  esac
elif ((CURRENT == 2)) || [[ $words[2] == help ]]; then
  compadd -- %[1]s
else
  _files
fi
`, "  %s) compadd -- %s ;;\n"},
	"fish": {`function __cleat_flag_of
  set -l words (commandline -opc) (commandline -ct)
  string match -q -- '-*' $words[-1]; and string match -q -- $argv[1] $words[2]
end
complete -c cleat -n '__fish_use_subcommand; or __fish_seen_subcommand_from help' -f -a '%[1]s'
complete -c cleat -n '__cleat_flag_of "-*"' -a '%[2]s'
%[3]s`, "complete -c cleat -n '__cleat_flag_of %s' -a '%s'\n"},
}

func runCompletion(ctx context.Context, args []string) error {
	if asksForHelp(args) {
		return printUsage("completion")
	}
	formats, known := shells[strings.Join(args, " ")]
	if !known {
		return errors.New("usage: cleat completion bash|zsh|fish")
	}
	var names, agentFlags []string
	for _, flag := range config.Flags() {
		agentFlags = append(agentFlags, "--"+flag.Name)
	}
	var cases strings.Builder
	for _, c := range commands() {
		help, err := helpOf(ctx, c)
		if err != nil {
			return err
		}
		names = append(names, c.name)
		fmt.Fprintf(&cases, formats.oneCase, c.name, strings.Join(flagsIn(help, agentFlags), " "))
	}
	_, err := fmt.Printf(formats.whole, strings.Join(names, " "), strings.Join(agentFlags, " "), cases.String())
	return err
}

var longFlag = regexp.MustCompile(`--[a-z][a-z0-9-]*`)

// flagsIn finds a command's flags in its help, so that there is no second list to keep up. There "FLAG..." stands for
// the agent's.
func flagsIn(help string, agentFlags []string) []string {
	flags := append(longFlag.FindAllString(help, -1), "--help")
	if strings.Contains(help, "FLAG...") {
		flags = append(flags, agentFlags...)
	}
	return slices.Compact(slices.Sorted(slices.Values(flags)))
}

// helpOf is what the command prints for --help.
func helpOf(ctx context.Context, c command) (string, error) {
	from, to, err := os.Pipe()
	if err != nil {
		return "", err
	}
	defer from.Close()
	printed := make(chan []byte)
	go func() {
		text, _ := io.ReadAll(from) // it ends when the pipe is closed
		printed <- text
	}()
	stdout := os.Stdout
	os.Stdout = to // the commands write there, and nothing else runs meanwhile
	err = c.run(ctx, []string{"--help"})
	os.Stdout = stdout
	if errors.Is(err, exitCode(0)) {
		err = nil
	}
	err = errors.Join(err, to.Close())
	return string(<-printed), err
}
