package stats

import (
	"compress/gzip"
	"mime"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
)

// spareCompressor saves each scrape from allocating a megabyte. A sync.Pool would be emptied between two.
var spareCompressor atomic.Pointer[gzip.Writer]

type compressed struct {
	http.ResponseWriter
	compressor *gzip.Writer
}

func (c compressed) Write(content []byte) (int, error) { return c.compressor.Write(content) }

// compressing compresses the reply, if the client takes that. At promhttp's level, which cannot be set, that is a quarter
// of a scrape's CPU.
func compressing(w http.ResponseWriter, request *http.Request) (_ http.ResponseWriter, done func()) {
	if !acceptsGzip(request) {
		return w, func() {}
	}
	w.Header().Set("Content-Encoding", "gzip")
	compressor := spareCompressor.Swap(nil)
	if compressor == nil {
		compressor, _ = gzip.NewWriterLevel(nil, gzip.BestSpeed) // the level is valid
	}
	compressor.Reset(w)
	return compressed{w, compressor}, func() {
		_ = compressor.Close() // the client has gone
		compressor.Reset(nil)
		spareCompressor.Store(compressor)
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
