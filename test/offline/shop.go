// Package offline tests a node that loses its control plane, or its place in it. The tests in a virtual machine share its shop.
package offline

import (
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"cleat/test/cluster"
	"cleat/test/csidriver"
)

// Stock is what the shop's database serves: the file "stock" of its volume, which the test has to make.
const Stock = "apples"

// Sale is what the till writes to the mark "sale", each second, while it reaches the database by both of its names.
// The order is the content of the mark "order".
func Sale(order string) string { return order + " " + Stock + " " + Stock }

const shopServices = `
{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {selector: {app: db}, ports: [{port: 80, targetPort: sql}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: dbs}, spec: {selector: {app: db}, clusterIP: None, ports: [{port: 8080}]}}
`

// Shop has the names of its pods.
type Shop struct{ Till, Database, Monitor, Report string }

// Lasting lists those that run for good.
func (s Shop) Lasting() []string { return []string{s.Till, s.Database, s.Monitor} }

// OpenShop runs a till, which is pulled at each start; its database, on a local volume in that folder of the node's;
// a DaemonSet; and a Job, which has finished when it returns. Each start of the last two adds to a mark of their name.
func OpenShop(t *testing.T, c *cluster.Cluster, folder, tillImage string) Shop {
	t.Helper()
	c.Apply(t, shopServices)
	data := csidriver.Claim(t, c, "data", v1.PersistentVolumeSource{Local: &v1.LocalVolumeSource{Path: folder}}, func(pv *v1.PersistentVolume) {
		pv.Spec.NodeAffinity = &v1.VolumeNodeAffinity{Required: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{{
			MatchExpressions: []v1.NodeSelectorRequirement{{Key: v1.LabelHostname, Operator: v1.NodeSelectorOpIn, Values: []string{c.Name}}},
		}}}}
	})
	meta, selector, template := workload("db", "httpd -p 8080 -h /data; "+cluster.Idle, cluster.WithVolume("data", data), func(p *v1.Pod) {
		p.Spec.Containers[0].Ports = []v1.ContainerPort{{Name: "sql", ContainerPort: 8080}}
	})
	apps, create := c.Client.AppsV1(), metav1.CreateOptions{}
	_, err := apps.StatefulSets(meta.Namespace).Create(t.Context(),
		&appsv1.StatefulSet{ObjectMeta: meta, Spec: appsv1.StatefulSetSpec{ServiceName: "dbs", Selector: selector, Template: template}}, create)
	cluster.Must(t, err)

	const sell = `while sleep 1; do echo $(cat /m/order) $(wget -qO- http://db/stock) $(wget -qO- http://db-0.dbs:8080/stock) >/m/sale; done & `
	meta, selector, template = workload("till", sell+cluster.Idle, func(p *v1.Pod) {
		p.Spec.Containers[0].Image, p.Spec.Containers[0].ImagePullPolicy = tillImage, v1.PullAlways
	})
	_, err = apps.Deployments(meta.Namespace).Create(t.Context(),
		&appsv1.Deployment{ObjectMeta: meta, Spec: appsv1.DeploymentSpec{Selector: selector, Template: template}}, create)
	cluster.Must(t, err)

	meta, selector, template = workload("monitor", "echo up >>/m/monitor; "+cluster.Idle, cluster.HostNetwork)
	_, err = apps.DaemonSets(meta.Namespace).Create(t.Context(),
		&appsv1.DaemonSet{ObjectMeta: meta, Spec: appsv1.DaemonSetSpec{Selector: selector, Template: template}}, create)
	cluster.Must(t, err)

	meta, _, template = workload("report", "echo ran >>/m/report", cluster.HostNetwork, cluster.OnFailure)
	_, err = c.Client.BatchV1().Jobs(meta.Namespace).Create(t.Context(), &batchv1.Job{ObjectMeta: meta, Spec: batchv1.JobSpec{Template: template}}, create)
	cluster.Must(t, err)

	named := func(app string, settled func(*v1.Pod) bool) (name string) {
		cluster.Eventually(t, "there is a pod of "+app, func() bool {
			name = c.Kubectl(t, "get", "pods", "-l", "app="+app, "-o", "jsonpath={.items[*].metadata.name}")
			return name != ""
		})
		return c.Pods.Wait(t, name, "has settled", settled).Name
	}
	return Shop{named("till", cluster.Ready), named("db", cluster.Ready), named("monitor", cluster.Ready), named("report", cluster.Succeeded)}
}

// workload makes pods that the control plane leaves on a silent node.
func workload(app, script string, edits ...func(*v1.Pod)) (metav1.ObjectMeta, *metav1.LabelSelector, v1.PodTemplateSpec) {
	pod, labels := cluster.Pod(app, script, edits...), map[string]string{"app": app}
	pod.Spec.Tolerations = []v1.Toleration{{Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute}}
	return pod.ObjectMeta, &metav1.LabelSelector{MatchLabels: labels}, v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: pod.Spec}
}
