package workload

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/yamlfile"
	"cleat/internal/pod/podspec"
)

func try(documents ...string) (*Set, error) {
	parsed, err := yamlfile.Read("app.yaml", strings.NewReader(strings.Join(documents, "\n---\n")))
	if err != nil {
		return nil, err
	}
	return Build([]File{{"app.yaml", parsed}}, Options{NodeName: "local", ClaimsDir: "/claims"})
}

func build(t *testing.T, documents ...string) *Set {
	t.Helper()
	set, err := try(documents...)
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func object(kind, name, rest string) string {
	return fmt.Sprintf("{apiVersion: %s, kind: %s, metadata: {name: %s}, %s}", kinds[kind].apiVersion, kind, name, rest)
}

// controller takes more of its own spec, of its pods' and of their container. Each that is not empty ends in a comma.
func controller(kind, name, spec, pod, container string) string {
	return object(kind, name, fmt.Sprintf("spec: {%s template: {spec: {%s containers: [{%s name: c, image: 'i:1'}]}}}", spec, pod, container))
}

func service(name, spec string) string {
	return object("Service", name, "spec: {selector: {a: b}, "+spec+"}")
}

func names(pods []*v1.Pod) string {
	var all []string
	for _, pod := range pods {
		all = append(all, Label(pod.Namespace, pod.Name))
	}
	return strings.Join(all, " ")
}

const never = "restartPolicy: Never,"

func TestEachKindGivesItsReplicas(t *testing.T) {
	pod := "spec: {containers: [{name: c, image: i}]}"
	for _, test := range [][]string{
		{"a-0", controller("Deployment", "a", "", "", "")},
		{"a-0 a-1", controller("ReplicaSet", "a", "replicas: 2,", "", "")},
		{"a-0 a-1", controller("ReplicationController", "a", "replicas: 2, selector: {a: b},", "", "")},
		{"", controller("Deployment", "a", "replicas: 0,", "", "")},
		{"a-3 a-4", controller("StatefulSet", "a", "replicas: 2, ordinals: {start: 3},", "", "")},
		{"ops/a-0", controller("DaemonSet", "a, namespace: ops", "", "", "")},
		{"a-0 a-1 a-2", controller("Job", "a", "completions: 3, parallelism: 5,", never, "")},
		{"a-0 a-1", controller("Job", "a", "parallelism: 2,", never, "")},
		{"", controller("Job", "a", "suspend: true,", never, "")},
		{"a-0", controller("Job", "'', generateName: a-", "", never, "")},
		{"a-0 a-deployment-0", controller("Deployment", "a", "", "", ""), controller("StatefulSet", "a", "", "", "")},
		{"a", "{apiVersion: v1, kind: PodList, items: [{metadata: {name: a}, " + pod + "}]}"},
		{"a b-0", "{apiVersion: v1, kind: List, items: [" + object("Pod", "a", pod) + ", " + controller("DaemonSet", "b", "", "", "") + "]}"},
	} {
		if got := names(build(t, test[1:]...).Pods); got != test[0] {
			t.Errorf("%s\ngave %q, want %q", test[1:], got, test[0])
		}
	}
}

// A field that these lacked would have a sound manifest refused.
func TestSpecsHaveEveryFieldOfTheAPIs(t *testing.T) {
	tags := func(of any) (tags []string) {
		for _, field := range reflect.VisibleFields(reflect.TypeOf(of)) {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			tags = append(tags, name)
		}
		return slices.DeleteFunc(slices.Sorted(slices.Values(tags)), func(name string) bool { return name == "" })
	}
	for _, pair := range [][2]any{
		{replicaSetSpec{}, appsv1.ReplicaSetSpec{}}, {replicaSetSpec{}, v1.ReplicationControllerSpec{}}, {deploymentSpec{}, appsv1.DeploymentSpec{}},
		{statefulSetSpec{}, appsv1.StatefulSetSpec{}}, {daemonSetSpec{}, appsv1.DaemonSetSpec{}}, {jobSpec{}, batchv1.JobSpec{}},
	} {
		if ours, theirs := tags(pair[0]), tags(pair[1]); !slices.Equal(ours, theirs) {
			t.Errorf("%T has %q, and we have %q", pair[1], theirs, ours)
		}
	}
}

func TestOnlyAChangedPodIsANewOne(t *testing.T) {
	before := build(t, controller("Deployment", "a", "replicas: 2,", "", ""), controller("Job", "b", "", never, "")).Pods
	after := build(t, controller("Deployment", "a", "replicas: 3,", "dnsPolicy: ClusterFirst,", ""), controller("Job", "b", "", never, "args: [x],")).Pods
	if before[0].UID != after[0].UID || before[1].UID != after[1].UID || before[0].UID == before[1].UID || before[2].UID == after[3].UID {
		t.Error("the UIDs do not follow the pods' meaning")
	}
	if !podspec.IsStatic(after[0]) {
		t.Error("the pod would wait for an API server")
	}
}

func TestPodsKnowWhichTheyAre(t *testing.T) {
	pods := build(t,
		controller("StatefulSet", "db", "replicas: 2, serviceName: all, volumeClaimTemplates: [{metadata: {name: data}}],",
			"volumes: [{name: data, emptyDir: {}}],", "volumeMounts: [{name: data, mountPath: /d}],"),
		controller("Job", "work", "completions: 2, completionMode: Indexed, activeDeadlineSeconds: 9,", never, ""),
	).Pods
	db, work := pods[1], pods[3]
	got := fmt.Sprintln(db.Spec.Hostname, db.Spec.Subdomain, db.Labels["statefulset.kubernetes.io/pod-name"], len(db.Spec.Volumes), db.Spec.Volumes[0].HostPath.Path,
		work.Spec.Hostname, work.Labels["job-name"], work.Spec.Containers[0].Env[0].Name, work.Spec.Containers[0].Env[0].Value, *work.Spec.ActiveDeadlineSeconds)
	if want := "db-1 all db-1 1 /claims/default/data-db-1 work-1 work JOB_COMPLETION_INDEX 1 9\n"; got != want {
		t.Errorf("got  %swant %s", got, want)
	}
}

func TestPodsShareAClaimAndOneMayOnlyRead(t *testing.T) {
	mount := "volumeMounts: [{name: v, mountPath: /v}],"
	set := build(t,
		controller("Deployment", "writer", "", "volumes: [{name: v, persistentVolumeClaim: {claimName: c}}],", mount),
		controller("Deployment", "reader", "", "volumes: [{name: v, persistentVolumeClaim: {claimName: c, readOnly: true}}],", mount),
		object("PersistentVolumeClaim", "c", "spec: {}"))
	for i, pod := range set.Pods {
		if path := pod.Spec.Volumes[0].HostPath.Path; path != set.Folders[0] || pod.Spec.Containers[0].VolumeMounts[0].ReadOnly != (i == 1) {
			t.Errorf("%s has %s as %+v", pod.Name, path, pod.Spec.Containers[0].VolumeMounts)
		}
	}
	if len(set.Notes) > 0 {
		t.Error(set.Notes)
	}
}

func TestWhatIsNotHonouredIsNamed(t *testing.T) {
	set := build(t,
		"{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: in}}",
		"{apiVersion: serving.knative.dev/v1, kind: Service, metadata: {name: fn}, spec: {template: 7}}",
		"{apiVersion: example.com/v1, kind: AllowList, metadata: 7}",
		controller("Deployment", "a", "strategy: {type: Recreate}, minReadySeconds: 0,",
			"serviceAccountName: s, nodeSelector: {disk: ssd, kubernetes.io/os: linux}, volumes: [{name: v, persistentVolumeClaim: {claimName: c}}],", ""),
		controller("Job", "j", "completions: 2, backoffLimit: 0,", never, ""),
		service("np", "type: NodePort, ports: [{port: 80}]"),
		object("Service", "ext", "spec: {type: ExternalName, externalName: example.com}"))
	want := []string{
		string(skipped) + ": AllowList, Ingress in, Service fn.",
		string(noController) + ": Deployment a (strategy), Job j (parallelism).",
		string(noScheduler) + ": Deployment a (nodeSelector).",
		string(noToken) + ": Deployment a.",
		string(undefinedClaim) + ": PersistentVolumeClaim c.",
		string(onlyClusterIP) + ": Service np (type NodePort).",
		string(unserved) + ": Service ext.",
	}
	if !slices.Equal(set.Notes, want) {
		t.Errorf("got\n%s", strings.Join(set.Notes, "\n"))
	}
	if selector := set.Pods[0].Spec.NodeSelector; len(selector) != 1 || selector[v1.LabelOSStable] == "" {
		t.Errorf("the selector is %v", selector)
	}
}

func TestFaultsNameTheFileTheObjectAndTheField(t *testing.T) {
	volume := func(source string) string {
		return controller("Deployment", "a", "", "volumes: [{name: v, "+source+"}],", "")
	}
	for _, test := range [][]string{
		{"needs both apiVersion and kind", "{replicaCount: 1}"},
		{"kind: must be Deployment", "{apiVersion: apps/v1, kind: deployment, metadata: {name: a}}"},
		{"must be apps/v1", "{apiVersion: extensions/v1beta1, kind: Deployment, metadata: {name: a}}"},
		{`Deployment a: unknown field "spec.replica"`, controller("Deployment", "a", "replica: 2,", "", "")},
		{`unknown field "spec.template.spec.containers[0].port"`, controller("Deployment", "a", "", "", "port: 2,")},
		{"spec.replicas: must not be negative", controller("Deployment", "a", "replicas: -1,", "", "")},
		{"limit of 1000 pods", controller("Deployment", "a", "replicas: 2000000000,", "", "")},
		{"limit of 32 MiB", controller("Deployment", "a", "replicas: 900,", "", "args: ["+strings.Repeat("x", 50000)+"],")},
		{"must be Never or OnFailure", controller("Job", "a", "", "", "")},
		{"must be Always", controller("Deployment", "a", "", never, "")},
		{"document 2: metadata.name: ConfigMap a is also in app.yaml: document 1", object("ConfigMap", "a", ""), object("ConfigMap", "a", "")},
		{"default/a-0 is also that of a pod of StatefulSet a", controller("StatefulSet", "a", "", "", ""), object("Pod", "a-0", "spec: {containers: [{name: c, image: i}]}")},
		{"metadata.namespace", controller("Deployment", "a, namespace: ../..", "", "", "")},
		{"claimName", volume("persistentVolumeClaim: {claimName: ../../etc}")},
		{"claimName", controller("StatefulSet", "a", "volumeClaimTemplates: [{metadata: {name: ../x}}],", "", "")},
		{"exactly one volume kind", volume("persistentVolumeClaim: {claimName: c}, hostPath: {path: /}")},
		{"spec.template: spec.volumes[0].configMap.items[0].path", volume("configMap: {name: c, items: [{key: k, path: ../x}]}")},
		{"spec.volumes[0].secret: Required", volume("secret: {}")},
		{"sources[0]: Forbidden: this needs a cluster", volume("projected: {sources: [{serviceAccountToken: {path: t}}]}")},
		{"csi: Forbidden: this needs a cluster", volume("csi: {driver: d}")},
		{"gitRepo is not supported", volume("gitRepo: {repository: r}")},
		{"volumeMode", object("PersistentVolumeClaim", "c", "spec: {volumeMode: Block}")},
		{"ConfigMap c: data: Invalid", object("ConfigMap", "c", "data: {../x: z}")},
		{"at most 1 MiB", object("Secret", "s", "stringData: {k: "+strings.Repeat("x", 1<<20+1)+"}")},
		{"Secret s: data.k", object("Secret", "s", "data: {k: 'hunter2!'}")},
		{"Secret s: stringData.k", object("Secret", "s", "stringData: {k: [hunter2]}")},
		{"spec.ports[0].port", service("s", "ports: [{port: 70000}]")},
		{"items: must be a list", "{apiVersion: v1, kind: List}"},
	} {
		_, err := try(test[1:]...)
		if err == nil || !strings.HasPrefix(err.Error(), "app.yaml: ") || !strings.Contains(err.Error(), test[0]) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.300s\n got %v\nwant %s", test[1:], err, test[0])
		}
	}
}

