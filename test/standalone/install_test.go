package standalone

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	. "cleat/test/cluster"
)

// TestInstalled installs cleat in each way, and has the result run the shop with no checkout in sight.
func TestInstalled(t *testing.T) {
	if os.Getenv("CLEAT_DROPIN") == "" {
		t.Skip("it builds cleat twice, and needs the packages: make test-dropin")
	}
	sh := func(t *testing.T, script string, args ...string) string {
		t.Helper()
		out, err := exec.Command("sh", append([]string{"-ec", script, "-"}, args...)...).CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v: %s", script, err, out)
		}
		return strings.TrimSpace(string(out))
	}
	commit := sh(t, `git -C "$1" rev-parse --short=12 HEAD`, Repository())
	// Go's defaults, whatever this machine's settings are. With cgo, the program is dynamically linked.
	const clone = `git clone -q "file://$1" "$2/clone"; cd "$2/clone"; unset GOFLAGS CGO_ENABLED MAKEFLAGS; `
	for name, way := range map[string]struct{ build, install, remove string }{
		// The clone is another user's, as it is under sudo.
		"make install": {build: clone + `chown -R 4321 .; make install PREFIX="$2/usr"; rm -rf "$2/clone"`, install: `cp -r "$2/usr" /`},
		"go install": {
			build:   clone + `GOFLAGS=-buildvcs=auto GOBIN="$2/usr/bin" go install ./cmd/cleat; install -D -t "$2/usr/share/cleat/examples" examples/shop.yaml; rm -rf "$2/clone"`,
			install: `cp -r "$2/usr" /`,
		},
		"tarball": {install: `tar -C /usr -xzf "$1"/dist/*-$(dpkg --print-architecture).tar.gz`},
		"deb":     {install: `dpkg --no-triggers --install "$1"/dist/*_$(dpkg --print-architecture).deb`, remove: `dpkg --no-triggers --remove cleat`},
		"RPM":     {install: `rpm --dbpath /run/rpm --nodeps --install "$1"/dist/*.$(uname -m).rpm`, remove: `rpm --dbpath /run/rpm --erase cleat`},
	} {
		t.Run(name, func(t *testing.T) {
			scratch := t.TempDir()
			sh(t, way.build, Repository(), scratch)
			n := StartNode(t, Options{NoAgent: true})
			// What is installed stays in the box.
			n.Exec(t, "sh", "-ec", `for dir in /usr /var/lib/dpkg; do
				mkdir -p /run/upper$dir /run/work$dir
				mount -t overlay -o lowerdir=$dir,upperdir=/run/upper$dir,workdir=/run/work$dir overlay $dir
			done
			`+way.install, "-", Repository(), scratch)
			if version := n.Exec(t, "/usr/bin/cleat", "version"); !strings.Contains(version, "commit "+commit) {
				t.Errorf("it is not of commit %s, but says: %s", commit, version)
			}
			r := launch{program: "cleat"}.start(t, n, "-p", "0:80", "/usr/share/cleat/examples/shop.yaml")
			r.awaitShop()
			r.interrupt()
			r.expect(0, "Interrupted")
			if way.remove != "" {
				n.Exec(t, "sh", "-ec", way.remove+"; test ! -e /usr/bin/cleat; test ! -e /usr/share/cleat")
			}
		})
	}
}
