// Package monitoring has the real consumers of a kubelet's statistics read cleat's. `make test-monitoring` runs it.
package monitoring

import (
	"encoding/json"
	"fmt"
	"math"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"cleat/test/cluster"
)

const (
	pki = "/etc/kubernetes/pki/"
	// The known load: a loop held to half a core by its limit, and a buffer that dd fills and cannot get rid of.
	loadMilliCPU, loadMebibytes = 500, 1500
)

var routes = []string{"/metrics", "/metrics/resource", "/metrics/cadvisor", "/metrics/probes", "/metrics/slis"}

func TestRealConsumers(t *testing.T) {
	if os.Getenv("CLEAT_MONITORING") == "" {
		t.Skip("run `make test-monitoring`")
	}
	c := cluster.Start(t, cluster.Options{NoAgent: true})
	aggregate(t, c)
	node := c.AddNode(t, cluster.Options{}) // apart from the control plane, so that the load is nearly all that it runs
	script := fmt.Sprintf("dd if=/dev/zero of=/a bs=1M count=1 conv=fsync; dd if=/dev/zero bs=%dM count=1 | sleep 9999 & while :; do :; done", loadMebibytes)
	c.Run(t, cluster.Pod("load", script, func(p *v1.Pod) {
		main := &p.Spec.Containers[0]
		p.Spec.NodeName = node.Name
		main.Resources.Limits = v1.ResourceList{v1.ResourceCPU: *resource.NewMilliQuantity(loadMilliCPU, resource.DecimalSI)}
		main.ReadinessProbe = &v1.Probe{PeriodSeconds: 600, ProbeHandler: v1.ProbeHandler{Exec: &v1.ExecAction{Command: []string{"true"}}}, TimeoutSeconds: 30}
	}))
	t.Run("metrics-server", func(t *testing.T) { testMetricsServer(t, c, node) })
	t.Run("prometheus", func(t *testing.T) { testPrometheus(t, c, node) })
	t.Run("promtool", func(t *testing.T) { testPromtool(t, c, node) })
}

// aggregate restarts the API server with what it needs to pass requests on to metrics-server.
func aggregate(t *testing.T, c *cluster.Cluster) {
	t.Helper()
	c.Kill(t, cluster.APIServer)
	file := filepath.Join(c.Dir, cluster.APIServer+".cmd")
	command, err := os.ReadFile(file)
	cluster.Must(t, err)
	cluster.Must(t, os.WriteFile(file, fmt.Appendf(command, " --requestheader-client-ca-file %[1]sfront-proxy-ca.crt"+
		" --requestheader-allowed-names front-proxy-client --requestheader-username-headers X-Remote-User --requestheader-group-headers X-Remote-Group"+
		" --proxy-client-cert-file %[1]sfront-proxy-client.crt --proxy-client-key-file %[1]sfront-proxy-client.key", pki), 0o644))
	c.Start(t, cluster.APIServer)
}

// daemon runs a program beside the control plane until the test ends.
func daemon(t *testing.T, c *cluster.Cluster, argv ...string) {
	t.Helper()
	log, err := os.Create(filepath.Join(c.Dir, argv[0]+".log"))
	cluster.Must(t, err)
	cmd := c.Command(t.Context(), argv...)
	cmd.Stdout, cmd.Stderr = log, log
	cluster.Must(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Wait(), log.Close() })
}

func testMetricsServer(t *testing.T, c *cluster.Cluster, node *cluster.Node) {
	const admin = "/etc/kubernetes/super-admin.conf"
	daemon(t, c, "metrics-server", "--kubeconfig", admin, "--authentication-kubeconfig", admin, "--authorization-kubeconfig", admin,
		"--cert-dir", "/run/metrics-server", "--secure-port", "4443", "--metric-resolution", "10s", "--kubelet-request-timeout", "5s",
		"--kubelet-insecure-tls", "--kubelet-preferred-address-types", "InternalIP")
	c.Apply(t, `{"apiVersion": "v1", "kind": "List", "items": [
		{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "metrics"}, "spec": {"type": "ExternalName", "externalName": "localhost"}},
		{"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1beta1.metrics.k8s.io"}, "spec": {
			"group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100,
			"insecureSkipTLSVerify": true, "service": {"namespace": "default", "name": "metrics", "port": 4443}}}]}`)
	figures := regexp.MustCompile(`(\d+)m\s+(?:\S+%\s+)?(\d+)Mi`)
	for _, subject := range [][]string{{"pod", "load"}, {"node", node.Name}} {
		var line string
		t.Cleanup(func() {
			t.Logf("kubectl top %s, under a load of %dm and %dMi: %s", subject[0], loadMilliCPU, loadMebibytes, line)
		})
		cluster.Eventually(t, "kubectl top "+subject[0]+" is within 10% of the load", func() bool {
			line, _ = c.Try(nil, "kubectl", "top", subject[0], subject[1], "--no-headers")
			match := figures.FindStringSubmatch(line)
			return match != nil && near(match[1], loadMilliCPU) && near(match[2], loadMebibytes)
		})
	}
}

