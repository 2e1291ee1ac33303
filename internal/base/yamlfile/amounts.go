package yamlfile

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/internal/base/amount"
)

// checkAmounts finds a quantity that would take too long to decode. It goes by the type, so it misses no field.
func checkAmounts(document []byte, into reflect.Type) error {
	var value any                        // JSON of any shape
	_ = json.Unmarshal(document, &value) // the decoder proper reports what is wrong with it
	if path, found := costlyAmount(value, into); found {
		return fmt.Errorf("%.1000s: %w", strings.TrimPrefix(path, "."), amount.ErrRange)
	}
	return nil
}

func costlyAmount(value any, into reflect.Type) (path string, found bool) {
	for into.Kind() == reflect.Pointer {
		into = into.Elem()
	}
	switch value := value.(type) {
	case string:
		isAmount := into == reflect.TypeFor[resource.Quantity]() || into == reflect.TypeFor[resource.QuantityValue]()
		return "", isAmount && amount.TooCostly(value)
	case []any:
		for i := 0; i < len(value) && into.Kind() == reflect.Slice; i++ {
			if path, found := costlyAmount(value[i], into.Elem()); found {
				return fmt.Sprintf("[%d]%s", i, path), true
			}
		}
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			if member := memberType(into, key); member != nil {
				if path, found := costlyAmount(value[key], member); found {
					return "." + key + path, true
				}
			}
		}
	}
	return "", false
}

// memberType is what a JSON key is decoded into, or nil if the type has no place for it.
func memberType(container reflect.Type, key string) reflect.Type {
	if container.Kind() == reflect.Map {
		return container.Elem()
	}
	for i := 0; container.Kind() == reflect.Struct && i < container.NumField(); i++ {
		field := container.Field(i)
		switch name, _, _ := strings.Cut(field.Tag.Get("json"), ","); {
		case name == "" && field.Anonymous:
			if inlined := memberType(field.Type, key); inlined != nil {
				return inlined
			}
		case name == key:
			return field.Type
		}
	}
	return nil
}
