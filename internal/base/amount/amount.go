// Package amount parses quantities that nobody has checked yet. resource.ParseQuantity alone works out every digit of a
// number such as 1e-999999999, and wraps around beyond 64 bits.
package amount

import (
	"errors"
	"math"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
)

const (
	maxLength   = 64
	maxExponent = 64
)

// ErrRange is for an amount that is too long, too large or too fine to work with.
var ErrRange = errors.New("the amount is out of range")

// TooCostly reports whether the text must be kept from resource.Quantity.
func TooCostly(text string) bool {
	_, digits, _ := strings.Cut(strings.ToLower(strings.TrimSpace(text)), "e")
	exponent, _ := strconv.Atoi(digits) // zero if there is none
	return len(text) > maxLength || exponent > maxExponent || exponent < -maxExponent
}

// Parse returns a quantity whose Value fits in 64 bits.
func Parse(text string) (resource.Quantity, error) {
	if TooCostly(text) {
		return resource.Quantity{}, ErrRange
	}
	quantity, err := resource.ParseQuantity(text)
	if err == nil && (quantity.CmpInt64(math.MaxInt64) > 0 || quantity.CmpInt64(-math.MaxInt64) < 0) {
		return resource.Quantity{}, ErrRange
	}
	return quantity, err
}
