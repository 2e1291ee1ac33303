package yamlfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"

	"go.yaml.in/yaml/v3"
)

// Kubernetes reads YAML 1.1, in which these words are booleans unless quoted.
var oldBooleans = map[string]bool{
	"y": true, "Y": true, "yes": true, "Yes": true, "YES": true, "on": true, "On": true, "ON": true,
	"n": false, "N": false, "no": false, "No": false, "NO": false, "off": false, "Off": false, "OFF": false,
}

// converter turns one file's nodes into values.
type converter struct {
	Reader
	bytes, values int // what the file may still grow by. An alias is charged each time that it is used.
}

// convert gives a value that encoding/json can write.
func (c *converter) convert(node *yaml.Node, depth int) (any, error) {
	if err := c.charge(node, depth); err != nil {
		return nil, err
	}
	switch node.Kind {
	case yaml.AliasNode:
		return c.convert(node.Alias, depth+1)
	case yaml.MappingNode:
		return c.mapping(node, depth)
	case yaml.SequenceNode:
		list := make([]any, len(node.Content))
		for i, item := range node.Content {
			var err error
			if list[i], err = c.convert(item, depth+1); err != nil {
				return nil, err
			}
		}
		return list, nil
	default:
		return scalar(node)
	}
}

func (c *converter) charge(node *yaml.Node, depth int) error {
	c.bytes -= len(node.Value)
	c.values--
	switch {
	case depth > MaxDepth:
		return fmt.Errorf("line %d: %w", node.Line, errTooDeep)
	case c.bytes < 0:
		return fmt.Errorf("line %d: with its aliases expanded, %w", node.Line, errTooLarge)
	case c.values < 0:
		return fmt.Errorf("line %d: with its aliases expanded, %w", node.Line, errTooMany)
	}
	return nil
}

func (c *converter) mapping(node *yaml.Node, depth int) (map[string]any, error) {
	fields, lines := map[string]any{}, map[string]int{}
	for i := 0; i < len(node.Content); i += 2 {
		key := node.Content[i]
		if key.Kind == yaml.AliasNode {
			key = key.Alias
		}
		if key.Kind != yaml.ScalarNode {
			return nil, fmt.Errorf("line %d: a key must be text", key.Line)
		}
		c.bytes -= len(key.Value)
		value, err := c.convert(node.Content[i+1], depth+1)
		if err != nil {
			return nil, err
		}
		if key.ShortTag() == "!!merge" {
			if !merge(fields, value) {
				return nil, fmt.Errorf("line %d: << takes a mapping or a list of mappings", key.Line)
			}
			continue
		}
		if first, seen := lines[key.Value]; seen {
			repeat := fmt.Sprintf("line %d: %.256q is already set on line %d", key.Line, key.Value, first)
			if c.Repeated == nil {
				return nil, errors.New(repeat + "; remove one of the two")
			}
			c.Repeated(repeat + "; the later one counts")
		}
		fields[key.Value], lines[key.Value] = value, key.Line
	}
	return fields, nil
}

// merge adds the fields that are not set yet, and reports whether the source was of a kind that has fields.
func merge(fields map[string]any, source any) bool {
	sources, isList := source.([]any)
	if !isList {
		sources = []any{source}
	}
	for _, source := range sources {
		mapping, ok := source.(map[string]any)
		if !ok {
			return false
		}
		for key, value := range mapping {
			if _, set := fields[key]; !set {
				fields[key] = value
			}
		}
	}
	return true
}

func scalar(node *yaml.Node) (any, error) {
	if truth, ok := oldBooleans[node.Value]; ok && node.Style == 0 {
		return truth, nil
	}
	if tag := node.ShortTag(); tag == "!!str" || tag == "!!timestamp" {
		return node.Value, nil
	}
	var value any
	if err := node.Decode(&value); err != nil {
		return nil, fmt.Errorf("line %d: the value is not a %s", node.Line, node.ShortTag())
	}
	if number, ok := value.(float64); ok && (math.IsInf(number, 0) || math.IsNaN(number)) {
		return nil, fmt.Errorf("line %d: %s is not a finite number; quote it if it is text", node.Line, node.Value)
	}
	return value, nil
}

// asYAML respells the strings of valid JSON, some of whose escapes YAML lacks. Lines keep their numbers.
func asYAML(text []byte) []byte {
	text = bytes.ReplaceAll(text, []byte("\t"), []byte(" ")) // in JSON a raw tab is always mere space
	return regexp.MustCompile(`"(?:[^"\\]|\\.)*"`).ReplaceAllFunc(text, func(literal []byte) []byte {
		var value string
		_ = json.Unmarshal(literal, &value) // the whole text is valid
		return strconv.AppendQuoteToASCII(nil, value)
	})
}
