package flight

import (
	"errors"
	"net/url"
	"reflect"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/base/amount"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

// leaf is a type of struct that is written as one string.
type leaf struct {
	same   func(a, b reflect.Value, slack time.Duration) bool
	format func(reflect.Value) string
	parse  func(string) (reflect.Value, error)
}

func leafOf[T any](same func(a, b T, slack time.Duration) bool, format func(T) string, parse func(string) (T, error)) *leaf {
	typed := func(value reflect.Value) T {
		t, _ := reflect.TypeAssert[T](value)
		return t
	}
	return &leaf{
		same:   func(a, b reflect.Value, slack time.Duration) bool { return same(typed(a), typed(b), slack) },
		format: func(value reflect.Value) string { return format(typed(value)) },
		parse: func(text string) (reflect.Value, error) {
			value, err := parse(text)
			return reflect.ValueOf(value), err
		},
	}
}

func equal[T comparable](a, b T, _ time.Duration) bool { return a == b }

func near(a, b time.Time, slack time.Duration) bool { return a.Sub(b).Abs() <= slack }

func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }

func parseTime(text string) (time.Time, error) { return time.Parse(time.RFC3339Nano, text) }

var leaves = map[reflect.Type]*leaf{
	reflect.TypeFor[time.Time](): leafOf(near, formatTime, parseTime),
	reflect.TypeFor[metav1.Time](): leafOf(
		func(a, b metav1.Time, slack time.Duration) bool { return near(a.Time, b.Time, slack) },
		func(t metav1.Time) string { return formatTime(t.Time) },
		func(text string) (metav1.Time, error) {
			t, err := parseTime(text)
			return metav1.NewTime(t), err
		}),
	reflect.TypeFor[resource.Quantity](): leafOf(
		func(a, b resource.Quantity, _ time.Duration) bool { return a.Equal(b) },
		func(q resource.Quantity) string { return q.String() }, amount.Parse),
	reflect.TypeFor[plan.Key](): leafOf(equal[plan.Key],
		func(k plan.Key) string { return join(string(k.Kind), k.Container, k.ID, k.Volume) },
		func(text string) (key plan.Key, err error) {
			err = split(text, (*string)(&key.Kind), &key.Container, &key.ID, &key.Volume)
			return key, err
		}),
	reflect.TypeFor[podspec.Dependency](): leafOf(equal[podspec.Dependency],
		func(d podspec.Dependency) string { return join(string(d.Kind), d.Name) },
		func(text string) (on podspec.Dependency, err error) {
			err = split(text, (*string)(&on.Kind), &on.Name)
			return on, err
		}),
}

func join(parts ...string) string {
	for i := range parts {
		parts[i] = url.PathEscape(parts[i])
	}
	return strings.TrimRight(strings.Join(parts, "/"), "/")
}

func split(text string, into ...*string) (err error) {
	for _, part := range into {
		*part, text, _ = strings.Cut(text, "/")
		if *part, err = url.PathUnescape(*part); err != nil {
			return err
		}
	}
	if text != "" {
		return errors.New("too many parts")
	}
	return nil
}

// variants has every type of plan.Args and plan.Result. A value of one is written under its type's name.
var variants = []reflect.Type{
	reflect.TypeFor[plan.StoreArgs](), reflect.TypeFor[plan.CgroupArgs](), reflect.TypeFor[plan.SandboxArgs](),
	reflect.TypeFor[plan.ImageArgs](), reflect.TypeFor[plan.CreateArgs](), reflect.TypeFor[plan.ProbeArgs](),
	reflect.TypeFor[plan.ResizeArgs](), reflect.TypeFor[plan.StopArgs](), reflect.TypeFor[plan.ListArgs](),
	reflect.TypeFor[plan.DiskVolume](), reflect.TypeFor[plan.HardwareArgs](), reflect.TypeFor[plan.CPUArgs](),
	reflect.TypeFor[plan.RefreshArgs](),
	reflect.TypeFor[plan.Answer](), reflect.TypeFor[plan.Mounted](), reflect.TypeFor[plan.Pulled](), reflect.TypeFor[plan.DiskVolumes](),
}
