package judge

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"hash/maphash"
	"maps"
	"slices"
	"strings"
)

// absent is the value of a field that one side lacks.
const absent = "(none)"

type field struct{ container, path string }

// fields is a value taken apart. What is empty or zero is left out, as protobuf does.
type fields map[field]string

// listKeys are the members that tell the elements of a list apart, so that their order does not count.
var listKeys = []string{"container_path", "mountPath", "key", "page_size", "name"}

func (f fields) add(container, path string, value any) { // any: whatever has a JSON form
	encoded, _ := json.Marshal(value) //nolint:errchkjson // API and CRI types always encode
	var tree any
	decoder := json.NewDecoder(bytes.NewReader(encoded))
	decoder.UseNumber()
	_ = decoder.Decode(&tree) // It has just been encoded.
	f.walk(container, path, tree)
}

func (f fields) walk(container, path string, tree any) {
	switch tree := tree.(type) {
	case map[string]any:
		for name, member := range tree {
			f.walk(container, strings.TrimPrefix(path+"."+name, "."), member)
		}
	case []any:
		var plain []string
		for _, element := range tree {
			members, _ := element.(map[string]any)
			if i := slices.IndexFunc(listKeys, func(key string) bool { return members[key] != nil }); i >= 0 {
				inner := fmt.Sprintf("%s[%v]", path, members[listKeys[i]])
				delete(members, listKeys[i])
				f[field{container, inner}] = "set"
				f.walk(container, inner, members)
			} else {
				text, _ := json.Marshal(element) //nolint:errchkjson // it was decoded from JSON
				plain = append(plain, string(text))
			}
		}
		if len(plain) > 0 {
			f[field{container, path}] = strings.Join(plain, " ")
		}
	case nil:
	default:
		if text := fmt.Sprint(tree); text != "" && tree != false && tree != json.Number("0") {
			f[field{container, path}] = text
		}
	}
}

// mismatches is in order. An element that one side lacks is one mismatch, not one for each of its members.
func mismatches(area Area, upstream, ours fields) (found []Mismatch) {
	all := maps.Clone(upstream)
	maps.Copy(all, ours)
	var missing field
	for _, each := range slices.SortedFunc(maps.Keys(all), func(a, b field) int {
		return cmp.Or(cmp.Compare(a.container, b.container), cmp.Compare(a.path, b.path))
	}) {
		if inside := missing.path != "" && each.container == missing.container && strings.HasPrefix(each.path, missing.path+"."); inside || upstream[each] == ours[each] {
			continue
		}
		if strings.HasSuffix(each.path, "]") {
			missing = each
		}
		found = append(found, Mismatch{
			Area: area, Container: each.container, Field: each.path, Upstream: cmp.Or(upstream[each], absent), Cleat: cmp.Or(ours[each], absent),
		})
	}
	return found
}

// sealSeed differs in each run, so that a seal is no help in guessing what it stands for.
var sealSeed = maphash.MakeSeed()

// Sealed stands for content that may be a secret. Equal contents have equal seals.
func Sealed(content []byte) string {
	if len(content) == 0 {
		return ""
	}
	return fmt.Sprintf("(%d bytes, version %08x)", len(content), uint32(maphash.Bytes(sealSeed, content)))
}
