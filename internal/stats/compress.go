package stats

import (
	"compress/gzip"
	"mime"
	"net/http"
	"strconv"
	"strings"
	"sync"
)

// compressors work at gzip's fastest level. At promhttp's, which cannot be set, they took a quarter of a scrape's CPU.
var compressors = sync.Pool{New: func() any {
	compressor, _ := gzip.NewWriterLevel(nil, gzip.BestSpeed) // the level is valid
	return compressor
}}

type compressed struct {
	http.ResponseWriter
	compressor *gzip.Writer
}

func (c compressed) Write(content []byte) (int, error) { return c.compressor.Write(content) }

// compressing compresses the reply, if the client takes that.
func compressing(w http.ResponseWriter, request *http.Request) (_ http.ResponseWriter, done func()) {
	if !acceptsGzip(request) {
		return w, func() {}
	}
	w.Header().Set("Content-Encoding", "gzip")
	compressor := compressors.Get().(*gzip.Writer)
	compressor.Reset(w)
	return compressed{w, compressor}, func() {
		_ = compressor.Close() // the client has gone
		compressors.Put(compressor)
	}
}

func acceptsGzip(request *http.Request) bool {
	for offer := range strings.SplitSeq(strings.Join(request.Header.Values("Accept-Encoding"), ","), ",") {
		if coding, parameters, _ := mime.ParseMediaType(offer); coding == "gzip" {
			weight, err := strconv.ParseFloat(parameters["q"], 64)
			return err != nil || weight > 0
		}
	}
	return false
}
