package crispec

import (
	"fmt"
	"strings"
)

// envFileValue finds a key's first value in a file of NAME='value' lines, a subset of the shell's syntax in which a
// value may span lines. What follows that value is not read. Errors give a line's number, and never its text.
func envFileValue(content []byte, key string) (value string, found bool, err error) {
	text := strings.ReplaceAll(strings.TrimPrefix(string(content), "\ufeff"), "\r\n", "\n")
	for number := 1; text != ""; number++ {
		text = strings.TrimLeft(text, " \t")
		line, rest, _ := strings.Cut(text, "\n")
		name, assigned, isAssignment := strings.Cut(line, "=")
		switch {
		case isBlank(line):
		case !isAssignment || name == "" || name != strings.TrimRight(name, " \t"):
			return "", false, fmt.Errorf("line %d: expected NAME='value'", number)
		case name != key && assigned != strings.TrimLeft(assigned, " \t"):
			// To a shell, "NAME= word" is valid. It does not concern the key.
		case !strings.HasPrefix(assigned, "'"):
			return "", false, fmt.Errorf("line %d: a value in single quotes must follow the = directly", number)
		default:
			quoted, after, closed := strings.Cut(text[len(name)+len("='"):], "'")
			if !closed {
				return "", false, fmt.Errorf("line %d: the single quote is never closed", number)
			}
			number += strings.Count(quoted, "\n")
			if line, rest, _ = strings.Cut(after, "\n"); !isBlank(line) {
				return "", false, fmt.Errorf("line %d: only a comment may follow the closing quote", number)
			}
			if name == key {
				return quoted, true, nil
			}
		}
		text = rest
	}
	return "", false, nil
}

func isBlank(line string) bool {
	line = strings.TrimLeft(line, " \t")
	return line == "" || line[0] == '#'
}
