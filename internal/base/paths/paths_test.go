package paths

import (
	"path/filepath"
	"strings"
	"testing"
)

func TestALogFolderFitsWhateverThePodsName(t *testing.T) {
	const uid = "0b0f5a3e-6d0c-4b6e-9a55-3c1f4b1d2e7f"
	namespace := strings.Repeat("n", 63)
	for _, length := range []int{1, 154, 155, 253} {
		name := strings.Repeat("p", length)
		folder := filepath.Base(Layout{}.PodLog(namespace, name, uid))
		if whole := namespace + "_" + name + "_" + uid; len(whole) <= 255 && folder != whole || len(folder) > 255 {
			t.Errorf("a name of %d bytes gives %q", length, folder)
		}
		// An orphan is known only by its folder.
		if parts := strings.Split(folder, "_"); parts[2] != uid || (Layout{}).PodLog(parts[0], parts[1], uid) != folder {
			t.Errorf("%q does not lead back to itself", folder)
		}
	}
}
