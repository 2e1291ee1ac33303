package yamlfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	strictjson "sigs.k8s.io/json"
)

// locate names the field at fault, which the decoder does not for a duration, a quantity or an item of a list.
// It narrows the document down to the one value that fails to decode by itself.
func locate[T any](document []byte, cause error) error {
	var value any
	decoder := json.NewDecoder(bytes.NewReader(document))
	decoder.UseNumber()
	if decoder.Decode(&value) != nil {
		return cause
	}
	path, enclose := "", func(inner any) any { return inner }
	failure := func(inner any) error {
		encoded, _ := json.Marshal(enclose(inner)) //nolint:errchkjson // it was decoded from JSON
		return strictjson.UnmarshalCaseSensitivePreserveInts(encoded, new(T))
	}
	for narrowed := true; narrowed; {
		narrowed = false
		empty, parts := split(value)
		if len(parts) == 0 || failure(empty) != nil {
			break
		}
		for _, part := range parts {
			if err := failure(part.enclose(part.value)); err != nil {
				outer := enclose
				enclose = func(inner any) any { return outer(part.enclose(inner)) }
				path, value, cause, narrowed = path+part.step, part.value, err, true
				break
			}
		}
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](cause); ok {
		cause = fmt.Errorf("want %s, got %s", describe(mismatch.Type), mismatch.Value)
	}
	if path == "" {
		return cause
	}
	return fmt.Errorf("%s: %w", strings.TrimPrefix(path, "."), cause)
}

// part is one field or item, with the way to make a container that holds nothing else.
type part struct {
	step    string
	value   any
	enclose func(any) any
}

func split(value any) (empty any, parts []part) {
	switch value := value.(type) {
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			parts = append(parts, part{"." + key, value[key], func(inner any) any { return map[string]any{key: inner} }})
		}
		return map[string]any{}, parts
	case []any:
		for i, item := range value {
			parts = append(parts, part{fmt.Sprintf("[%d]", i), item, func(inner any) any { return []any{inner} }})
		}
		return []any{}, parts
	}
	return nil, nil
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "text (put it in quotes)"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "a list"
	case reflect.Map, reflect.Struct:
		return "a mapping"
	default:
		return "a number of type " + t.Kind().String()
	}
}
