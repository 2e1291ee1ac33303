package dropin

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/test/cluster"
)

const bootstrapFile = "/etc/kubernetes/bootstrap-kubelet.conf"

// startUnjoined starts a cluster whose certificates last seconds, and whose node has only a bootstrap token.
func startUnjoined(t *testing.T) *cluster.Cluster {
	t.Helper()
	c := cluster.Start(t, cluster.Options{
		NoAgent: true, Flags: []string{"--bootstrap-kubeconfig", bootstrapFile},
		Config: "{rotateCertificates: true, serverTLSBootstrap: true}",
	})
	c.Stop(t, cluster.Controllers)
	c.Exec(t, "sh", "-ec", `printf %s --cluster-signing-duration=15s >>"$BOX/controllers.cmd"
		kubectl -n kube-system create secret generic bootstrap-token-${1%.*} --type bootstrap.kubernetes.io/token \
			--from-literal token-id=${1%.*} --from-literal token-secret=${1#*.} --from-literal usage-bootstrap-authentication=true
		approve=system:certificates.k8s.io:certificatesigningrequests
		kubectl create clusterrolebinding ask --clusterrole system:node-bootstrapper --group system:bootstrappers
		kubectl create clusterrolebinding join --clusterrole $approve:nodeclient --group system:bootstrappers
		kubectl create clusterrolebinding renew --clusterrole $approve:selfnodeclient --group system:nodes
		sed -e /client-key-data/d -e "s/client-certificate-data:.*/token: $1/" /etc/kubernetes/kubelet.conf >$2
		rm /etc/kubernetes/kubelet.conf`, "-", token, bootstrapFile)
	c.Start(t, cluster.Controllers)

	done := make(chan struct{})
	t.Cleanup(func() { <-done })
	go func() { // no controller approves serving certificates
		defer close(done)
		requests := c.Client.CertificatesV1().CertificateSigningRequests()
		for ctx := t.Context(); ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
			list, _ := requests.List(ctx, metav1.ListOptions{FieldSelector: "spec.signerName=" + certificatesv1.KubeletServingSignerName})
			for _, request := range list.Items {
				if len(request.Status.Conditions) == 0 {
					request.Status.Conditions = []certificatesv1.CertificateSigningRequestCondition{{Type: certificatesv1.CertificateApproved, Status: v1.ConditionTrue}}
					_, _ = requests.UpdateApproval(ctx, request.Name, &request, metav1.UpdateOptions{})
				}
			}
		}
	}()
	return c
}

// issued lists the node's certificates of one kind, oldest first.
func issued(t *testing.T, c *cluster.Cluster, kind string) (certificates []*x509.Certificate) {
	t.Helper()
	files, _ := filepath.Glob(c.Path("/var/lib/kubelet/pki", "kubelet-"+kind+"-2*.pem"))
	for _, file := range files {
		pair, err := tls.LoadX509KeyPair(file, file)
		cluster.Must(t, err)
		certificates = append(certificates, pair.Leaf)
	}
	return certificates
}

func TestBootstrappedNode(t *testing.T) {
	c := startUnjoined(t)
	c.StartAgent(t)
	ready := c.Nodes.Wait(t, "node1", "is Ready", cluster.NodeReady)
	cluster.Eventually(t, "a serving certificate", func() bool { return len(issued(t, c, "server")) > 0 })
	cluster.Must(t, os.Rename(c.Path(bootstrapFile), c.Path(bootstrapFile+".away"))) // as kubeadm deletes it

	t.Run("while certificates rotate", func(t *testing.T) {
		t.Run("pods run and serve their logs", func(t *testing.T) {
			t.Parallel()
			authority := x509.NewCertPool()
			authority.AppendCertsFromPEM(c.Config.CAData)
			verifying := &http.Client{Transport: &http.Transport{DialContext: c.Dial, DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: authority}}}
			first := issued(t, c, "client")[0]
			for i := 0; time.Now().Before(first.NotAfter) || len(issued(t, c, "client")) < 3 || len(issued(t, c, "server")) < 2; i++ {
				name := fmt.Sprint("load-", i)
				c.Create(t, cluster.Pod(name, "echo "+name, cluster.Never, cluster.HostNetwork))
				c.Pods.Wait(t, name, "has succeeded", cluster.Succeeded)
				log, err := c.PodAPI().GetLogs(name, &v1.PodLogOptions{}).DoRaw(t.Context())
				if err != nil || string(log) != name+"\n" {
					t.Fatalf("got the log %q, %v", log, err)
				}
				reply, err := verifying.Get("https://" + c.IP + ":10250/healthz")
				cluster.Must(t, err)
				cluster.Must(t, reply.Body.Close())
				c.Delete(t, name)
			}
			c.Nodes.AlwaysSince(t, ready, "was Ready", cluster.NodeReady)
		})
		t.Run("a private image needs its secret", func(t *testing.T) { t.Parallel(); testPrivateImage(t, c) })
	})

	t.Run("an expired certificate", func(t *testing.T) {
		long(t)
		c.Stop(t, cluster.Agent)
		all := issued(t, c, "client")
		cluster.Eventually(t, "expiry", func() bool { return time.Now().After(all[len(all)-1].NotAfter) })
		c.Static(t, cluster.Pod("static", "echo ran >/m/static; "+cluster.Idle))
		c.StartAgent(t)
		c.WaitMarks(t, "static", "ran")
		cluster.Eventually(t, "advice in the log", func() bool { return strings.Contains(c.Log(cluster.Agent), "kubeadm kubeconfig user") })
		cluster.Must(t, os.Rename(c.Path(bootstrapFile+".away"), c.Path(bootstrapFile)))
		c.Run(t, cluster.Pod("recovered", cluster.Idle))
	})
}
