"""The nodes on which ./nodesuite runs tests: a box, a cell, or a virtual machine in a box."""
import itertools, os, shlex, shutil, subprocess, threading, time

here = os.path.dirname(os.path.realpath(__file__))
root = os.environ.setdefault("CLEAT_CACHE", "/var/cache/cleat")
stopping = threading.Event()

AGENT_CONFIG = """
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupRoot: /
failSwapOn: false
clusterDomain: cluster.local
volumeStatsAggPeriod: 10s
fileCheckFrequency: 10s
serializeImagePulls: false
"""
COMMON_FLAGS = [
    "--node-name=node1", "--bearer-token=box", "--dns-domain=cluster.local", "--prepull-images=false",
    "--kubelet-config-file=base.yaml", "--system-spec-file=system.yaml", "--dump-logs-on-failure=false", "--ginkgo.no-color",
    "--ginkgo.silence-skips"]
CRI_PROXY = "--cri-proxy-enabled"
IMAGES = "registry.k8s.io/e2e-test-images/"
PRELOADED = ["registry.k8s.io/pause:3.10.2", IMAGES + "busybox:1.37.0-2", IMAGES + "agnhost:2.66.1"]
BUSYBOX_BY_DIGEST = IMAGES + "busybox@sha256:a9155b13325b2abef48e71de77bb8ac015412a566829f621d06bfae5c699b1b9"


def preload(hosts, names=PRELOADED):
    """A script that gives containerd its images. No registry has that digest, so its image must never be collected."""
    images = "ctr -n k8s.io images"
    return "\n".join([*(f"{images} pull --local --hosts-dir {hosts} {image} >/dev/null" for image in names),
                      f"{images} tag {PRELOADED[1]} {BUSYBOX_BY_DIGEST}",
                      f"{images} label {BUSYBOX_BY_DIGEST} io.cri-containerd.pinned=pinned"])


def read(path, start=0):
    if not os.path.exists(path):
        return ""
    with open(path, errors="replace") as file:
        file.seek(start)
        return file.read()


