package config

import (
	"reflect"
	"strings"
)

// support is what cleat does with a setting that differs from its default.
type support uint8

const (
	honoured support = iota
	warned           // it tunes a part that cleat lacks
	refused          // ignoring it would change behaviour
)

// setting is one field of the configuration file, one flag, or both.
type setting struct {
	// field is the path from Config: JSON names for what a file can set, Go names (capitalised) for the rest.
	// It is empty for a flag whose value cleat does not keep.
	field   string
	flag    string
	initial string // the default, as a flag would spell it
	allowed string // "low..high", where either may be missing, or "one|of|these"
	support support
	note    string // what it does or, unless honoured, why not
}

func (s setting) inFile() bool { return s.field != "" && s.field[0] >= 'a' }

// in finds the setting's field. It is invalid if there is none.
func (s setting) in(c *Config) reflect.Value {
	value := reflect.ValueOf(c).Elem()
	if s.inFile() {
		value = reflect.ValueOf(&c.FileSettings).Elem()
	}
	for name := range strings.SplitSeq(s.field, ".") {
		value = child(value, name)
	}
	return value
}

func child(parent reflect.Value, name string) reflect.Value {
	for i := range parent.NumField() {
		switch field := parent.Type().Field(i); {
		case name == "":
		case field.Name == name || jsonName(field) == name:
			return parent.Field(i)
		case field.Anonymous:
			if inner := child(parent.Field(i), name); inner.IsValid() {
				return inner
			}
		}
	}
	return reflect.Value{}
}

func jsonName(field reflect.StructField) string {
	name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
	return name
}
