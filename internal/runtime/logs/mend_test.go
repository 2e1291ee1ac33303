package logs

import (
	"os"
	"path/filepath"
	"sync"
	"testing"

	"cleat/internal/base/paths"
	"cleat/internal/pod/plan"
)

func TestALinkIsMadeAgain(t *testing.T) {
	m, err := New(Options{Layout: paths.Layout{PodLogs: t.TempDir(), ContainerLogs: filepath.Join(t.TempDir(), "links")}, ContainerLogMaxSize: "-1"}, nil)
	must(t, err)
	var keepers sync.WaitGroup
	keepers.Go(func() { m.Run(t.Context()) })
	keepers.Go(func() { m.KeepLinks(t.Context()) })
	t.Cleanup(keepers.Wait)
	pod, instance := podNamed("web", "uid"), &plan.Instance{ID: "id", Name: "c", State: plan.Exited}
	m.Track(pod, instance)
	must(t, os.Rename(m.paths.ContainerLogs, filepath.Join(t.TempDir(), "away")))
	eventually(t, "the link is back", func() bool {
		target, _ := os.Readlink(m.linkPath(pod, instance))
		return target == m.Path(pod, instance)
	})
}
