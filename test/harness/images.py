#!/usr/bin/env python3
"""Stand-ins for the Kubernetes test images, and a read-only registry that serves them.

  images.py build DIR [AGNHOST PLUGIN]   write blobs and tags under DIR, from this machine's programs
  images.py serve PORT DIR...            serve them on 127.0.0.1:PORT; an earlier DIR hides a later one
"""
import gzip, hashlib, http.server, io, json, os, platform, random, re, shutil, subprocess, sys, tarfile, tempfile

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
ARCH = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PAUSE_C = """#include <signal.h>
#include <unistd.h>
static void quit(int s) { _exit(0); }
int main(void) { signal(SIGTERM, quit); signal(SIGINT, quit); signal(SIGCHLD, SIG_IGN); for (;;) pause(); }"""
EUID_C = """#include <stdio.h>
#include <unistd.h>
int main(void) { printf("Effective uid: %d\\n", geteuid()); }"""
NGINX_SH = b"""#!/bin/sh
trap exit TERM
echo $$ >/var/run/nginx.pid
httpd -f -h /usr/share/nginx/html &
wait
"""
NMETER_C = """#include <stdio.h>
#include <time.h>
int main(void) {
  struct timespec now; char text[9];
  clock_gettime(CLOCK_REALTIME, &now); strftime(text, sizeof text, "%T", gmtime(&now.tv_sec));
  printf("%s.%03ld\\n", text, now.tv_nsec / 1000000);
}"""


def output(*argv, **kw):
    return subprocess.run(argv, check=True, capture_output=True, **kw).stdout


def compile_c(source):
    with tempfile.TemporaryDirectory() as d:
        output("gcc", "-static", "-Os", "-s", "-x", "c", "-o", d + "/a", "-", input=source.encode())
        return open(d + "/a", "rb").read()


def programs(*names):
    """The named programs under /usr/bin, with the shared libraries that they load."""
    files = {}
    for name in names:
        path = shutil.which(name)
        files["usr/bin/" + name] = (0o755, open(path, "rb").read())
        for lib in re.findall(r"(/\S+) \(0x", output("ldd", path).decode()):
            files[lib[1:]] = (0o755, open(lib, "rb").read())
    return files


def blob(store, data):
    digest = "sha256:" + hashlib.sha256(data).hexdigest()
    with tempfile.NamedTemporaryFile(dir=store, delete=False) as file:  # a registry may be serving the old copy
        file.write(data)
    os.chmod(file.name, 0o644)
    os.replace(file.name, f"{store}/blobs/{digest}")
    return {"digest": digest, "size": len(data)}


def layer(store, files):
    """files maps a path to (mode, bytes), to (mode, None) for a folder, or to a link's target."""
    raw = io.BytesIO()
    with tarfile.open(fileobj=raw, mode="w") as tar:
        for path, what in sorted(files.items()):
            info, body = tarfile.TarInfo(path), None
            if isinstance(what, str):
                info.type, info.linkname = tarfile.SYMTYPE, what
            elif what[1] is None:
                info.type, info.mode = tarfile.DIRTYPE, what[0]
            else:
                info.mode, info.size, body = what[0], len(what[1]), io.BytesIO(what[1])
            tar.addfile(info, body)
    packed = blob(store, gzip.compress(raw.getvalue(), 1, mtime=0))
    packed["mediaType"] = "application/vnd.oci.image.layer.v1.tar+gzip"
    return packed, "sha256:" + hashlib.sha256(raw.getvalue()).hexdigest()


def registry_files(store, digest):
    """One image, as pause:testing, in the layout that agnhost's private registry serves."""
    def read(d):
        return open(f"{store}/blobs/{d}", "rb").read()

    def path(kind, d):
        return f"var/registry/pause/{kind}/sha256/{d[7:9]}/{d[7:]}/data"

    manifest = json.loads(read(digest))
    index = blob(store, json.dumps({
        "schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json",
        "manifests": [{"mediaType": MANIFEST, "digest": digest, "size": len(read(digest)),
                       "platform": {"architecture": ARCH, "os": "linux"}}]}).encode())["digest"]
    files = {path("manifests", d): (0o644, read(d)) for d in (index, digest)}
    files |= {path("blobs", b["digest"]): (0o644, read(b["digest"])) for b in [manifest["config"], *manifest["layers"]]}
    return files | {"var/registry/pause/manifests/testing": (0o644, index.encode())}


