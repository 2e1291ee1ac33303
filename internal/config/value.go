package config

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/base/amount"
)

// parse sets a field from every use of its flag. Lists and maps add up; otherwise the last use wins.
func parse(field reflect.Value, uses []string) (err error) {
	if field.Kind() == reflect.Pointer {
		field.Set(reflect.New(field.Type().Elem()))
		field = field.Elem()
	}
	last := uses[len(uses)-1]
	switch into := field.Addr().Interface().(type) {
	case *metav1.Duration:
		into.Duration, err = time.ParseDuration(last)
	case *logsapi.TimeOrMetaDuration:
		into.SerializeAsString = true
		into.Duration.Duration, err = time.ParseDuration(last)
	case *resource.QuantityValue:
		into.Quantity, err = amount.Parse(last)
	case *logsapi.VModuleConfiguration:
		err = logsapi.VModuleConfigurationPflag(into).Set(last)
	case *[]string:
		*into, err = each(uses, ",", func(item string) (string, error) { return item, nil })
	case *[]netip.Addr:
		*into, err = each([]string{last}, ",", netip.ParseAddr)
	case *[]v1.Taint:
		*into, err = each(uses, ",", parseTaint)
	case *[]v1beta1.MemoryReservation:
		*into, err = each(uses, ";", parseReservation)
	case *map[string]string:
		*into = map[string]string{}
		err = pairs(uses, "=<", func(key, value string) error { (*into)[key] = value; return nil })
	case *map[string][]string:
		*into = map[string][]string{}
		err = pairs(uses, ":", func(key, value string) error { (*into)[key] = append((*into)[key], value); return nil })
	case *map[string]bool: // feature gates, which merge with those of the files
		if *into == nil {
			*into = map[string]bool{}
		}
		err = pairs(uses, "=", func(key, value string) (err error) { (*into)[key], err = parseBool(value); return err })
	default:
		err = parseScalar(field, last)
	}
	return err
}

func parseScalar(field reflect.Value, text string) error {
	switch field.Kind() {
	case reflect.String:
		field.SetString(text)
	case reflect.Bool:
		truth, err := parseBool(text)
		field.SetBool(truth)
		return err
	case reflect.Int32, reflect.Int64:
		number, err := strconv.ParseInt(text, 0, field.Type().Bits())
		if err != nil {
			return fmt.Errorf("%q is not a whole number of %d bits", text, field.Type().Bits())
		}
		field.SetInt(number)
	case reflect.Uint32:
		number, err := strconv.ParseUint(text, 10, 31)
		if err != nil {
			return fmt.Errorf("%q is not a whole number of 0 or more", text)
		}
		field.SetUint(number)
	default:
		return fmt.Errorf("a flag cannot set a %s", field.Type())
	}
	return nil
}

func parseBool(text string) (bool, error) {
	truth, err := strconv.ParseBool(text)
	if err != nil {
		return false, fmt.Errorf("%q is neither true nor false", text)
	}
	return truth, nil
}

func each[T any](uses []string, separator string, parseItem func(string) (T, error)) ([]T, error) {
	list := []T{}
	for item := range strings.SplitSeq(strings.Join(uses, separator), separator) {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		value, err := parseItem(item)
		if err != nil {
			return nil, err
		}
		list = append(list, value)
	}
	return list, nil
}

// pairs never quotes an item in an error, since a header may hold a secret.
func pairs(uses []string, separators string, add func(key, value string) error) error {
	_, err := each(uses, ",", func(item string) (struct{}, error) {
		at := strings.IndexAny(item, separators)
		if at < 1 {
			return struct{}{}, fmt.Errorf("each item must have the form name%cvalue", separators[0])
		}
		return struct{}{}, add(strings.TrimSpace(item[:at]), strings.TrimSpace(item[at+1:]))
	})
	return err
}

func parseTaint(text string) (v1.Taint, error) {
	pair, effect, _ := strings.Cut(text, ":")
	key, value, _ := strings.Cut(pair, "=")
	return v1.Taint{Key: key, Value: value, Effect: v1.TaintEffect(effect)}, nil
}

func parseReservation(text string) (v1beta1.MemoryReservation, error) {
	node, limits, found := strings.Cut(text, ":")
	number, err := strconv.ParseUint(node, 10, 31)
	if err != nil || !found {
		return v1beta1.MemoryReservation{}, errors.New("each item must have the form 0:memory=1Gi")
	}
	reservation := v1beta1.MemoryReservation{NumaNode: int32(number), Limits: v1.ResourceList{}}
	err = pairs([]string{limits}, "=", func(name, text string) (err error) {
		reservation.Limits[v1.ResourceName(name)], err = amount.Parse(text)
		return err
	})
	return reservation, err
}
