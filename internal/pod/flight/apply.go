package flight

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
)

// mostElements bounds the elements of all slices and maps in one patch, since three bytes can ask for a kilobyte.
const mostElements = 50_000

// applier reads patches. It copies what it changes, so that earlier moments stay as they were.
type applier struct {
	elements int
	// unknown names the fields that this build does not have.
	unknown map[string]bool
}

func (a *applier) patch(moment *Moment, line []byte) error {
	var patch any // any JSON
	decoder := json.NewDecoder(bytes.NewReader(line))
	decoder.UseNumber()
	if err := decoder.Decode(&patch); err != nil {
		return err
	}
	a.elements = 0
	return a.apply(reflect.ValueOf(moment).Elem(), patch)
}

func (a *applier) apply(into reflect.Value, patch any) error {
	members, isObject := patch.(map[string]any)
	switch kind := into.Kind(); {
	case patch == nil:
		into.SetZero()
		return nil
	case kind == reflect.Pointer:
		changed := reflect.New(into.Type().Elem())
		if !into.IsNil() {
			changed.Elem().Set(into.Elem())
		}
		into.Set(changed)
		return a.apply(changed.Elem(), patch)
	case !isObject:
		return a.value(into, patch)
	case len(members) == 0:
		return nil
	case kind == reflect.Struct:
		return a.fields(into, members)
	case kind == reflect.Map:
		return a.entries(into, members)
	case kind == reflect.Interface:
		return a.variant(into, members)
	}
	return misfit(into)
}

func misfit(into reflect.Value) error { return fmt.Errorf("not a %s", into.Type()) }

func (a *applier) value(into reflect.Value, patch any) error {
	switch patch := patch.(type) {
	case []any:
		if into.Kind() == reflect.Slice {
			return a.elementsOf(into, patch)
		}
	case string:
		return setText(into, patch)
	case bool:
		if into.Kind() == reflect.Bool {
			into.SetBool(patch)
			return nil
		}
	case json.Number:
		return setNumber(into, patch.String())
	}
	return misfit(into)
}

func setText(into reflect.Value, text string) error {
	if leaf := leaves[into.Type()]; leaf != nil {
		value, err := leaf.parse(text)
		into.Set(value)
		return err
	}
	if into.Kind() != reflect.String {
		return misfit(into)
	}
	into.SetString(text)
	return nil
}

func setNumber(into reflect.Value, text string) error {
	switch {
	case into.CanInt():
		number, err := strconv.ParseInt(text, 10, into.Type().Bits())
		into.SetInt(number)
		return err
	case into.CanUint():
		number, err := strconv.ParseUint(text, 10, into.Type().Bits())
		into.SetUint(number)
		return err
	case into.CanFloat():
		number, err := strconv.ParseFloat(text, 64)
		into.SetFloat(number)
		return err
	}
	return misfit(into)
}

func (a *applier) fields(into reflect.Value, members map[string]any) error {
	fields := fieldsOf(into.Type())
	for name, patch := range members {
		i := slices.IndexFunc(fields, func(f field) bool { return f.name == name })
		if i < 0 {
			a.unknown[into.Type().Name()+"."+name] = true
		} else if err := a.apply(into.Field(fields[i].index), patch); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

func (a *applier) count(elements int) error {
	if a.elements += elements; a.elements > mostElements {
		return fmt.Errorf("more than %d elements", mostElements)
	}
	return nil
}

func (a *applier) elementsOf(into reflect.Value, patches []any) error {
	if err := a.count(len(patches)); err != nil {
		return err
	}
	changed := reflect.MakeSlice(into.Type(), len(patches), len(patches))
	reflect.Copy(changed, into)
	into.Set(changed)
	for i, patch := range patches {
		if err := a.apply(changed.Index(i), patch); err != nil {
			return err
		}
	}
	return nil
}

func (a *applier) entries(into reflect.Value, members map[string]any) error {
	if err := a.count(into.Len() + len(members)); err != nil {
		return err
	}
	changed := reflect.MakeMapWithSize(into.Type(), into.Len())
	for each := into.MapRange(); each.Next(); {
		changed.SetMapIndex(each.Key(), each.Value())
	}
	into.Set(changed)
	for name, patch := range members {
		key, value := reflect.New(into.Type().Key()).Elem(), reflect.New(into.Type().Elem()).Elem()
		keyErr := setText(key, name)
		if was := changed.MapIndex(key); was.IsValid() {
			value.Set(was)
		}
		if err := errors.Join(keyErr, a.apply(value, patch)); err != nil {
			return err
		}
		if patch == nil {
			value = reflect.Value{}
		}
		changed.SetMapIndex(key, value)
	}
	return nil
}

func (a *applier) variant(into reflect.Value, members map[string]any) error {
	for name, patch := range members {
		i := slices.IndexFunc(variants, func(t reflect.Type) bool { return t.Name() == name && t.Implements(into.Type()) })
		if i < 0 {
			a.unknown[name] = true
			into.SetZero()
			continue
		}
		value := reflect.New(variants[i]).Elem()
		if !into.IsNil() && into.Elem().Type() == variants[i] {
			value.Set(into.Elem())
		}
		if err := a.apply(value, patch); err != nil {
			return err
		}
		into.Set(value)
	}
	return nil
}
