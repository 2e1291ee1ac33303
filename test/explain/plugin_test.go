package explain_test

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"cleat/test/cluster"
)

const shop = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web, part: shop}}
    spec:
      hostNetwork: true
      containers: [{name: main, image: "busybox:lates"}]
`

func TestKubectlPlugin(t *testing.T) {
	c := cluster.Start(t, cluster.Options{})
	cluster.Must(t, os.Mkdir(c.Dir+"/plugins", 0o755))
	cluster.Must(t, os.Symlink(cluster.Cleat(), c.Dir+"/plugins/kubectl-cleat"))
	says := func(line string, wantCode int, words ...string) {
		t.Helper()
		var out []byte
		defer func() { t.Logf("kubectl cleat %s\n%s", line, out) }()
		cluster.Eventually(t, "kubectl cleat "+line+" says "+strings.Join(words, ", "), func() bool {
			var err error
			out, err = c.Command(t.Context(), "sh", "-c", "PATH="+c.Dir+"/plugins:$PATH kubectl cleat "+line).CombinedOutput()
			exit, failed := errors.AsType[*exec.ExitError](err)
			return (failed && exit.ExitCode() == wantCode || err == nil && wantCode == 0) && holdsAll(string(out), words...)
		})
	}
	inShop := func(p *v1.Pod, _ *v1.Container) { p.Labels = map[string]string{"part": "shop"} }
	c.Apply(t, shop)
	c.Create(t, pod("crashing", "exit 3", inShop))
	c.Run(t, pod("healthy", cluster.Idle, inShop))
	c.Create(t, pod("homeless", cluster.Idle, func(p *v1.Pod, _ *v1.Container) {
		p.Spec.NodeName, p.Spec.NodeSelector = "", map[string]string{"no": "such"}
	}))

	says("explain healthy", 0, "running and Ready", "StartContainer")
	says("explain pod/crashing", 1, "keeps exiting", "kubectl logs -n default crashing")
	says("explain homeless", 1, "not been given a node", "node affinity/selector")
	says("explain deploy/web", 1, "2 pods (", "no such image or tag")
	says("explain -l part=shop", 1, "2 pods (", "1 pod (", "keeps exiting", "1 pod: settled")
	says("explain -l part=shop -o json", 1, `"groups": [`)
	says("node node1", 0, "it is Ready", "EVICTION SIGNAL")
	says("explain absent", 3, "not found")
	says("explain healthy -n kube-system", 3, "not found")
	says("explain -l no=such", 3, "no pod in namespace default")
	says("node absent", 3, "not found")
	says("explain pod/../secrets", 2, "may not contain")
	says("explain -l 'a b'", 2, "unable to parse")
	says("explain secret/web", 2, "is none of")

	// A pod's owner has no rights to nodes.
	c.Kubectl(t, "create", "serviceaccount", "owner")
	c.Kubectl(t, "create", "role", "owner", "--verb=get,list", "--resource=pods,events,deployments")
	c.Kubectl(t, "create", "rolebinding", "owner", "--role=owner", "--serviceaccount=default:owner")
	owner := "--kubeconfig=" + c.Dir + "/owner"
	cluster.Must(t, os.WriteFile(c.Dir+"/owner", []byte(c.Kubectl(t, "config", "view", "--raw", "--flatten")), 0o600))
	c.Kubectl(t, "config", owner, "set-credentials", "owner", "--token", strings.TrimSpace(c.Kubectl(t, "create", "token", "owner")))
	c.Kubectl(t, "config", owner, "set-context", "--current", "--user=owner")
	const secondhand = "from status and events alone: you may not get nodes/proxy"
	says("explain healthy "+owner, 0, "running and Ready", secondhand)
	says("explain crashing "+owner, 1, "keeps exiting", "code 3", secondhand)
	says("explain deploy/web "+owner, 1, "2 pods (", "busybox:lates", secondhand)
	says("node node1 "+owner, 4, "forbidden")

	c.Delete(t, "healthy")
	says("explain healthy", 0, "has left the node")
	says("explain healthy "+owner, 3, "It was on node node1, but you may not")

	c.Kill(t, cluster.Agent)
	says("explain crashing", 1, "code 3", "the node does not answer")
	says("node node1", 0, "from its status alone", "the node does not answer")
}