func near(text string, want float64) bool {
	var got float64
	_, err := fmt.Sscan(text, &got)
	return err == nil && math.Abs(got-want) <= want/10
}

func testPrometheus(t *testing.T, c *cluster.Cluster, node *cluster.Node) {
	config := []byte("global: {scrape_interval: 2s}\nscrape_configs:\n")
	for _, route := range routes {
		config = fmt.Appendf(config, "- {job_name: %[1]s, metrics_path: %[1]s, scheme: https, static_configs: [{targets: ['%[2]s:10250']}], tls_config:"+
			" {cert_file: %[3]s.crt, key_file: %[3]s.key, insecure_skip_verify: true}}\n", route, node.IP, pki+"apiserver-kubelet-client")
	}
	cluster.Must(t, os.WriteFile(c.Path("/run/prometheus.yaml"), config, 0o644))
	daemon(t, c, "prometheus", "--config.file", "/run/prometheus.yaml", "--storage.tsdb.path", "/run/prometheus", "--web.listen-address", "127.0.0.1:9090")
	finds := func(query string) bool {
		reply, err := c.HTTP().Get("http://127.0.0.1:9090/api/v1/query?query=" + url.QueryEscape(query))
		if err != nil {
			return false
		}
		defer reply.Body.Close()
		var answer struct {
			Data struct{ Result []json.RawMessage }
		}
		return json.NewDecoder(reply.Body).Decode(&answer) == nil && len(answer.Data.Result) > 0
	}
	cluster.Eventually(t, "every route is up", func() bool { return finds(fmt.Sprint("sum(up) == ", len(routes))) })
	// What kube-prometheus' rules and dashboards ask for, of a node without claims.
	queries := []string{
		`container_network_receive_bytes_total{pod="load",interface="eth0"}`, `container_network_transmit_packets_dropped_total{pod="load"}`,
	}
	for name := range strings.FieldsSeq(`cpu_usage_seconds_total cpu_cfs_periods_total cpu_cfs_throttled_periods_total
		memory_working_set_bytes memory_rss memory_cache memory_swap`) {
		queries = append(queries, "container_"+name+`{job="/metrics/cadvisor",image!="",name!="",namespace="default",pod="load",container="main"}`)
	}
	queries = slices.AppendSeq(queries, strings.FieldsSeq(`kubelet_node_name{node="node2"} kubelet_running_pods==1 kubelet_running_containers
		kubelet_runtime_operations_total kubelet_runtime_operations_duration_seconds_bucket kubelet_pod_start_duration_seconds_count>0
		kubelet_pod_worker_duration_seconds_bucket kubelet_cgroup_manager_duration_seconds_bucket volume_manager_total_volumes
		kubelet_certificate_manager_client_expiration_renew_errors kubelet_server_expiration_renew_errors storage_operation_duration_seconds_count
		rest_client_requests_total rest_client_request_duration_seconds_bucket process_resident_memory_bytes process_cpu_seconds_total go_goroutines
		prober_probe_total{pod="load",probe_type="Readiness",result="successful"} kubernetes_healthcheck==1`))
	for _, query := range queries {
		if !finds(query) {
			t.Errorf("nothing matches %s", query)
		}
	}
	if finds("scrape_samples_scraped == 0") || strings.Contains(c.Log("prometheus"), "Error on ingesting") {
		t.Errorf("Prometheus dropped samples:\n%s", c.Log("prometheus"))
	}
}

// upstreamNames are counters that the upstream kubelet named without the usual suffix.
var upstreamNames = regexp.MustCompile(`^(kubelet_evictions|kubelet_preemptions|kubelet_\w+_expiration_renew_errors) counter metrics should have "_total" suffix`)

func testPromtool(t *testing.T, c *cluster.Cluster, node *cluster.Node) {
	for _, route := range routes {
		page := c.Kubectl(t, "get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy"+route)
		cmd := c.Command(t.Context(), "promtool", "check", "metrics")
		cmd.Stdin = strings.NewReader(page + "\n")
		findings, err := cmd.CombinedOutput()
		if err != nil && len(findings) == 0 {
			t.Fatal(err)
		}
		for finding := range strings.Lines(string(findings)) {
			if !upstreamNames.MatchString(finding) {
				t.Errorf("%s: %s", route, finding)
			}
		}
	}
}
