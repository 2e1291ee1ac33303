package routing

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"cleat/internal/pod/podview"
)

func parse[T any](t *testing.T, text string) *T {
	t.Helper()
	value := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), value); err != nil {
		t.Fatal(err)
	}
	return value
}

func service(t *testing.T, spec string) []*v1.Service {
	return []*v1.Service{parse[v1.Service](t, "{metadata: {name: db, namespace: shop}, spec: {selector: {app: db}, "+spec+"}}")}
}

// member is ready, has both families of address, and is where the cluster believes it is.
func member(t *testing.T, n int) *podview.Pod {
	pod := parse[v1.Pod](t, fmt.Sprintf(`{
		metadata: {namespace: shop, labels: {app: db}},
		spec: {hostname: db-%[1]d, subdomain: db, containers: [{ports: [{name: sql, containerPort: 500%[1]d}]}]},
		status: {podIP: 10.0.0.%[1]d, podIPs: [{ip: 10.0.0.%[1]d}, {ip: "fd00::%[1]d"}], conditions: [{type: Ready, status: "True"}]}}`, n))
	return &podview.Pod{Pod: pod, Active: true, APIUID: "uid", ReportedIP: pod.Status.PodIP}
}

func TestRoutes(t *testing.T) {
	const plain, first = "clusterIP: 10.96.0.5, ports: [{port: 80}]", "[{10.96.0.5:80 TCP [10.0.0.1:80]}]"
	for name, c := range map[string]struct {
		spec   string
		second func(*podview.Pod)
		want   string
	}{
		"a port by name":             {"clusterIP: 10.96.0.5, ports: [{port: 80, targetPort: sql}]", nil, "[{10.96.0.5:80 TCP [10.0.0.1:5001 10.0.0.2:5002]}]"},
		"a name of another protocol": {"clusterIP: 10.96.0.5, ports: [{port: 80, targetPort: sql, protocol: UDP}]", nil, "[]"},
		"two families": {
			`clusterIP: 10.96.0.5, clusterIPs: [10.96.0.5, "fd96::5"], ports: [{port: 80, targetPort: 81}], sessionAffinity: ClientIP`, nil,
			"[{10.96.0.5:80 TCP [10.0.0.1:81]} {[fd96::5]:80 TCP [[fd00::1]:81]}]",
		},
		"headless":          {"clusterIP: None, ports: [{port: 80}]", nil, "[]"},
		"not ready":         {plain, func(p *podview.Pod) { p.Pod.Status.Conditions = nil }, first},
		"ending":            {plain, func(p *podview.Pod) { p.Ending = true }, first},
		"another namespace": {plain, func(p *podview.Pod) { p.Pod.Namespace = "bank" }, first},
		"other labels":      {plain, func(p *podview.Pod) { p.Pod.Labels = nil }, first},
		"not ready, and published": {
			plain + ", publishNotReadyAddresses: true", func(p *podview.Pod) { p.Pod.Status.Conditions = nil }, "[{10.96.0.5:80 TCP [10.0.0.1:80 10.0.0.2:80]}]",
		},
	} {
		pods := []*podview.Pod{member(t, 1), member(t, 2)}
		if c.second != nil {
			c.second(pods[1])
		}
		if got := fmt.Sprint(Build(service(t, c.spec), pods, "cluster.local").Routes); got != c.want {
			t.Errorf("%s: %s, want %s", name, got, c.want)
		}
	}
	unselective := service(t, plain)
	unselective[0].Spec.Selector = nil
	if routes := Build(unselective, []*podview.Pod{member(t, 1)}, "").Routes; routes != nil {
		t.Errorf("a Service without a selector has %v", routes)
	}
}

func query(t *testing.T, name string, kind dnsmessage.Type) Query {
	message, err := (&dnsmessage.Message{Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name), Type: kind, Class: dnsmessage.ClassINET}}}).Pack()
	q, ok := ParseQuery(message)
	if err != nil || !ok {
		t.Fatal(name, err)
	}
	return q
}

func answer(t *testing.T, table Table, q Query, stream bool) string {
	packed, err := table.Answer(q, stream)
	var reply dnsmessage.Message
	if err != nil || reply.Unpack(packed) != nil {
		t.Fatal(err)
	}
	words := []string{strings.TrimPrefix(reply.RCode.String(), "RCode") + map[bool]string{true: " truncated"}[reply.Truncated]}
	for _, record := range reply.Answers {
		switch body := record.Body.(type) {
		case *dnsmessage.AResource:
			words = append(words, fmt.Sprint(body.A))
		case *dnsmessage.AAAAResource:
			words = append(words, fmt.Sprint("v6:", body.AAAA[15]))
		case *dnsmessage.SRVResource:
			words = append(words, fmt.Sprint(body.Target, ":", body.Port))
		}
	}
	return strings.Join(words, " ")
}

