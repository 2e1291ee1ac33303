package standalone

import (
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	. "cleat/test/cluster"
)

// fetch is empty if the machine cannot get a page at that address.
func fetch(n *Node, address string) string {
	reply, err := n.HTTP().Get("http://" + address)
	if err != nil {
		return ""
	}
	defer reply.Body.Close()
	page, _ := io.ReadAll(reply.Body)
	return string(page)
}

// awaitShop returns the address at which the example is open.
func (r *run) awaitShop() (address string) {
	r.t.Helper()
	r.await("customer-0/visit | Welcome to the shop.")
	r.await("customer-0/visit | 12 anchors, delivered to stock-0")
	r.await("customer-0: Succeeded")
	address = regexp.MustCompile(`Service web at (\S+)`).FindStringSubmatch(r.output())[1]
	if page := fetch(r.n, address); page != "Welcome to the shop.\n" {
		r.t.Fatalf("the machine got the page %q", page)
	}
	return address
}

func TestShop(t *testing.T) {
	n := StartNode(t, Options{NoAgent: true})
	before := machine(t, n)
	example, err := os.ReadFile(filepath.Join(Repository(), "examples/shop.yaml"))
	Must(t, err)
	shop, text := file(t, "the $hop \xe9.yaml", example), string(example)
	edit := func(from, to string) {
		t.Helper()
		if !strings.Contains(text, from) {
			t.Fatalf("the example has no %q", from)
		}
		text = strings.Replace(text, from, to, 1)
		Must(t, os.WriteFile(shop, []byte(text), 0o644))
	}
	cleat := func(args ...string) string {
		out, _ := n.Try(nil, append([]string{"sh", "-c", `"$@" 2>&1; true`, "-", Cleat()}, args...)...)
		return out
	}
	r := start(t, n, false, "-p", "8080:80", "-p", "9090:stock:9000", shop)
	address := r.awaitShop()
	stock := func(password string) string { return fetch(n, "clerk:"+password+"@127.0.0.1:9090") }

	for command, want := range map[string]string{
		"pods": "web-1", "explain stock-0": "Pod default/stock-0", "logs customer-0": "12 anchors", "exec web-0 -- env": "WEB_SERVICE_PORT=80",
	} {
		if out := cleat(strings.Fields(command)...); !strings.Contains(out, want) {
			t.Errorf("cleat %s printed:\n%s", command, out)
		}
	}

	edit("Welcome to the shop.", "Closing down sale.")
	Eventually(t, "the new page is served", func() bool { return fetch(n, address) == "Closing down sale.\n" })

	edit("replicas: 2", "replicas: two")
	r.await("The edit is not applied, and the pods run on: " + filepath.Dir(shop) + `/the $hop \xe9.yaml: document 2: Deployment web: spec.replicas`)
	if fetch(n, address) == "" || strings.Contains(r.output(), "stopping") {
		t.Error("a pod has stopped")
	}
	if out := cleat("pods"); !strings.Contains(out, "spec.replicas") {
		t.Errorf("cleat pods does not tell of the refusal:\n%s", out)
	}
	edit("replicas: two", "replicas: 3")
	r.await("web-2: ready")
	if out := cleat("pods"); strings.Contains(out, "spec.replicas") {
		t.Errorf("cleat pods still tells of the refusal:\n%s", out)
	}

	// A new pod reads the new Secret, and finds its claim as the old one left it.
	edit("password: open-sesame", "password: swordfish")
	edit("12 anchors", "3 ropes")
	Eventually(t, "both deliveries are in stock", func() bool {
		return stock("swordfish") == "12 anchors, delivered to stock-0\n3 ropes, delivered to stock-0\n"
	})
	if page := stock("open-sesame"); strings.Contains(page, "anchors") {
		t.Error("the old password still works")
	}

	// The Service follows its selector, inside the node and outside.
	edit("  selector: {app: web}", "  selector: {app: none}")
	Eventually(t, "the Service leads nowhere", func() bool {
		return fetch(n, address) == "" && strings.Contains(cleat("exec", "stock-0", "--", "wget", "-qO-", "web"), "refused")
	})

	other := start(t, n, false, manifest(t, "other", "echo up; "+Idle))
	other.await("| up")
	_, roots, _ := strings.Cut(cleat("pods"), "choose with one of:")
	if words := strings.Fields(roots); len(words) < 4 || !strings.Contains(cleat("pods", words[0], words[1])+cleat("pods", words[2], words[3]), "other") {
		t.Errorf("with two runs, cleat pods offers %q", roots)
	}
	other.interrupt()
	other.expect(0)

	r.interrupt()
	r.expect(0, "stock-0/keeper: stopping: the pod's manifest was changed", "Interrupted", "web-0/server: stopping: the run was interrupted")
	for _, once := range []string{"web-0/server: started", "web-1/server: started", "customer-0/visit: started"} {
		if count := strings.Count(r.output(), once); count != 1 {
			t.Errorf("it printed %q %d times", once, count)
		}
	}
	if strings.Contains(r.output(), "sesame") || strings.Contains(r.output(), "swordfish") {
		t.Error("it printed a Secret")
	}
	unchanged(t, n, before)
}
