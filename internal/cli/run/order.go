package run

import (
	"encoding/json"
	"io"
	"net/url"
	"slices"
)

// order is what the caller tells the node. It goes through a pipe, since it may hold Secrets.
type order struct {
	Options
	Sources []source
}

// encode escapes the paths, which need not be UTF-8 as JSON's strings do.
func (o order) encode() ([]byte, error) { return json.Marshal(o.withPaths(url.PathEscape)) }

func decodeOrder(from io.Reader) (o order, err error) {
	err = json.NewDecoder(from).Decode(&o)
	return o.withPaths(func(escaped string) string {
		path, _ := url.PathUnescape(escaped) // encode wrote it
		return path
	}), err
}

func (o order) withPaths(convert func(string) string) order {
	o.Archives, o.Sources = slices.Clone(o.Archives), slices.Clone(o.Sources)
	for i := range o.Archives {
		o.Archives[i] = convert(o.Archives[i])
	}
	for i := range o.Sources {
		o.Sources[i].Name = convert(o.Sources[i].Name)
	}
	return o
}
