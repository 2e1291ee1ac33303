package flight

import (
	"encoding/json"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unsafe"
)

// A moment is written as a patch to the one before, in JSON. A struct or a map is an object with what has changed,
// and a slice is an array with a patch for each element. {} changes nothing, and null clears a value or removes a key.
//
// No library does that for Go values. One that compared two whole encodings would cost more than the planner does, since
// it could not pass over what two moments share.

// differ writes one patch.
type differ struct {
	out []byte
	// vet gives what may be written of prose. Without it, prose is passed over.
	vet func(owner reflect.Value, field, text string) string
	// slack is how far apart two times may be and count as the same.
	slack time.Duration
}

// place is the field that a value is in, at whatever depth of slices, maps and pointers.
type place struct {
	field
	owner reflect.Value
}

// diff appends the patch from old to now. If there is no difference, it appends nothing and returns false.
func (d *differ) diff(old, now reflect.Value, in place) bool {
	switch now.Kind() {
	case reflect.Struct:
		if leaf := leaves[now.Type()]; leaf != nil {
			return !leaf.same(old, now, d.slack) && d.quote(leaf.format(now))
		}
		return d.structs(old, now)
	case reflect.String:
		return d.strings(old.String(), now, in)
	case reflect.Slice, reflect.Map:
		if now.Len() == 0 {
			return old.Len() > 0 && d.write("null")
		}
		return d.references(old, now, in)
	case reflect.Pointer, reflect.Interface:
		if now.IsNil() {
			return !old.IsNil() && d.write("null")
		}
		return d.references(old, now, in)
	default:
		return !old.Equal(now) && d.scalar(now)
	}
}

// bitsOf gives a struct's memory, by which fields that were merely copied are passed over. It is nil for one in a map or an interface.
func bitsOf(v reflect.Value) []byte {
	if !v.CanAddr() {
		return nil
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(v.UnsafeAddr())), v.Type().Size())
}

func (d *differ) references(old, now reflect.Value, in place) bool {
	switch kind := now.Kind(); {
	case kind == reflect.Interface:
		return d.variants(old.Elem(), now.Elem(), in)
	case old.Pointer() == now.Pointer() && (kind != reflect.Slice || old.Len() == now.Len()):
		return false
	case kind == reflect.Slice:
		return d.slices(old, now, in)
	case kind == reflect.Map:
		return d.maps(old, now, in)
	case old.IsNil():
		return d.fresh(now.Elem(), in)
	}
	return d.diff(old.Elem(), now.Elem(), in)
}

// fresh writes a value where there was none, even if it is zero.
func (d *differ) fresh(now reflect.Value, in place) bool {
	zero, known := zeros.Load(now.Type())
	if !known {
		zero, _ = zeros.LoadOrStore(now.Type(), reflect.New(now.Type()).Elem())
	}
	return d.diff(zero.(reflect.Value), now, in) || d.write("{}")
}

var zeros sync.Map // of reflect.Type to a reflect.Value that has an address, unlike reflect.Zero's

func (d *differ) structs(old, now reflect.Value) (changed bool) {
	was, is := bitsOf(old), bitsOf(now)
	for _, f := range fieldsOf(now.Type()) {
		if was != nil && is != nil && string(was[f.start:f.end]) == string(is[f.start:f.end]) {
			continue
		}
		mark := len(d.out)
		d.open(changed, "{")
		d.out = append(append(append(d.out, '"'), f.name...), `":`...)
		if d.diff(old.Field(f.index), now.Field(f.index), place{f, now}) {
			changed = true
		} else {
			d.out = d.out[:mark]
		}
	}
	return changed && d.write("}")
}

func (d *differ) slices(old, now reflect.Value, in place) bool {
	mark, changed := len(d.out), old.Len() != now.Len()
	d.write("[")
	for i := range now.Len() {
		d.open(i > 0, "")
		if i >= old.Len() {
			d.fresh(now.Index(i), in)
		} else if d.diff(old.Index(i), now.Index(i), in) {
			changed = true
		} else {
			d.write("{}")
		}
	}
	if !changed {
		d.out = d.out[:mark]
	}
	return changed && d.write("]")
}

func (d *differ) maps(old, now reflect.Value, in place) bool {
	var entries [][2]string
	add := func(key reflect.Value, write func() bool) {
		if in.treatment == annotations && !slices.Contains(readAnnotations, key.String()) {
			return
		}
		if mark := len(d.out); write() {
			entries, d.out = append(entries, [2]string{formatKey(key), string(d.out[mark:])}), d.out[:mark]
		}
	}
	stayed, key := 0, reflect.New(now.Type().Key()).Elem()
	for each := now.MapRange(); each.Next(); {
		key.SetIterKey(each)
		if was := old.MapIndex(key); was.IsValid() {
			stayed++
			add(key, func() bool { return d.diff(was, each.Value(), in) })
		} else {
			add(key, func() bool { return d.fresh(each.Value(), in) })
		}
	}
	for each := old.MapRange(); stayed < old.Len() && each.Next(); {
		add(each.Key(), func() bool { return !now.MapIndex(each.Key()).IsValid() && d.write("null") })
	}
	slices.SortFunc(entries, func(a, b [2]string) int { return strings.Compare(a[0], b[0]) })
	for i, entry := range entries {
		d.open(i > 0, "{")
		d.quote(entry[0])
		d.write(":" + entry[1])
	}
	return len(entries) > 0 && d.write("}")
}

func formatKey(key reflect.Value) string {
	if leaf := leaves[key.Type()]; leaf != nil {
		return leaf.format(key)
	}
	return key.String()
}

func (d *differ) variants(old, now reflect.Value, in place) bool {
	mark := len(d.out)
	d.write(`{"` + now.Type().Name() + `":`)
	if !old.IsValid() || old.Type() != now.Type() {
		d.fresh(now, in)
	} else if !d.diff(old, now, in) {
		d.out = d.out[:mark]
		return false
	}
	return d.write("}")
}

func (d *differ) strings(old string, now reflect.Value, in place) bool {
	switch text := now.String(); {
	case old == text, in.treatment == prose && d.vet == nil:
		return false
	case text == "":
		return d.quote("")
	case in.treatment == prose:
		return d.quote(d.vet(in.owner, in.name, text))
	case in.treatment == blanked && now.Type() == reflect.TypeFor[string](): // other types are those of constants
		return old == "" && d.quote(blank)
	default:
		return d.quote(text)
	}
}

// The rest return true, for a change.

func (d *differ) scalar(value reflect.Value) bool {
	switch {
	case value.CanInt():
		d.out = strconv.AppendInt(d.out, value.Int(), 10)
	case value.CanUint():
		d.out = strconv.AppendUint(d.out, value.Uint(), 10)
	case value.CanFloat():
		d.out = strconv.AppendFloat(d.out, value.Float(), 'g', -1, 64)
	default:
		d.out = strconv.AppendBool(d.out, value.Bool())
	}
	return true
}

func (d *differ) quote(text string) bool {
	quoted, _ := json.Marshal(text) //nolint:errchkjson // a string always encodes
	d.out = append(d.out, quoted...)
	return true
}

func (d *differ) write(text string) bool {
	d.out = append(d.out, text...)
	return true
}

// open comes before a member.
func (d *differ) open(follows bool, bracket string) {
	if follows {
		bracket = ","
	}
	d.write(bracket)
}
