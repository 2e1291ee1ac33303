package crispec

import "strings"

// maxProcessText bounds a container's environment, and its command line, in bytes. Linux executes nothing
// larger, and a few variables that each repeat the one before could otherwise fill the agent's memory.
const maxProcessText = 6 << 20

// Env is a container's environment. Its values may be secret, so no message ever quotes one.
type Env map[string]string

func (e Env) lookup(name string) (string, bool) {
	value, ok := e[name]
	return value, ok
}

func (e Env) expandAll(words []string) ([]string, error) {
	expanded, room := make([]string, len(words)), maxProcessText
	for i, word := range words {
		var fits bool
		if expanded[i], fits = expand(word, e.lookup, room); !fits {
			return nil, misconfigured("command and args exceed %d bytes once expanded", maxProcessText)
		}
		room -= len(expanded[i])
	}
	return expanded, nil
}

// expand replaces each $(NAME) that has a value, and each $$ with $. It gives up once the result exceeds limit bytes.
func expand(text string, lookup func(name string) (string, bool), limit int) (result string, fits bool) {
	var out strings.Builder
	lastClose := len(text) - strings.LastIndexByte(text, ')') // counted from the end, as text shrinks from the front
	for out.Len() <= limit {
		before, after, found := strings.Cut(text, "$")
		out.WriteString(before)
		switch {
		case !found:
			return out.String(), out.Len() <= limit
		case strings.HasPrefix(after, "$"):
			out.WriteByte('$')
			text = after[1:]
		case strings.HasPrefix(after, "(") && len(after) >= lastClose:
			var name string
			name, text, _ = strings.Cut(after[1:], ")")
			value, ok := lookup(name)
			if !ok {
				value = "$(" + name + ")"
			}
			out.WriteString(value)
		default:
			out.WriteByte('$')
			text = after
		}
	}
	return "", false
}
