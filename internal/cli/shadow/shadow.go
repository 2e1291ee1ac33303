// Package shadow is cleat shadow: it finds the running kubelet's settings, runs a comparison beside it, and reports.
package shadow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"cleat/internal/agent"
	"cleat/internal/base/sched"
	"cleat/internal/cli/check"
	"cleat/internal/cli/cmdline"
	"cleat/internal/config"
	"cleat/internal/host/hostfacts"
	"cleat/internal/host/machine"
	"cleat/internal/kube/certs"
	"cleat/internal/runtime/cri"
	"cleat/internal/shadow"
	"cleat/internal/shadow/judge"
)

const help = `Runs beside the kubelet, changes nothing, and says where cleat would have done otherwise.
It compares pods' status, requests to the runtime, files, cgroup limits, and what is admitted, started and stopped.

Usage:
  cleat shadow [--for DURATION] [-- KUBELET-FLAG...]

Without flags after --, it takes those of the kubelet that is running. Ctrl-C ends it with its report.

Flags:
      --for DURATION       End after, say, 10m or 6h.
  -o, --output FORMAT      json or yaml.
      --patience DURATION  How long upstream may lag before that counts as a difference (default 30s, or half of --for).
      --save DIR           Where the latest report and each difference's recording go (default ` + defaultFolder + `; "" for nowhere).
      --metrics ADDRESS    Serve Prometheus metrics on an address such as :9270.
      --node-root DIR      In a container: where the node's / is mounted.

Exit code: 0 if a swap would restart nothing and no difference is unintended, 1 if not, 2 for a wrong command line,
4 if the kubelet, the runtime or the API server cannot be read.
`

const (
	defaultFolder   = "/var/lib/cleat-shadow"
	defaultPatience = 30 * time.Second
	savePeriod      = time.Minute
	startPatience   = 30 * time.Second
)

type comparison struct {
	*cmdline.Call
	length, patience        time.Duration
	folder, address, chroot string

	cfg   *config.Config
	saver saver
	meter *meter
}

// Run runs the command, and returns its exit code.
func Run(ctx context.Context, console cmdline.Console, args []string) int {
	c := &comparison{Call: console.NewCall("cleat shadow", help)}
	c.Flags.DurationVar(&c.length, "for", 0, "")
	c.Flags.DurationVar(&c.patience, "patience", defaultPatience, "")
	c.Flags.StringVar(&c.folder, "save", defaultFolder, "")
	c.Flags.StringVar(&c.address, "metrics", "", "")
	c.Flags.StringVar(&c.chroot, "node-root", "", "")
	format := c.FormatFlag()
	return c.Call.Run(context.WithoutCancel(ctx), args, func() error { // a signal ends the comparison, not the report
		if c.length < 0 || c.patience < time.Second || c.length > 0 && c.length < 2*time.Second || c.Flags.NArg() > 0 && c.Flags.ArgsLenAtDash() != 0 {
			return cmdline.Exitf(cmdline.Usage, "--for must be 2s or more and --patience 1s or more, and the kubelet's flags go after --")
		}
		if c.length > 0 {
			c.patience = min(c.patience, c.length/2)
		}
		report, err := c.compare(ctx)
		if err != nil {
			return cmdline.Exitf(cmdline.NoAnswer, "%v", err)
		}
		return c.Show(report, *format, report.Clean())
	})
}

