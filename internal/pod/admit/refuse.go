package admit

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

type fieldKey struct{ owner, name string }

var rules = sync.OnceValue(func() map[fieldKey]*rule {
	index := map[fieldKey]*rule{}
	for i := range support {
		for name := range strings.FieldsSeq(support[i].fields) {
			index[fieldKey{support[i].owner, name}] = &support[i]
		}
	}
	return index
})

// ruleFor finds a field's name in manifests, and its rule. An inlined struct has neither.
func ruleFor(owner reflect.Type, field reflect.StructField) (string, *rule) {
	name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
	if owner == reflect.TypeFor[v1.EphemeralContainerCommon]() {
		owner = reflect.TypeFor[v1.Container]()
	}
	return name, rules()[fieldKey{owner.Name(), name}]
}

// isPodPart tells the pod's own structs from values, such as quantities, that are taken whole.
func isPodPart(t reflect.Type) bool {
	return t.Kind() == reflect.Struct && t.PkgPath() == reflect.TypeFor[v1.PodSpec]().PkgPath()
}

// RefusedField returns the first field in use that cleat does not honour on any node, and why, or two empty strings.
func RefusedField(spec *v1.PodSpec) (path, why string) {
	if spec.HostNetwork && !ptr.Deref(spec.HostUsers, true) {
		return "spec.hostUsers: false with spec.hostNetwork", alpha("UserNamespacesHostNetworkSupport")
	}
	if path, why = findRefused(reflect.ValueOf(spec)); why != "" {
		return "spec" + path, why
	}
	return "", ""
}

func findRefused(value reflect.Value) (path, why string) {
	switch value = reflect.Indirect(value); {
	case value.Kind() == reflect.Slice:
		for i := range value.Len() {
			if path, why := findRefused(value.Index(i)); why != "" {
				return fmt.Sprintf("[%d]%s", i, path), why
			}
		}
	case value.IsValid() && isPodPart(value.Type()):
		for i := range value.NumField() {
			if value.Field(i).IsZero() {
				continue
			}
			if path, why := judgeField(value, i); why != "" {
				return path, why
			}
		}
	}
	return "", ""
}

func judgeField(owner reflect.Value, i int) (path, why string) {
	value := owner.Field(i)
	switch name, rule := ruleFor(owner.Type(), owner.Type().Field(i)); {
	case rule == nil:
		return findRefused(value)
	case rule.status == refused && !rule.harmless(reflect.Indirect(value)):
		return "." + name, rule.note
	case rule.status == honoured:
		if path, why := findRefused(value); why != "" {
			return "." + name + path, why
		}
	}
	return "", ""
}

// harmless reports whether the value of a refused field asks for nothing but what cleat does anyway.
func (r *rule) harmless(value reflect.Value) bool {
	switch value.Kind() {
	case reflect.String:
		return slices.Contains(r.accepts, value.String())
	case reflect.Slice:
		return value.Len() == 0
	default:
		return false
	}
}