func TestAnswers(t *testing.T) {
	const ports, own = ", ipFamilies: [IPv4], ports: [{name: sql, port: 80, targetPort: sql}]", "db.shop.svc.cluster.local."
	pods := []*podview.Pod{member(t, 1), member(t, 2)}
	virtual, headless := Build(service(t, "clusterIP: 10.96.0.5"+ports), pods, "Cluster.Local."), Build(service(t, "clusterIP: None"+ports), pods, "cluster.local")
	pods[1].ReportedIP = "10.0.0.9"
	moved := Build(service(t, "clusterIP: None"), pods, "cluster.local")
	for _, c := range []struct {
		table   Table
		name    string
		kind    dnsmessage.Type
		want    string
		sources []Source // while the cluster's DNS works
	}{
		{virtual, "DB.shop.svc.cluster.local.", dnsmessage.TypeA, "Success [10 96 0 5]", []Source{OwnTable}},
		{virtual, own, dnsmessage.TypeAAAA, "Success", []Source{OwnTable}},
		{virtual, "_sql._tcp." + own, dnsmessage.TypeSRV, "Success " + own + ":80", []Source{OwnTable}},
		{virtual, "db.shop.shop.svc.cluster.local.", dnsmessage.TypeA, "NameError", []Source{ClusterDNS, OwnTable}},
		{virtual, "notcluster.local.", dnsmessage.TypeA, "ServerFailure", []Source{ClusterDNS, NodeResolvers, OwnTable}},
		{headless, own, dnsmessage.TypeA, "Success [10 0 0 1] [10 0 0 2]", []Source{ClusterDNS, OwnTable}},
		{headless, "db-2." + own, dnsmessage.TypeA, "Success [10 0 0 2]", []Source{ClusterDNS, OwnTable}},
		{headless, "_sql._tcp." + own, dnsmessage.TypeSRV, "Success db-1." + own + ":5001 db-2." + own + ":5002", []Source{ClusterDNS, OwnTable}},
		{moved, own, dnsmessage.TypeAAAA, "Success v6:1 v6:2", []Source{OwnTable}},
	} {
		q := query(t, c.name, c.kind)
		if got, sources := answer(t, c.table, q, false), c.table.Sources(q, true); got != c.want || fmt.Sprint(sources) != fmt.Sprint(c.sources) {
			t.Errorf("%s %v: %s from %v, want %s from %v", c.name, c.kind, got, sources, c.want, c.sources)
		}
		if c.table.Sources(q, false)[0] == ClusterDNS {
			t.Errorf("%s waits for a DNS that does not work", c.name)
		}
	}
}

func TestALongAnswerNeedsAStream(t *testing.T) {
	var pods []*podview.Pod
	for range 60 {
		pods = append(pods, member(t, 1))
	}
	table, q := Build(service(t, "clusterIP: None"), pods, "local"), query(t, "db.shop.svc.local.", dnsmessage.TypeA)
	if datagram, stream := answer(t, table, q, false), answer(t, table, q, true); datagram != "Success truncated" || strings.Count(stream, "[") != 60 {
		t.Errorf("%s, and over a stream %s", datagram, stream)
	}
}

func TestOnlyQuestionsAreAnswered(t *testing.T) {
	question, _ := Question(1, "db.")
	q, _ := ParseQuery(question)
	reply, _ := Table{}.Answer(q, false)
	for _, message := range [][]byte{nil, question[:12], question[:len(question)-1], reply} {
		if _, ok := ParseQuery(message); ok {
			t.Errorf("%x is taken for a question", message)
		}
	}
}

func TestHandover(t *testing.T) {
	all := Findings{Proxy: true, DNS: true, Endpoints: true}
	for name, c := range map[string]struct {
		found     Findings
		connected bool
		lasts     time.Duration
		want      Duties
	}{
		"all is back":                  {all, true, settling, Duties{}},
		"only just":                    {all, true, settling - time.Second, Duties{true, true}},
		"the API server is away":       {all, false, 24 * time.Hour, Duties{true, true}},
		"the endpoints are old":        {Findings{Proxy: true, DNS: true}, true, time.Minute, Duties{true, true}},
		"DNS is not back":              {Findings{Proxy: true, Endpoints: true}, true, time.Minute, Duties{Names: true}},
		"the proxy is not back":        {Findings{DNS: true, Endpoints: true}, true, time.Minute, Duties{Routes: true}},
		"the cluster never has either": {Findings{}, true, LongestHandover, Duties{}},
	} {
		var h Handover
		h.Begin()
		start := time.Unix(1e9, 0)
		h.Saw(all, true, start.Add(time.Hour)) // and then the clock is set back
		for passed := time.Duration(0); passed <= c.lasts; passed += time.Second {
			h.Saw(c.found, c.connected, start.Add(passed))
		}
		if h.Duties != c.want {
			t.Errorf("%s: %+v, want %+v", name, h.Duties, c.want)
		}
	}
}