class Box:
    """A box with the suite's own API server and the agent, which the suite starts and restarts through ./standin."""
    numbers = itertools.count(1)
    turn = threading.Semaphore(max(1, os.cpu_count() // 2) + 1)  # an API server's start takes ten seconds of a CPU
    config = """
cgroupDriver: cgroupfs
systemCgroups: /system
failCgroupV1: false
evictionHard: {memory.available: 250Mi, nodefs.available: 100Mi}
imageGCHighThresholdPercent: 100
"""
    agent_flags = "--node-ip=192.0.2.10 --runtime-cgroups=/system"
    limits = {"MEMORY": 6 << 30}  # no test needs this much, and none may take the machine's

    @staticmethod
    def size_for(test):
        return None

    def __init__(self, agent, flags, size=None, weight=3):
        self.name = f"node-{os.getpid()}-{next(Box.numbers)}"
        self.dir = f"{root}/boxes/{self.name}"
        self.agent, self.flags, self.size, self.weight = agent, flags, size, weight
        # The proxy lives in the test's process, so that must start the agent, and the node serves one test.
        self.single_use = CRI_PROXY in flags

    def box(self, verb, *args, **kw):
        cwd = self.dir + "/suite" if verb in ("in", "start") else "/"
        env = os.environ | {"WEIGHT": str(min(100, self.weight)), "HANDLER": "test-handler", "BOX_OWNER": str(os.getpid())}
        env |= {name: str(limit) for name, limit in self.limits.items()}
        return subprocess.Popen([here + "/box", verb, self.name, *args], cwd=cwd, env=env, stdin=subprocess.DEVNULL, **kw)

    def must(self, verb, *args):
        process = self.box(verb, *args, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        output = process.communicate()[0]
        if process.returncode:
            raise RuntimeError(f"box {verb} {self.name} {' '.join(args)}: {output}")
        return output

    def write(self, path, text):
        with open(f"{self.dir}/{path}", "w") as file:
            file.write(text)

    def daemon(self, name, command):
        self.write(name + ".cmd", shlex.join(command))
        self.must("start", name)

    def suite(self, *flags):
        return ["env", "GOGC=400", "./e2e_node.test", *COMMON_FLAGS, f"--kubelet-flags=--v=2 {self.agent_flags}", *self.flags, *flags]

    def serve(self, mode, health):
        self.daemon(mode, ["env", f"TMPDIR={self.dir}/suite", *self.suite(f"--run-{mode}-mode")])
        self.must("in", "curl", "-fsSk", "--oauth2-bearer", "box", "--retry", "120", "--retry-delay", "1", "--retry-all-errors", health)

    def __enter__(self):
        try:
            if not stopping.is_set():
                self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.must("down")

    def create(self):
        self.must("create")
        os.mkdir(self.dir + "/suite")
        os.symlink(root + "/bin/e2e_node.test", self.dir + "/suite/e2e_node.test")
        os.symlink(self.agent, self.dir + "/suite/kubelet")  # the suite looks beside itself
        self.write("suite/base.yaml", AGENT_CONFIG + self.config)
        self.write("suite/system.yaml", "os: Linux")

    def start(self):
        with Box.turn:
            if stopping.is_set():
                return
            self.create()
            for program in "sudo", "systemctl", "systemd-run":
                os.symlink(here + "/standin", f"{self.dir}/bin/{program}")
            self.write("agent.log", "")
            # A user namespace may mount /proc only if its node has one with nothing mounted over it.
            self.must("in", "sh", "-c", "mkdir /run/proc && mount -t proc proc /run/proc")
            self.must("in", "sh", "-ec", preload(self.dir + "/certs.d"))
            if not self.single_use:
                self.serve("services", "https://127.0.0.1:6443/readyz")
                self.serve("kubelet", "http://127.0.0.1:10248/healthz")

    def until_stopped(self, command, log):
        """A command that is cut short ends with its box."""
        with open(log, "w") as file:
            process = self.box("in", *command, stdout=file, stderr=file)
        while process.poll() is None and not stopping.wait(0.2):
            pass

    def test(self, flags):
        """Runs the suite with these flags. Returns Ginkgo's report, the tests' log and the agent's."""
        logged, stem = os.path.getsize(self.dir + "/agent.log"), f"{self.dir}/suite/{threading.get_ident()}"
        command = self.suite(*flags, f"--start-services={self.single_use}", f"--ginkgo.json-report={stem}.json")
        self.until_stopped(["env", f"TMPDIR={self.dir}/suite", *command], stem + ".log")
        report = read(stem + ".json")
        if report:
            os.remove(stem + ".json")
        return report, read(stem + ".log"), read(self.dir + "/agent.log", logged)


class Cell(Box):
    """A box with its own disk and process IDs, for tests that use them up. The disk is in memory."""
    config = Box.config + "evictionPressureTransitionPeriod: 30s\n"
    limits = {"MEMORY": 8 << 30, "DISK": 6 << 30, "PIDS": 11000}


class Machine(Box):
    """The machine of ../vm, with systemd and cgroup v2. The API server stays in its box, where nothing is emulated."""
    config = """
cgroupDriver: systemd
resolvConf: ""
evictionPressureTransitionPeriod: 30s
evictionHard: {memory.available: 250Mi, nodefs.available: 10%, nodefs.inodesFree: 5%}
evictionMinimumReclaim: {nodefs.available: 5%, nodefs.inodesFree: 5%}
"""
    address = "10.0.2.15"
    agent_flags = f"--node-ip={address} --runtime-cgroups=/system.slice/containerd.service"
    HOST = "--host=https://10.0.2.2:6443"

    @staticmethod
    def size_for(test):
        """Memory and CPUs. A page of 1 GiB is found only in a large machine, and emulation does best with one CPU."""
        return "8G" if "HugePages" in test else "3G", "2" if "CPU Manager" in test or "Memory Manager" in test else "1"

    def shell(self, script):
        """A command for the box, which runs the script as the machine's root and ends as that does."""
        script = f"cd /suite; PATH=/payload/bin:$PATH; ( set -e; {script} ) </dev/null 2>&1 && echo '[passed]'; exit"
        return ["bash", "-c", """exec 3<>/dev/tcp/127.0.0.1/2323 && echo "$0" >&3 &&
            awk '$0 == "[passed]" { passed = 1; next } { print; fflush() } END { exit !passed }' <&3""", script]

    def start(self):
        with Box.turn:
            self.create()
            self.must("stop", "containerd")
            # The API server reaches the machine under its own address. QEMU passes on only a source that is loopback.
            self.must("in", "ip", "route", "add", "local", self.address, "dev", "lo", "src", "127.0.0.1")
            payload = shutil.copytree(here + "/../vm/payload", self.dir + "/payload")
            os.mkdir(payload + "/bin")
            for program in "containerd", "containerd-shim-runc-v2", "ctr":
                shutil.copy(f"{root}/bin/{program}", payload + "/bin")
            if os.environ.get("RUNTIME") == "crun":
                os.symlink("/usr/local/bin/crun", payload + "/bin/runc")  # the machine's own, which can use systemd
            shutil.copy(here + "/standin", payload + "/bin/sudo")
            shutil.copytree(self.dir + "/suite", payload + "/suite")
            self.daemon("machine", [here + "/../vm/boot", root + "/vm", payload, self.address, *self.size])
            self.serve("services", "https://127.0.0.1:6443/readyz")
        self.wait_for("systemctl is-active -q multi-user.target")
        if stopping.is_set():
            return
        self.must("in", *self.shell(f"""
            bash /payload/install systemd 1G
            mkdir /suite && cd /suite && cp /payload/suite/{{kubelet,*.yaml}} . && touch e2e_node.test /kubelet.log
            mount --bind /payload/suite/e2e_node.test e2e_node.test
            {preload("/etc/containerd/certs.d", PRELOADED[:2])}
            systemd-run --quiet --same-dir --unit=suite -E PATH {shlex.join(self.suite(self.HOST, '--run-kubelet-mode'))}"""))
        self.wait_for("busybox wget -qO /dev/null http://127.0.0.1:10248/healthz")

    def wait_for(self, script):
        deadline = time.monotonic() + 600
        while not stopping.wait(3):
            try:
                return self.must("in", "timeout", "20", *self.shell(script))
            except RuntimeError as error:
                if time.monotonic() > deadline:
                    raise RuntimeError(f"{error}\n{read(self.dir + '/machine.log')}") from None

    def test(self, flags):
        def fetch(path):
            self.until_stopped(self.shell(f"cat {path}"), self.dir + "/fetched")
            return read(self.dir + "/fetched")

        command = self.suite(*flags, self.HOST, "--start-services=false", "--ginkgo.json-report=/run/report.json")
        self.until_stopped(self.shell(f": >/kubelet.log; : >/run/report.json; {shlex.join(command)}"), self.dir + "/test.log")
        return fetch("/run/report.json"), read(self.dir + "/test.log"), fetch("/kubelet.log")