def build(store, agnhost_path="/bin/busybox", plugin_path=None):
    """Without agnhost, the images that hold it can be pulled but not run."""
    os.makedirs(store + "/blobs", exist_ok=True)
    tags = {}

    def image(names, layers, **config):
        for name in names.split():
            conf = blob(store, json.dumps({
                "architecture": ARCH, "os": "linux",
                "config": {"Env": [PATH], "Labels": {"stand-in-for": name}, **config},
                "rootfs": {"type": "layers", "diff_ids": [diff for _, diff in layers]}}).encode())
            conf["mediaType"] = "application/vnd.oci.image.config.v1+json"
            tags[name] = blob(store, json.dumps({
                "schemaVersion": 2, "mediaType": MANIFEST, "config": conf,
                "layers": [packed for packed, _ in layers]}).encode())["digest"]

    def text(s):
        return 0o644, s.encode()

    image("pause:3.10.2 pause:3.10.1 pause:3.6", [layer(store, {"pause": (0o755, compile_c(PAUSE_C))})],
          Entrypoint=["/pause"], User="65535:65535")
    applets = output("busybox", "--list").decode().split()
    base = layer(store, {
        **{"bin/" + a: "busybox" for a in applets},
        "bin/busybox": (0o755, open(shutil.which("busybox"), "rb").read()),
        "tmp": (0o1777, None), "root": (0o700, None), "var/run": (0o755, None), "home": (0o755, None),
        "etc/passwd": text("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"),
        "etc/group": text("root:x:0:\nnogroup:x:65534:\n")})
    for name in "bulky/init:1", "bulky/sidecar:1", "bulky/app:1":  # for the benchmark: 30 MB that do not compress
        image(name, [base, layer(store, {"bulk": (0o644, random.Random(name).randbytes(30_000_000))})])
    # Busybox's own nsenter would run busybox's shell on the host, and that its own losetup.
    tools = layer(store, {**programs("bash", "curl", "dig", "nc", "getent", "ip", "socat", "ipcmk", "ipcs", "nsenter"),
                          "bin/bash": "/usr/bin/bash", "bin/sh": "/usr/bin/bash"})
    with tempfile.TemporaryDirectory() as d:
        output("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost",
               "-days", "3650", "-keyout", d + "/key", "-out", d + "/crt")
        agnhost = layer(store, {
            **registry_files(store, tags["pause:3.10.2"]),
            "agnhost": (0o755, open(agnhost_path, "rb").read()), "agnhost-2": "agnhost", "uploads": (0o755, None),
            "localhost.crt": text(open(d + "/crt").read()), "localhost.key": text(open(d + "/key").read()),
            "etc/passwd": text("root:x:0:0::/root:/bin/sh\nuser-defined-in-image:x:1000:1000::/:/bin/sh\n"),
            "etc/group": text("root:x:0:\nuser-defined-in-image:x:1000:\n"
                              "group-defined-in-image:x:50000:user-defined-in-image\n")})
    web = layer(store, {"usr/share/nginx/html/index.html": text("<h1>Welcome to nginx!</h1>\n"), "usr/sbin/nginx": (0o755, NGINX_SH)})

    e2e = "e2e-test-images/"
    # The node tests read the time from `nmeter -d0 %3t`, which Debian's busybox lacks.
    clock = layer(store, {"bin/nmeter": (0o755, compile_c(NMETER_C))})
    image("library/busybox:latest", [base], Cmd=["sh"])
    image(f"{e2e}busybox:1.37.0-2 {e2e}busybox:1.36.1-1", [base, clock], Cmd=["sh"])
    image(f"{e2e}agnhost:2.66.1 {e2e}agnhost:2.55", [base, tools, agnhost, clock], Entrypoint=["/agnhost"], Cmd=["pause"])
    image(f"{e2e}glibc-dns-testing:2.1.1 {e2e}ipc-utils:1.4", [base, tools], Cmd=["sh"])
    image(f"{e2e}nginx:1.27.0-2 {e2e}nginx:1.28.0-2", [base, tools, web], Cmd=["nginx"])
    for pet in "kitten", "nautilus":
        page = layer(store, {"data.json": text(json.dumps({"image": pet + ".jpg"})),
                             "etc/os-release": text('NAME="Stand-in for Alpine Linux"\n')})
        image(f"{e2e}{pet}:1.8", [base, tools, agnhost, page], Entrypoint=["/agnhost"], Cmd=["test-webserver"])
    image(f"{e2e}nonroot:1.5", [base], User="1234", Cmd=["sh"])
    image(f"{e2e}nonewprivs:1.4", [base, layer(store, {"usr/local/bin/nnp": (0o4755, compile_c(EUID_C))})],
          Cmd=["/usr/local/bin/nnp"])
    image(f"{e2e}perl:5.26", [base, layer(store, programs("perl"))], Cmd=["sh"])
    # The node tests of image collection pull all that the suite knows, and then count on the inodes that those take.
    image(f"""{e2e}node-perf/npb-ep:1.6.0 {e2e}node-perf/npb-is:1.7.0 {e2e}node-perf/pytorch-wide-deep:1.0.0 {e2e}volume/nfs:1.6.0
              etcd:3.7.0-0 cadvisor/cadvisor:v0.47.2 node-problem-detector/node-problem-detector:v1.35.2 nfvpe/sriov-device-plugin:v3.1""",
          [layer(store, {f"ballast/{i // 100}/{i}": text("") for i in range(15000)})])
    if plugin_path:
        plugin = layer(store, {"sampledeviceplugin": (0o755, open(plugin_path, "rb").read())})
        image(f"{e2e}sample-device-plugin:1.8.0", [base, plugin], Entrypoint=["/sampledeviceplugin"])
    json.dump(tags, open(store + "/tags.json", "w"), indent=1)


def serve(port, *stores):
    class Registry(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            tags = {}
            for store in reversed(stores):
                if os.path.exists(store + "/tags.json"):
                    tags |= json.load(open(store + "/tags.json"))
            m = re.match(r"/v2/(.+)/(manifests|blobs)/([^/?]+)", self.path)
            digest = m and tags.get(f"{m[1]}:{m[3]}", m[3])
            found = [path for store in stores if os.path.isfile(path := f"{store}/blobs/{digest}")]
            if not found:
                return self.send_error(404)
            body = open(found[0], "rb").read()
            self.send_response(200)
            self.send_header("Content-Type", MANIFEST if m[2] == "manifests" else "application/octet-stream")
            self.send_header("Docker-Content-Digest", digest)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    http.server.ThreadingHTTPServer(("127.0.0.1", int(port)), Registry).serve_forever()


if __name__ == "__main__":
    {"build": build, "serve": serve}[sys.argv[1]](*sys.argv[2:])
