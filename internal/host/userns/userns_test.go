package userns

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"cleat/internal/base/paths"
	"cleat/internal/pod/podspec"
)

func TestPool(t *testing.T) {
	all := podspec.IDRange{First: 65536, Length: 4294901759}
	for text, want := range map[string]podspec.IDRange{
		"":                     all,
		"alice:100000:65536\n": all,
		"# kubelet:1:1\r\nalice:100000:65536\r\nkubelet:262144:655360\r\n": {First: 262144, Length: 655360},
		"kubelet:0:65536":          {},
		"kubelet:65536":            {},
		"kubelet:4294967000:65536": {},
	} {
		file := filepath.Join(t.TempDir(), "subuid")
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		got, err := Pool(file)
		if refused := err != nil && strings.Contains(err.Error(), file); got != want || refused != (want == podspec.IDRange{}) {
			t.Errorf("%q: got %v, %v; want %v", text, got, err, want)
		}
	}
}

func TestRangeIsNotedInUpstreamsFormat(t *testing.T) {
	paths, ids := paths.Layout{Root: t.TempDir()}, podspec.IDRange{First: 131072, Length: 65536}
	if got := Read(paths, "uid"); got != nil {
		t.Errorf("got %v before writing", got)
	}
	if err := Write(paths, "uid", ids); err != nil {
		t.Fatal(err)
	}
	const one = `[{"hostId":131072,"containerId":0,"length":65536}]`
	if text, _ := os.ReadFile(path(paths, "uid")); string(text) != `{"uidMappings":`+one+`,"gidMappings":`+one+`}` {
		t.Errorf("wrote %s", text)
	}
	if got := Read(paths, "uid"); got == nil || *got != ids {
		t.Errorf("read back %v", got)
	}
}
