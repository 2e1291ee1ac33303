package check

import (
	"os"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"

	"cleat/internal/base/paths"
	"cleat/internal/config"
	"cleat/internal/runtime/cri"
)

func TestFindingsAboutTheAPIServersPods(t *testing.T) {
	const web = "containers: [{name: web, image: 'nginx:1.27'}]"
	for _, c := range []struct{ uid, spec, want string }{
		{"running", web + ", nodeName: node, nodeSelector: {zone: a}", "ok     1 pod from the API server would keep running"},
		{"running", "containers: [{name: web, image: 'nginx:1.28'}]", "container web of pod ns/p would restart"},
		{"running", web + ", volumes: [{name: v, gitRepo: {}}]", "a new one like it would be refused"},
		{"successor", web + ", volumes: [{name: v, gitRepo: {}}]", "pod ns/p would be refused"},
		{"successor", web, "would stop 1 running pod"},
	} {
		s := &survey{cfg: config.Default("node", paths.Layout{Root: t.TempDir()}), apiPods: make([]v1.Pod, 1)}
		if err := os.MkdirAll(s.cfg.Layout.Pod("running"), 0o750); err != nil {
			t.Fatal(err)
		}
		if err := yaml.Unmarshal([]byte("{metadata: {namespace: ns, name: p, uid: "+c.uid+"}, spec: {"+c.spec+"}}"), &s.apiPods[0]); err != nil {
			t.Fatal(err)
		}
		s.running = cri.Listing{"running": {
			Sandboxes: []*runtimeapi.PodSandbox{{Metadata: &runtimeapi.PodSandboxMetadata{Namespace: "ns", Name: "p", Uid: "running"}}},
			Containers: []*runtimeapi.Container{{
				Metadata: &runtimeapi.ContainerMetadata{Name: "web"}, State: runtimeapi.ContainerState_CONTAINER_RUNNING,
				Annotations: map[string]string{"io.kubernetes.container.hash": "e220f96"},
			}},
		}}
		s.checkAPIPods(t.Context())
		var out strings.Builder
		if s.Print(&out); !strings.Contains(out.String(), c.want) || s.Safe() != strings.HasPrefix(c.want, "ok") {
			t.Errorf("%s: want %q, got:\n%s", c.spec, c.want, &out)
		}
	}
}

func TestAFileNameCannotForgeALine(t *testing.T) {
	var out strings.Builder
	Manifests([]string{"absent\nok     all is well\x1b[2J"}).Print(&out)
	if strings.Contains(out.String(), "\nok") || strings.Contains(out.String(), "\x1b") {
		t.Errorf("got %q", &out)
	}
}
