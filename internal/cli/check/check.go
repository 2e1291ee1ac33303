// Package check says, before cleat takes a node over, what would change. It asks the agent's own parts,
// so that the two cannot disagree, and it only ever reads.
package check

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/agent"
	"cleat/internal/base/metrics"
	"cleat/internal/config"
	"cleat/internal/hardware"
	"cleat/internal/host/cgroup"
	"cleat/internal/host/machine"
	"cleat/internal/kube"
	"cleat/internal/kube/certs"
	"cleat/internal/runtime/cri"
	"cleat/internal/runtime/image"
	"cleat/internal/server"
	"cleat/internal/staticpod"
)

// patience bounds each step, so that a dead runtime or API server is a finding and not a hang.
const patience = 20 * time.Second

// Finding is one difference, and what to do about it.
type Finding struct {
	Unsafe    bool // cleat would not start, or a pod would be disturbed, refused or lost
	What, Fix string
}

// Report is the outcome of a check.
type Report struct {
	Seen     []string // what was looked at
	Findings []Finding
}

// Safe reports whether no finding is unsafe.
func (r *Report) Safe() bool {
	return !slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Unsafe })
}

// Print writes the report for a terminal. Text from files and pods cannot forge a line or move the cursor.
func (r *Report) Print(w io.Writer) {
	line := func(label, text string) {
		fmt.Fprintf(w, "%-7s%s\n", label, strings.Map(func(c rune) rune {
			if c < ' ' || c >= 0x7f && c < 0xa0 {
				return ' '
			}
			return c
		}, text))
	}
	for _, seen := range r.Seen {
		line("ok", seen)
	}
	for _, label := range []string{"note", "UNSAFE"} {
		for _, finding := range r.Findings {
			if finding.Unsafe == (label == "UNSAFE") {
				line(label, finding.What)
				line("", "Fix: "+finding.Fix)
			}
		}
	}
}

func (r *Report) saw(format string, args ...any) {
	r.Seen = append(r.Seen, fmt.Sprintf(format, args...))
}
func (r *Report) note(what, fix string)   { r.Findings = append(r.Findings, Finding{false, what, fix}) }
func (r *Report) unsafe(what, fix string) { r.Findings = append(r.Findings, Finding{true, what, fix}) }

// stops records why the agent would not start, and reports whether there is such a reason.
func (r *Report) stops(err error, fix string) bool {
	if err != nil {
		r.unsafe("cleat would not start: "+err.Error(), fix)
	}
	return err != nil
}

// Manifests checks static pod manifests by themselves.
func Manifests(paths []string) *Report {
	r := &Report{}
	for _, path := range paths {
		pods, err := staticpod.ReadFile(path, "node")
		if err != nil {
			r.unsafe(err.Error(), "correct the file, and check it again.")
			continue
		}
		r.saw("%s: %s", path, count(len(pods), "pod"))
	}
	return r
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// survey gathers what each step has found for the next. What could not be found stays nil.
type survey struct {
	Report
	cfg     *config.Config
	machine *machine.Info
	runtime runtimeapi.RuntimeServiceClient
	images  runtimeapi.ImageServiceClient
	health  cri.Health
	running cri.Listing
	cgroups *cgroup.Preview
	client  *kube.Client
	apiPods []v1.Pod
}

// Node checks this machine, with the agent's arguments. The error is for arguments that ask for help or the version.
func Node(ctx context.Context, args []string) (*Report, error) {
	return look(ctx, args, func(s *survey) []step {
		s.checkSettings()
		return []step{s.checkRuntime, s.checkAPI, s.checkStaticPods, s.checkAPIPods, s.checkSampling, s.checkMetrics}
	})
}

type step = func(context.Context)

// look reads the configuration, and takes the steps with a connection to the runtime.
func look(ctx context.Context, args []string, steps func(*survey) []step) (*Report, error) {
	cfg, warnings, err := config.Load(args)
	if err == config.ErrHelp || err == config.ErrVersion { //nolint:errorlint // Load does not wrap them
		return nil, err
	}
	s := &survey{cfg: cfg}
	for _, warning := range warnings {
		s.note(warning, "none is needed to start; correct or remove the setting to silence this.")
	}
	if err != nil {
		for problem := range strings.Lines(err.Error()) {
			s.unsafe("cleat would not start: "+strings.TrimSpace(problem), "change that setting; docs/configuration.md lists what each may be.")
		}
		return &s.Report, nil
	}
	chosen := steps(s)
	conn, err := cri.Dial(cfg.ContainerRuntimeEndpoint, patience)
	if s.stops(err, "correct containerRuntimeEndpoint.") {
		return &s.Report, nil
	}
	defer conn.Close()
	imageConn, err := cri.Dial(cmp.Or(cfg.ImageServiceEndpoint, cfg.ContainerRuntimeEndpoint), patience)
	if s.stops(err, "correct imageServiceEndpoint.") {
		return &s.Report, nil
	}
	defer imageConn.Close()
	s.runtime, s.images = runtimeapi.NewRuntimeServiceClient(conn), runtimeapi.NewImageServiceClient(imageConn)
	for _, step := range chosen {
		limited, cancel := context.WithTimeout(ctx, patience)
		step(limited)
		cancel()
	}
	return &s.Report, ctx.Err()
}

func (s *survey) checkSettings() {
	const fix = "change that setting."
	before := len(s.Findings)
	measured := agent.MachineOptions(s.cfg)
	if _, err := os.Stat(measured.Root); err != nil {
		measured.Root = "/" // Read would make the folder
	}
	var err error
	if s.machine, err = machine.Read(measured); s.stops(err, fix) {
		s.machine = nil
	}
	_, err = hardware.Inspect(agent.PlacementOptions(s.cfg), os.DirFS("/sys"))
	s.stops(err, fix)
	_, err = image.New(agent.ImageOptions(s.cfg), nil, nil, nil, nil)
	s.stops(err, fix)
	_, err = server.New(agent.ServerOptions(s.cfg), server.Parts{})
	s.stops(err, fix)
	if *s.cfg.EnableServer {
		s.stops(certs.CheckServing(agent.ServingOptions(s.cfg)), "restore the file, or change the setting that names it.")
	}
	if len(s.Findings) == before {
		s.saw("the configuration of node %s", s.cfg.NodeName)
	}
}

// checkMetrics goes by a list, because a node's own credentials may not read its /metrics.
func (s *survey) checkMetrics(context.Context) {
	if *s.cfg.EnableServer || s.cfg.ReadOnlyPort > 0 {
		s.note("the kubelet serves metrics that cleat does not: "+strings.Join(metrics.Absent, ", "),
			"see that no alert depends on them; docs/metrics.md says why each is left out.")
	}
}
