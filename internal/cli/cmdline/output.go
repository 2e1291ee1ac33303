package cmdline

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"sigs.k8s.io/yaml"
)

// FormatFlag adds -o, for Show.
func (c *Call) FormatFlag() *string {
	var format string
	c.Flags.FuncP("output", "o", "", func(value string) error {
		if format = value; value != "" && value != "json" && value != "yaml" {
			return errors.New("it must be json or yaml")
		}
		return nil
	})
	return &format
}

// Show prints an explanation, and fails quietly if its subject is not well.
func (c *Call) Show(explanation interface{ Text(colour bool) string }, format string, well bool) (err error) {
	if format == "" {
		_, err = fmt.Fprint(c.Out, explanation.Text(c.Colour))
	} else {
		err = PrintData(c.Out, format, explanation)
	}
	if err == nil && !well {
		return &ExitError{Code: Trouble}
	}
	return err
}

// PrintData writes a value as json or yaml. encoding/json leaves some control characters as they are.
func PrintData[T any](out io.Writer, format string, value T) error {
	encoded, err := json.MarshalIndent(value, "", "    ")
	if err != nil {
		return err
	}
	var safe []byte
	for _, r := range string(encoded) {
		if r == '\n' || unicode.IsGraphic(r) || utf16.RuneLen(r) > 1 {
			safe = utf8.AppendRune(safe, r)
		} else {
			safe = fmt.Appendf(safe, `\u%04x`, r)
		}
	}
	safe = append(safe, '\n')
	if format == "yaml" {
		if safe, err = yaml.JSONToYAML(safe); err != nil {
			return err
		}
	}
	_, err = out.Write(safe)
	return err
}
