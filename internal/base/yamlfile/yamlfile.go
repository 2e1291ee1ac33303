// Package yamlfile is the one place that reads the YAML and JSON files that people write. It takes them as
// editors save them, refuses quickly what would cost too much to read, and hands on plain JSON.
package yamlfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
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
func ReadFile(path string) ([][]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // opening a pipe would wait for a writer
	if err != nil {
		return nil, err
	}
	defer file.Close()
	switch info, err := file.Stat(); {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s: not a regular file", path)
	case info.Size() > MaxBytes:
		return nil, fmt.Errorf("%s: %w", path, errTooLarge)
	}
	return Read(path, file)
}

// Read is ReadFile for a stream. The name is for errors.
func Read(name string, r io.Reader) ([][]byte, error) {
	documents, err := read(r)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return documents, nil
}

func read(r io.Reader) ([][]byte, error) {
	saved, err := io.ReadAll(io.LimitReader(r, MaxBytes+1))
	if err != nil {
		return nil, err
	}
	if len(saved) > MaxBytes {
		return nil, errTooLarge
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), saved)
	if err != nil {
		return nil, err
	}
	if mostValues(text) > MaxValues {
		return nil, errTooMany
	}
	if json.Valid(text) {
		text = asYAML(text)
	}

	var documents [][]byte
	decoder, budget := yaml.NewDecoder(bytes.NewReader(text)), newBudget()
	for {
		var root yaml.Node
		if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, syntaxError(err)
		}
		value, err := budget.convert(root.Content[0], 0)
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

func syntaxError(err error) error {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.HasSuffix(message, "cannot start any token") {
		message += ", such as a tab in the indentation, or an unquoted ` or @"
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
