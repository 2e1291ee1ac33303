package config

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	logsapi "k8s.io/component-base/logs/api/v1"
)

// judge warns of the settings that have no effect, and returns those that are invalid or refused.
func (l *loader) judge(c *Config) error {
	var problems []error
	defaults := &Config{}
	defaults.applyDefaults()
	l.dropGated(c, defaults)
	for _, s := range settings {
		if err := s.check(c); err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", l.name(s), err))
			continue
		}
		why := whyIdle(s.field, c)
		switch {
		case why != "" && l.changed(s, c, defaults):
			l.warnings = append(l.warnings, fmt.Sprintf("%s has no effect: %s", l.name(s), why))
		case s.support == honoured || !l.changed(s, c, defaults):
		case s.support == warned:
			l.warnings = append(l.warnings, fmt.Sprintf("%s has no effect: %s", l.name(s), s.note))
		default:
			problems = append(problems, fmt.Errorf("%s is not supported: %s. Remove it", l.name(s), s.note))
		}
	}
	if l.lastUse("version") != "" {
		l.warnings = append(l.warnings, "--version has no effect: cleat reports its own version")
	}
	warnings, refusals := judgeGates(c.FeatureGates)
	l.warnings = append(l.warnings, warnings...)
	if *c.EnableServer && *c.Authentication.Anonymous.Enabled && c.Authorization.Mode == "AlwaysAllow" {
		l.warnings = append(l.warnings, "anyone who reaches the kubelet API can run commands in pods: "+
			"set --anonymous-auth=false or --authorization-mode=Webhook")
	}
	return errors.Join(append(problems, refusals...)...)
}

// name says where the setting's value came from.
func (l *loader) name(s setting) string {
	if _, given := l.flags[s.flag]; given || !s.inFile() {
		return "--" + s.flag
	}
	top, _, _ := strings.Cut(s.field, ".")
	if file := l.origins[top]; file != "" {
		return file + ": " + s.field
	}
	return s.field
}

func (l *loader) changed(s setting, c, defaults *Config) bool {
	if s.field == "" {
		value := l.lastUse(s.flag)
		return value != "" && value != s.initial
	}
	field, initial := s.in(c), s.in(defaults)
	switch value := field.Addr().Interface().(type) {
	case *resource.QuantityValue:
		return !value.IsZero()
	case *logsapi.TimeOrMetaDuration:
		return value.Duration.Duration != 0 && value.Duration != defaults.Logging.FlushFrequency.Duration
	}
	if field.Kind() == reflect.Map || field.Kind() == reflect.Slice {
		return field.Len() > 0
	}
	return !reflect.DeepEqual(field.Interface(), initial.Interface())
}

func (s setting) check(c *Config) error {
	if s.field == "" {
		return nil
	}
	if field := reflect.Indirect(s.in(c)); field.IsValid() && s.allowed != "" {
		if err := s.checkAllowed(field); err != nil {
			return err
		}
	}
	return checkRule(s.field, c)
}

func (s setting) checkAllowed(field reflect.Value) error {
	low, high, isRange := strings.Cut(s.allowed, "..")
	if !isRange {
		values, isList := field.Interface().([]string)
		if !isList && (s.initial != "" || field.String() != "") {
			values = []string{field.String()}
		}
		choices := strings.Split(s.allowed, "|")
		for _, value := range values {
			if !slices.Contains(choices, value) {
				return fmt.Errorf("%q is not one of %s", value, strings.Join(choices, ", "))
			}
		}
		return nil
	}
	shown := fmt.Sprint(field.Interface())
	if duration, ok := field.Interface().(metav1.Duration); ok {
		shown = duration.Duration.String()
	}
	switch {
	case magnitude(shown) < magnitude(low):
		return fmt.Errorf("%s is below the minimum, %s", shown, low)
	case high != "" && magnitude(shown) > magnitude(high):
		return fmt.Errorf("%s is above the maximum, %s", shown, high)
	}
	return nil
}

// magnitude makes numbers, or durations, comparable.
func magnitude(text string) float64 {
	if duration, err := time.ParseDuration(text); err == nil {
		return duration.Seconds()
	}
	number, _ := strconv.ParseFloat(text, 64)
	return number
}
