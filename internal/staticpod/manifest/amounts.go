package manifest

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation/field"
)

const (
	maxAmountLength   = 64
	maxAmountExponent = 64
)

// checkAmounts runs before decoding, because resource.Quantity works out every digit of a number such as 1e-999999999.
func checkAmounts(text []byte) error {
	var pod map[string]any         // JSON of any shape
	_ = json.Unmarshal(text, &pod) // the decoder proper reports what is wrong with it
	return findHugeAmount(field.NewPath("spec"), pod["spec"], false)
}

func findHugeAmount(at *field.Path, value any, isAmount bool) error {
	switch value := value.(type) {
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			holdsAmounts := slices.Contains([]string{"requests", "limits", "overhead", "sizeLimit", "divisor"}, key)
			if err := findHugeAmount(at.Child(key), value[key], isAmount || holdsAmounts); err != nil {
				return err
			}
		}
	case []any:
		for i, item := range value {
			if err := findHugeAmount(at.Index(i), item, false); err != nil {
				return err
			}
		}
	case string:
		if isAmount && isHuge(value) {
			return fmt.Errorf("%.1000s: the amount is out of range", at.String())
		}
	}
	return nil
}

func isHuge(amount string) bool {
	_, digits, _ := strings.Cut(strings.ToLower(strings.TrimSpace(amount)), "e")
	exponent, _ := strconv.Atoi(digits) // zero if there is none
	return len(amount) > maxAmountLength || exponent > maxAmountExponent || exponent < -maxAmountExponent
}
