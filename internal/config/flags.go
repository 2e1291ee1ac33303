package config

import (
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"

	"github.com/spf13/pflag"
)

// Load returns these when the flags ask for something other than running.
var (
	ErrHelp    = pflag.ErrHelp
	ErrVersion = errors.New("version requested")
)

// uses collects the values of one flag. They are parsed later, because they override files that other flags name.
type uses []string

func (u *uses) Set(value string) error { *u = append(*u, value); return nil }
func (u *uses) String() string         { return strings.Join(*u, ",") }
func (u *uses) Type() string           { return "value" }

// readFlags returns the uses of each flag that was given, by its name.
func readFlags(args []string) (map[string]uses, error) {
	set := pflag.NewFlagSet("cleat", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	set.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	version := set.String("version", "false", "")
	set.Lookup("version").NoOptDefVal = "true"
	collected := map[string]*uses{}
	for _, s := range settings {
		if s.flag == "" {
			continue
		}
		collected[s.flag] = &uses{}
		shorthand := ""
		if len(s.flag) == 1 {
			shorthand = s.flag
		}
		if flag := set.VarPF(collected[s.flag], s.flag, shorthand, ""); s.isSwitch() {
			flag.NoOptDefVal = "true"
		}
	}
	switch err := set.Parse(args); {
	case errors.Is(err, ErrHelp):
		return nil, err
	case err != nil:
		return nil, fmt.Errorf("%w; `cleat --help` lists the flags", err)
	case *version != "false" && !namesVersion(*version):
		return nil, ErrVersion
	case set.NArg() > 0:
		return nil, fmt.Errorf("unexpected argument %q; a switch takes its value as in --name=false", set.Arg(0))
	}
	given := map[string]uses{}
	if namesVersion(*version) {
		given["version"] = uses{*version}
	}
	for name, values := range collected {
		if len(*values) > 0 {
			given[name] = *values
		}
	}
	return given, nil
}

// namesVersion is true of --version=v1.2.3-suffix, with which upstream runs under that name and prints nothing.
func namesVersion(value string) bool { return strings.HasPrefix(value, "v") }

func (s setting) isSwitch() bool {
	if s.field == "" {
		return s.initial == "false"
	}
	t := s.in(&Config{}).Type()
	return t == reflect.TypeFor[bool]() || t == reflect.TypeFor[*bool]()
}

func (c *Config) applyFlags(given map[string]uses) error {
	var problems []error
	c.Flags = map[string]string{}
	for _, s := range settings {
		values, ok := given[s.flag]
		if !ok {
			continue
		}
		c.Flags[s.flag] = values.String()
		if s.flag == "manifest-url-header" || s.flag == "storage-driver-password" ||
			s.flag == "manifest-url" && strings.ContainsAny(values.String(), "@?") {
			c.Flags[s.flag] = masked
		}
		if s.field == "" {
			continue
		}
		if s.flag == "node-labels" {
			values = withEmptyValues(values)
		}
		if err := parse(s.in(c), values); err != nil {
			problems = append(problems, fmt.Errorf("--%s: %w", s.flag, err))
		}
	}
	return errors.Join(problems...)
}

// withEmptyValues lets a label be given by its key alone.
func withEmptyValues(given uses) (labels uses) {
	for _, use := range given {
		for label := range strings.SplitSeq(use, ",") {
			if strings.TrimSpace(label) != "" && !strings.Contains(label, "=") {
				label += "="
			}
			labels = append(labels, label)
		}
	}
	return labels
}

// Flag describes a flag, for help and shell completion.
type Flag struct {
	Name, Default, Help string
	Switch              bool // it needs no value
}

// Field describes a field of the configuration file, for help.
type Field struct{ Name, Flag, Default, Help string }

// Fields lists the fields that cleat honours.
func Fields() (fields []Field) {
	for _, s := range settings {
		if !s.inFile() || s.support != honoured {
			continue
		}
		if s.allowed != "" {
			s.note += " Takes " + strings.ReplaceAll(s.allowed, "|", ", ")
		}
		fields = append(fields, Field{Name: s.field, Flag: s.flag, Default: s.initial, Help: s.note})
	}
	return fields
}

// Flags lists the flags that cleat honours.
func Flags() []Flag {
	var flags []Flag
	for _, s := range settings {
		if s.flag != "" && s.support == honoured {
			flags = append(flags, Flag{Name: s.flag, Default: s.initial, Help: s.note, Switch: s.isSwitch()})
		}
	}
	return flags
}
