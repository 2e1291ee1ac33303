package kube

import (
	"encoding/json"
	"maps"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Patch is an object in a strategic merge patch. Its values are API fields of every type; nil removes the field.
type Patch map[string]any

// JSON is the body of the request.
func (p Patch) JSON() []byte {
	body, _ := json.Marshal(p) //nolint:errchkjson // API fields always encode
	return body
}

// OrNull removes a field whose value is zero.
func OrNull[T comparable](value T) any {
	var zero T
	if value == zero {
		return nil
	}
	return value
}

// WholeList replaces a list that the server would otherwise merge by key.
func WholeList[T any](items []T) any {
	if len(items) == 0 {
		return nil
	}
	list := make([]any, 0, len(items)+1)
	for _, item := range items {
		list = append(list, item)
	}
	return append(list, Patch{"$patch": "replace"})
}

// WholeResources turns the list have into want. The replace directive would not do: the server drops a map that
// carries it if there is nothing to replace.
func WholeResources(want, have v1.ResourceList) any {
	if len(want) == 0 {
		return nil
	}
	patch := Patch{}
	for name := range have {
		patch[string(name)] = nil
	}
	for name, quantity := range want {
		patch[string(name)] = quantity
	}
	return patch
}

// SameResources compares amounts, not their spelling.
func SameResources(a, b v1.ResourceList) bool { return maps.EqualFunc(a, b, resource.Quantity.Equal) }