func TestStringDataWins(t *testing.T) {
	data := build(t, object("Secret", "s", "data: {a: b2xk, b: a2VwdA==}, stringData: {a: new}")).Secrets[0].Data
	if string(data["a"]) != "new" || string(data["b"]) != "kept" {
		t.Errorf("got %q", data)
	}
}

func TestAServiceKeepsItsAddressThroughEdits(t *testing.T) {
	addresses := Addresses{Last: netip.MustParseAddr("10.0.0.0")}
	assign := func(documents ...string) (got []string) {
		services := build(t, documents...).Services
		addresses.Assign(services)
		for _, s := range services {
			got = append(got, s.Spec.ClusterIP)
		}
		return got
	}
	const port = "ports: [{port: 80}]"
	assign(service("a", port), service("b", port))
	got := assign(service("c", "clusterIP: 10.0.0.2, "+port), service("b", port), service("d", "clusterIP: None"))
	if want := []string{"10.0.0.3", "10.0.0.2", "None"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWhatAPublishedPortMeans(t *testing.T) {
	web := controller("Deployment", "web", "replicas: 2,", "", "ports: [{containerPort: 8080}],")
	all := build(t, web, controller("Deployment", "db", "", "", ""),
		service("web", "ports: [{port: 80}, {port: 443}]"), service("admin", "ports: [{port: 443}, {port: 80, protocol: UDP}]"))
	for _, test := range []struct {
		set        *Set
		flag, want string
	}{
		{all, "1:80", "Service web"},
		{all, "127.0.0.1:1:80/tcp", "Service web"},
		{all, "1:443", "any of admin, web; name one, as in -p 1:admin:443"},
		{all, "1:default/admin:443", "Service admin"},
		{all, "1:8080", "web web-0 web-1"},
		{all, "1:web-1:8080", "web-1 web-1"},
		{all, "1:5432", "any of db, web"},
		{all, "1:db:5432", "db db-0"},
		{all, "1:admin:22", "there is no such"},
		{build(t, web), "1:3000", "web web-0 web-1"},
		{all, "80", "it must be"}, {all, "1:0", "it must be"}, {all, "70000:80", "it must be"}, {all, "1:80/udp", "only TCP"},
		{all, "0.0.0.0:1:80", "only on 127.0.0.1"},
	} {
		var target Target
		publication, err := ParsePublication(test.flag)
		if err == nil {
			target, err = test.set.Target(publication)
		}
		if got := fmt.Sprintf("%s %s %v", target.Label, names(target.Pods), err); !strings.Contains(got, test.want) {
			t.Errorf("-p %s: got %q, want %q", test.flag, got, test.want)
		}
	}
	targets, others := build(t, controller("DaemonSet", "d", "", "",
		"ports: [{containerPort: 80, hostPort: 8080}, {containerPort: 53, hostPort: 53, protocol: UDP}, {containerPort: 1}],")).HostPorts()
	if len(targets) != 1 || targets[8080].Port != 80 || !slices.Equal(others, []string{"53/UDP of d"}) {
		t.Errorf("the host ports are %v and %q", targets, others)
	}
}
