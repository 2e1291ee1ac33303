// Package yamlfile is the one place that reads the YAML and JSON files that people write. It takes them as
// editors save them, refuses quickly what would cost too much to read, and hands on plain JSON.
package yamlfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
	strictjson "sigs.k8s.io/json"
)

// The limits on one file.
const (
	MaxBytes  = 10 << 20 // both as saved and with its aliases expanded
	MaxDepth  = 100
	MaxValues = 500_000
)

var (
	errTooLarge = fmt.Errorf("larger than the limit of %d MiB", MaxBytes>>20)
	errTooDeep  = fmt.Errorf("nested deeper than the limit of %d levels", MaxDepth)
	errTooMany  = fmt.Errorf("holds more than the limit of %d values", MaxValues)
)

// ReadFile returns each document of a regular file as JSON. Empty documents are left out. Errors name the file.
// They quote no value, since that may be a secret.
func ReadFile(path string) ([][]byte, error) { return Reader{}.ReadFile(path) }

// Read is ReadFile for a stream. The name is for errors.
func Read(name string, r io.Reader) ([][]byte, error) { return Reader{}.Read(name, r) }

// Reader is for the files in which the upstream kubelet lets a key be set twice.
type Reader struct {
	// Repeated is told of each such key, whose last value then counts. If it is nil, the file is refused.
	Repeated func(warning string)
}

// ReadFile is like the function of that name.
func (r Reader) ReadFile(path string) ([][]byte, error) {
	text, err := ReadText(path)
	if err != nil {
		return nil, err
	}
	documents, err := r.parse(text)
	return documents, named(path, err)
}

// Read is like the function of that name.
func (r Reader) Read(name string, stream io.Reader) ([][]byte, error) {
	text, err := readText(stream)
	if err != nil {
		return nil, named(name, err)
	}
	documents, err := r.parse(text)
	return documents, named(name, err)
}

func named(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", name, err)
}

func (r Reader) parse(text []byte) ([][]byte, error) {
	if mostValues(text) > MaxValues {
		return nil, errTooMany
	}
	if json.Valid(text) {
		text = asYAML(text)
	}
	if err := checkCharacters(text); err != nil {
		return nil, err
	}

	var documents [][]byte
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	converter := &converter{Reader: r, bytes: MaxBytes, values: MaxValues}
	for {
		var root yaml.Node
		if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, syntaxError(text, err)
		}
		value, err := converter.convert(root.Content[0], 0)
		if err != nil {
			return nil, err
		}
		if value == nil {
			continue
		}
		encoded, err := json.Marshal(value)
		if err != nil {
			return nil, err
		}
		documents = append(documents, encoded)
	}
}

func syntaxError(text []byte, err error) error {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if rest, isAlias := strings.CutPrefix(message, "unknown anchor '"); isAlias { // perhaps a password that begins with *
		alias, _, _ := strings.Cut(rest, "'")
		line := lineAt(text, max(0, bytes.Index(text, []byte("*"+alias))))
		return fmt.Errorf("line %d: * begins an alias, and this one has no anchor; quote it if it is text", line)
	}
	if strings.HasSuffix(message, "cannot start any token") {
		message += ", such as a tab in the indentation, or an unquoted ` or @"
	}
	// The parser takes these two for text, and stumbles only on a later line.
	if at := bytes.IndexRune(text, '\u00a0'); at >= 0 {
		message += fmt.Sprintf("; line %d has a no-break space, which does not count as a space", lineAt(text, at))
	}
	if at := regexp.MustCompile(`(?m)^[ \t]*/[/*]`).FindIndex(text); at != nil {
		message += fmt.Sprintf("; line %d is no comment unless it begins with #", lineAt(text, at[0]))
	}
	return errors.New(message)
}

// mostValues estimates from above how many values the text holds, before the parser spends memory on each.
func mostValues(text []byte) (count int) {
	for _, opener := range []string{",", "[", "{", ":", "? ", "?\n", "?\r", "- ", "-\n", "-\r"} {
		count += bytes.Count(text, []byte(opener))
	}
	return count
}

// Decode fills a value from one document, matching field names by case as the API server does.
// It returns the paths of the fields that the type does not have. An error names the field.
func Decode[T any](document []byte, into *T) (unknown []string, err error) {
	if err := checkAmounts(document, reflect.TypeFor[T]()); err != nil {
		return nil, err
	}
	strictErrors, err := strictjson.UnmarshalStrict(document, into, strictjson.DisallowUnknownFields)
	if err != nil {
		return nil, locate[T](document, err)
	}
	for _, strictError := range strictErrors {
		if field, ok := errors.AsType[strictjson.FieldError](strictError); ok {
			unknown = append(unknown, field.FieldPath())
		}
	}
	return unknown, nil
}