func (c *comparison) compare(ctx context.Context) (report judge.Report, err error) {
	if err := c.prepare(); err != nil {
		return report, err
	}
	options, identity, err := c.options()
	if err != nil {
		return report, err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	starting := time.AfterFunc(startPatience, func() { fail(errors.New("the runtime or the API server does not answer")) })
	beside, err := shadow.New(ctx, options)
	if starting.Stop(); err != nil {
		return report, err
	}
	current := func() judge.Report { return c.meter.withCosts(beside.Report()) }
	if c.address != "" {
		stop, err := serve(c.address, current)
		if err != nil {
			return report, err
		}
		defer stop()
	}
	fmt.Fprintf(c.Err, "Shadowing node %s. Nothing is changed.\n", c.cfg.NodeName)
	if c.length > 0 {
		defer time.AfterFunc(c.length, func() { fail(nil) }).Stop()
	}
	saved := make(chan struct{})
	go func() {
		defer close(saved)
		for sched.Sleep(ctx, savePeriod) {
			if c.saver.saveReport(current()); identity.Problem() != nil {
				fail(errors.New("the node's client certificate has expired; start again to take the kubelet's new one"))
			}
		}
	}()
	beside.Run(ctx)
	<-saved
	report = current()
	if c.saver.saveReport(report); !errors.Is(context.Cause(ctx), context.Canceled) {
		return report, context.Cause(ctx)
	}
	return report, nil
}

// prepare enters the node, finds the kubelet and reads its configuration.
func (c *comparison) prepare() (err error) {
	if c.chroot != "" {
		// The folder is opened first, since all of the node should be read-only.
		if err := errors.Join(c.saver.open(c.folder), unix.Chroot(c.chroot), os.Chdir("/")); err != nil {
			return fmt.Errorf("entering %s: %w", c.chroot, err)
		}
	} else if c.folder != "" {
		if c.folder, err = filepath.Abs(c.folder); err != nil {
			return err
		}
	}
	args := c.Flags.Args()
	running, err := check.RunningAgent()
	if len(args) == 0 {
		if args = running.Args; err != nil {
			return err
		}
		_ = os.Chdir(filepath.Join(running.Process, "cwd")) // That takes a capability, and matters only for relative paths.
	}
	c.meter = newMeter(running.Process)
	var warnings []string
	if c.cfg, warnings, err = config.Load(args); err != nil {
		return fmt.Errorf("cleat would not start with the kubelet's settings; see cleat check: %w", err)
	}
	for _, warning := range warnings {
		slog.Warn(warning)
	}
	for _, theirs := range []string{c.cfg.Layout.Root, c.cfg.Layout.PodLogs, c.cfg.Layout.ContainerLogs, c.cfg.StaticPodPath} {
		if inside, err := filepath.Rel(theirs, c.folder); err == nil && filepath.IsLocal(inside) && c.folder != "" {
			return fmt.Errorf("--save must not be in %s, which is the kubelet's", theirs)
		}
	}
	if c.chroot == "" {
		return c.saver.open(c.folder)
	}
	return nil
}

func (c *comparison) options() (options shadow.Options, identity *certs.Client, err error) {
	cfg := c.cfg
	if cfg.Kubeconfig == "" {
		return options, nil, errors.New("the kubelet has no API server, and so no status to compare; cleat check covers its static pods")
	}
	if _, err := os.Stat(cfg.Layout.Pods()); err != nil {
		return options, nil, err
	}
	options = shadow.Options{
		NodeName: cfg.NodeName, Host: hostfacts.Read(agent.HostFactsOptions(cfg)), Launch: agent.LaunchSettings(cfg),
		Static: agent.StaticPodOptions(cfg), Cgroups: agent.CgroupOptions(cfg), CgroupDriver: cfg.CgroupDriver,
		MaxBackOff: cfg.CrashLoopBackOff.MaxContainerRestartPeriod.Duration, Patience: c.patience,
		Resync: 3 * cfg.SyncFrequency.Duration, // its period has jitter, and a cache may lie behind it
		Found: func(entry judge.Entry, difference judge.Difference) string {
			if entry.Intended == "" {
				fmt.Fprintln(c.Err, "Difference:", entry.Heading())
			}
			return c.saver.saveRecording(cfg.NodeName, entry, difference)
		},
	}
	var problems [5]error
	options.Machine, problems[0] = machine.Read(agent.MachineOptions(cfg))
	options.UserIDs, problems[1] = agent.UserIDPool(cfg)
	options.Runtime, problems[2] = cri.Dial(cfg.ContainerRuntimeEndpoint, cfg.RuntimeRequestTimeout.Duration)
	options.Image, problems[3] = cri.Dial(cmp.Or(cfg.ImageServiceEndpoint, cfg.ContainerRuntimeEndpoint), cfg.RuntimeRequestTimeout.Duration)
	if identity, problems[4] = certs.NewClient(agent.ClientOptions(cfg)); problems[4] == nil {
		options.API, problems[4] = identity.Config(), identity.Problem()
	}
	return options, identity, errors.Join(problems[:]...)
}
