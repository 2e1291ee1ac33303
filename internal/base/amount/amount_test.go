package amount

import (
	"errors"
	"math"
	"strings"
	"testing"
)

func TestOrdinaryAmountsKeepTheirValue(t *testing.T) {
	for text, want := range map[string]int64{"0": 0, "500m": 1, "-1": -1, "1.5Gi": 3 << 29, "1e3": 1000, "1E": 1e18, "1Ei": 1 << 60, "100Ei": math.MaxInt64} {
		if got, err := Parse(text); err != nil || got.Value() != want {
			t.Errorf("%s: got %d, %v", text, got.Value(), err)
		}
	}
}

func TestAmountsThatWouldHangOrWrapAreRefused(t *testing.T) {
	for _, text := range []string{"1e999999999", "1E-999999999", "1e+99999999999999999999", "1e19", "-1e19", "100E", strings.Repeat("9", 1<<20)} {
		if _, err := Parse(text); !errors.Is(err, ErrRange) {
			t.Errorf("%.30s: got %v", text, err)
		}
	}
}
