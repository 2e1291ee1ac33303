package twins

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"cleat/test/cluster"
	"cleat/test/twins/history"
	"cleat/test/twins/scenario"
)

// recordings keeps upstream's views of scenarios, so that a second run costs half. One that is out of date does no harm:
// a difference from it is played again on both nodes.
type recordings struct{ dir string }

func openRecordings() (recordings, error) {
	upstream, err := os.Stat(cluster.Tool("kubelet"))
	if err != nil {
		return recordings{}, err
	}
	dir := filepath.Join(cluster.Tool("../twins"), fmt.Sprint(upstream.ModTime().Unix()))
	return recordings{dir}, os.MkdirAll(dir, 0o755)
}

func (r recordings) path(s scenario.Scenario) string {
	return filepath.Join(r.dir, fmt.Sprintf("%x.json", sha256.Sum256([]byte(config+s.String()))))
}

// load returns nil if there is no whole recording.
func (r recordings) load(s scenario.Scenario) (views []history.View) {
	content, err := os.ReadFile(r.path(s))
	if err != nil || json.Unmarshal(content, &views) != nil || len(views) != len(s.Stages()) {
		return nil
	}
	return views
}

func (r recordings) save(s scenario.Scenario, views []history.View) error {
	content, err := json.Marshal(views)
	if err != nil {
		return err
	}
	return os.WriteFile(r.path(s), content, 0o644)
}
