package manifest

import (
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// checker gathers a pod's faults. Its methods are the vocabulary in which the validation is written.
type checker struct {
	faults field.ErrorList
	// hasObjects means that ConfigMaps and Secrets come with the manifest.
	hasObjects bool
}

func (k *checker) add(faults ...*field.Error) { k.faults = append(k.faults, faults...) }

// forbid never shows the field's value, which may be a secret.
func (k *checker) forbid(wrong bool, at *field.Path, why string) {
	if wrong {
		k.add(field.Forbidden(at, why))
	}
}

func (k *checker) require(present bool, at *field.Path) {
	if !present {
		k.add(field.Required(at, ""))
	}
}

// noReference refuses a reference to an API object: the server gives a node those only for pods that it bound there.
func (k *checker) noReference(present bool, at *field.Path) {
	if k.hasObjects {
		k.forbid(present, at, "this needs a cluster")
	} else {
		k.forbid(present, at, "a static pod cannot refer to other API objects")
	}
}

// object checks a reference to a ConfigMap or a Secret.
func (k *checker) object(at *field.Path, name string) {
	k.noReference(!k.hasObjects, at)
	if k.hasObjects {
		k.spelt(at, name, validation.IsDNS1123Subdomain)
	}
}

// spelt checks a value with one of apimachinery's Is functions.
func (k *checker) spelt(at *field.Path, value string, complaints func(string) []string) {
	if value == "" {
		k.require(false, at)
	} else if all := complaints(value); len(all) > 0 {
		k.add(field.Invalid(at, fmt.Sprintf("%.300s", value), all[0]))
	}
}

func (k *checker) speltIfSet(at *field.Path, value string, complaints func(string) []string) {
	if value != "" {
		k.spelt(at, value, complaints)
	}
}

func (k *checker) unique(at *field.Path, value string, seen map[string]bool) {
	if seen[value] {
		k.add(field.Duplicate(at, value))
	}
	seen[value] = true
}

// beneath checks a path that is joined to a folder and must stay inside it.
func (k *checker) beneath(at *field.Path, path string) {
	k.forbid(strings.HasPrefix(path, "/"), at, "must be a relative path")
	k.direct(at, path)
}

func (k *checker) direct(at *field.Path, path string) {
	k.forbid(slices.Contains(strings.Split(path, "/"), ".."), at, "must not contain '..'")
	k.forbid(strings.Contains(path, "\x00"), at, "must not contain a zero byte")
}

// exactlyOne checks a struct whose pointers are alternatives.
func exactlyOne[T any](k *checker, at *field.Path, alternatives *T, what string) {
	set := 0
	for _, alternative := range reflect.ValueOf(alternatives).Elem().Fields() {
		if alternative.Kind() == reflect.Pointer && !alternative.IsNil() {
			set++
		}
	}
	k.forbid(set != 1, at, "must have exactly one "+what)
}

// oneOf passes a nil value, as between does.
func oneOf[T ~string](k *checker, at *field.Path, value *T, allowed ...T) {
	if value != nil && !slices.Contains(allowed, *value) {
		k.add(field.NotSupported(at, string(*value), allowed))
	}
}

func between[T int32 | int64](k *checker, at *field.Path, value *T, least, most T) {
	if value != nil && (*value < least || *value > most) {
		k.add(field.Invalid(at, *value, fmt.Sprintf("must be between %d and %d", least, most)))
	}
}

func atLeast[T int32 | int64](k *checker, at *field.Path, value *T, least T) {
	between(k, at, value, least, math.MaxInt32)
}
