package check

import (
	"context"
	"fmt"
	"strings"

	utilversion "k8s.io/apimachinery/pkg/util/version"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/agent"
	"cleat/internal/host/cgroup"
	"cleat/internal/runtime/cri"
)

// oldContainerd says what is missing before each release. CRI has no way to ask for most of it.
var oldContainerd = []struct{ before, lacks string }{
	{"1.7", "events, so cleat polls it; CDI devices, so resource claims are refused"},
	{"2.0", "user namespaces, recursive read-only mounts and strict supplemental groups, which are refused; a way to name its cgroup driver, so cgroupDriver must match it"},
	{"2.1", "image volumes, which are refused"},
}

func (s *survey) checkRuntime(ctx context.Context) {
	driver, err := s.readRuntime(ctx)
	if err != nil {
		s.running = nil
		s.unsafe(fmt.Sprintf("the container runtime at %s does not answer: %s", s.cfg.ContainerRuntimeEndpoint, cri.Describe(err)),
			"run this as root, start the runtime, or correct containerRuntimeEndpoint.")
		return
	}
	name, release := s.health.Version.GetRuntimeName(), s.health.Version.GetRuntimeVersion()
	s.saw("%s %s, which has %s", name, release, count(len(s.running), "pod"))
	if name != "containerd" {
		s.note("cleat has not been tested with "+name, "try it on a node that you can spare first.")
	} else if parsed, err := utilversion.ParseGeneric(release); err == nil {
		var lacks []string
		for _, old := range oldContainerd {
			if parsed.LessThan(utilversion.MustParseGeneric(old.before)) {
				lacks = append(lacks, old.lacks)
			}
		}
		if len(lacks) > 0 {
			s.note(fmt.Sprintf("containerd %s lacks %s", release, strings.Join(lacks, "; ")), "upgrade to containerd 2.1 or later if you need these.")
		}
	}
	s.tryCalls(ctx)
	if why := s.health.NetworkError(); why != "" {
		s.note("the node would be NotReady, as under any agent: "+why, "install a network plugin.")
	}
	if s.machine == nil {
		return
	}
	if s.cgroups, err = cgroup.NewPreview(agent.CgroupOptions(s.cfg), s.machine, driver); !s.stops(err, "change that setting, or the machine.") {
		s.saw("cgroup %s, with the %s driver", map[bool]string{false: "v1", true: "v2"}[cgroup.Unified()], driver)
	}
}

func (s *survey) readRuntime(ctx context.Context) (driver string, err error) {
	if s.health.Version, err = s.runtime.Version(ctx, &runtimeapi.VersionRequest{}); err != nil {
		return "", err
	}
	if s.health.Status, err = s.runtime.Status(ctx, &runtimeapi.StatusRequest{}); err != nil {
		return "", err
	}
	if s.running, err = cri.List(ctx, s.runtime); err != nil {
		return "", err
	}
	return cri.CgroupDriver(ctx, s.runtime, s.cfg.CgroupDriver)
}
