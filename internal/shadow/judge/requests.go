package judge

import (
	"cmp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/redact"
)

// Requests compares the requests that the runtime holds of one pod with those that cleat would send.
type Requests struct {
	Pod  *v1.Pod
	Mask redact.Mask
	// Steady means that nothing which a request is made from has changed since upstream made it.
	Steady bool
	// SELinux means that the node has it turned on.
	SELinux bool

	Found    []Mismatch
	Unjudged []Gap
}

// changeable begins the fields that follow from more than the part of a spec which is fixed.
var changeable = []string{
	"envs", "command", "args", "labels", "annotations", "dns_config", "linux.resources", "linux.overhead", "image",
}

// Sandbox compares a sandbox's.
func (r *Requests) Sandbox(held, ours *runtimeapi.PodSandboxConfig) {
	r.compare("", func(path string) bool { return strings.HasPrefix(path, "annotations.") && !isAgents(path) }, held, ours)
}

// Container compares an instance's.
func (r *Requests) Container(c *v1.Container, held, ours *runtimeapi.ContainerConfig) {
	takesSecrets := len(podspec.GivenSecrets(&v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{*c}}})) > 0 ||
		slices.ContainsFunc(c.Env, func(v v1.EnvVar) bool { return v.ValueFrom != nil && v.ValueFrom.FileKeyRef != nil })
	// The mask knows a Secret only as it is now, and not a short one.
	r.compare(c.Name, func(path string) bool {
		isPlain := func(v v1.EnvVar) bool {
			return path == "envs["+v.Name+"].value" && !strings.Contains(v.Value, "$(") && (v.ValueFrom == nil || v.ValueFrom.FieldRef != nil)
		}
		expands := strings.HasSuffix(path, "].value") || path == "command" || path == "args" || strings.HasSuffix(path, "image_sub_path")
		return takesSecrets && expands && !slices.ContainsFunc(c.Env, isPlain)
	}, held, ours)
}

// Refused notes that cleat could not make a request that upstream has made.
func (r *Requests) Refused(container string, err error) {
	if !r.Steady {
		r.Unjudged = append(r.Unjudged, GapChanged)
		return
	}
	r.Found = append(r.Found, Mismatch{
		Area: Request, Container: container, Field: "the request", Upstream: "makes it", Cleat: "fails: " + r.Mask.Apply(r.Pod, err.Error()), Final: true,
	})
}

func isAgents(path string) bool {
	return strings.HasPrefix(path, "annotations.io.kubernetes.") || strings.HasPrefix(path, "annotations.kubernetes.io/config.") || strings.HasPrefix(path, "annotations.cleat")
}

func (r *Requests) compare(container string, isSecret func(path string) bool, held, ours any) { // any: a sandbox's or a container's
	theirs, mine := fields{}, fields{}
	theirs.add(container, "", held)
	mine.add(container, "", ours)
	for _, m := range mismatches(Request, theirs, mine) {
		switch {
		case r.meansTheSame(m):
			continue
		case !r.Steady && slices.ContainsFunc(changeable, func(prefix string) bool { return strings.HasPrefix(m.Field, prefix) }):
			r.Unjudged = append(r.Unjudged, GapChanged)
			continue
		}
		for _, value := range []*string{&m.Upstream, &m.Cleat} {
			if isSecret(m.Field) && *value != absent {
				*value = Sealed([]byte(*value))
			}
			*value = r.Mask.Apply(r.Pod, *value)
		}
		m.Final = true
		r.Found = append(r.Found, m)
	}
}

// meansTheSame is true of what no container and no program on the node can tell apart, or rely on.
func (r *Requests) meansTheSame(m Mismatch) bool {
	switch path := m.Field; {
	case strings.HasSuffix(path, "annotations."+podspec.SeenAnnotation), path == "annotations.io.kubernetes.pod.deletionGracePeriod":
		return true // a time, and whether the pod's deletion had begun by then
	case strings.HasPrefix(path, "annotations.cleat/"), path == "annotations."+podspec.GraceAnnotation && m.Container == "":
		return true // cleat's notes to itself
	case strings.HasSuffix(path, "].selinux_relabel"):
		return !r.SELinux
	case path == "linux.sysctls.net.ipv4.ip_unprivileged_port_start", path == "linux.sysctls.net.ipv4.ping_group_range":
		// containerd writes its own defaults into the request that it keeps.
		asked := cmp.Or(r.Pod.Spec.SecurityContext, &v1.PodSecurityContext{}).Sysctls
		return m.Cleat == absent && !slices.ContainsFunc(asked, func(s v1.Sysctl) bool { return "linux.sysctls."+s.Name == path })
	case strings.HasSuffix(path, "].host_path"):
		// A termination log has a name of the agent's choosing, and containerd notes where it has put an image volume.
		folder := func(file string) string { return file[:strings.LastIndex(file, "/")+1] }
		return strings.Contains(m.Cleat, "/containers/") && folder(m.Upstream) == folder(m.Cleat) ||
			m.Cleat == absent && strings.Contains(m.Upstream, "/image-volumes/")
	}
	return false
}
