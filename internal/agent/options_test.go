package agent

import (
	"fmt"
	"reflect"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/internal/config"
)

// An option that nothing sets, or that is set from its neighbour, would silently ignore the operator's setting.
func TestEveryOptionFollowsItsSetting(t *testing.T) {
	cfg := &config.Config{}
	fill(reflect.ValueOf(cfg).Elem(), new(0))
	cfg.EnforceNodeAllocatable, cfg.CPUManagerPolicy, cfg.MemoryManagerPolicy = []string{"pods"}, "static", "Static"
	cfg.MemorySwap.SwapBehavior, cfg.Authorization.Mode = "LimitedSwap", "AlwaysAllow"
	for _, gate := range []string{"ComponentFlagz", "ComponentStatusz", "KubeletFineGrainedAuthz", "KubeletPSI"} {
		cfg.FeatureGates[gate] = false
	}

	for _, options := range []any{
		MachineOptions(cfg), CgroupOptions(cfg), HostFactsOptions(cfg), hostOptions(cfg), shutdownOptions(cfg), handoverOptions(cfg),
		ClientOptions(cfg), ServingOptions(cfg), nodeOptions(cfg), reporterOptions(cfg), StaticPodOptions(cfg), logOptions(cfg),
		ImageOptions(cfg), ImageOptions(cfg).Credentials, collectorOptions(cfg), statsOptions(cfg), LaunchSettings(cfg), PlacementOptions(cfg),
		ServerOptions(cfg), ServerOptions(cfg).TLS, ServerOptions(cfg).Auth,
	} {
		for field, option := range reflect.ValueOf(options).Fields() {
			setting := reflect.ValueOf(*cfg).FieldByName(field.Name)
			if option.IsZero() {
				t.Errorf("nothing sets %T.%s", options, field.Name)
			} else if setting.IsValid() && !reflect.DeepEqual(plain(option), plain(setting)) {
				t.Errorf("%T.%s is %v, but the setting is %v", options, field.Name, plain(option), plain(setting))
			}
		}
	}
}

// fill gives every number and string a value of its own, and leaves nothing else at zero.
func fill(v reflect.Value, serial *int) {
	*serial++
	switch {
	case !v.CanSet():
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem(), serial)
	case v.Kind() == reflect.Struct:
		for _, field := range v.Fields() {
			fill(field, serial)
		}
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0), serial)
	case v.Kind() == reflect.Map:
		key := reflect.New(v.Type().Key()).Elem()
		fill(key, serial)
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(key, reflect.Zero(v.Type().Elem()))
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.Kind() == reflect.String:
		v.SetString(fmt.Sprint(*serial))
	case v.CanFloat():
		v.SetFloat(float64(*serial))
	case v.CanInt():
		v.SetInt(int64(*serial))
	}
}

func plain(v reflect.Value) any {
	value := reflect.Indirect(v).Interface()
	if duration, ok := value.(metav1.Duration); ok {
		return duration.Duration
	}
	return value
}
