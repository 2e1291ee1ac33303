package sim

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	csipb "github.com/container-storage-interface/spec/lib/go/csi"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
	"cleat/test/sim/containerd"
)

// The rules of persistent volumes.
const (
	UnstageComesLast  Rule = "nothing is unstaged while published"
	StageComesFirst   Rule = "a volume is published only once staged, and into no folder that a failure has left"
	InUseCoversMounts Rule = "whatever may be mounted is in volumesInUse, and attached"
	OneCallAtATime    Rule = "a driver gets one call at a time for each volume"
	OnePodAtATime     Rule = "a ReadWriteOncePod volume is published for one pod"
	CallsBackOff      Rule = "no call to a driver repeats faster than its back-off"
)

// checkMounts runs after every change to a mount, an attachment or the Node.
func (s *storage) checkMounts() {
	for _, handle := range claimNames {
		op := s.working[handle]
		mounting := op != nil && (op.method == stageCall || op.method == publishCall)
		if !s.attaches() || !mounting && s.files.mounts(handle) == nil {
			continue
		}
		listed, attached := slices.Contains(s.node.inUse, uniqueName(handle)), s.attachments[handle] != nil && s.attachments[handle].attached
		if !listed || !attached {
			s.w.broke(InUseCoversMounts, "%s is at %v, or about to be, while listed is %t and attached is %t", handle, s.files.mounts(handle), listed, attached)
		}
	}
	if published := s.published(exclusiveClaim); len(published) > 1 {
		s.w.broke(OnePodAtATime, "it is at %v", published)
	}
}

func (s *storage) checkAttachment(handle string, publishContext map[string]string) {
	if a := s.attachments[handle]; a != nil && !maps.Equal(publishContext, a.publishContext()) {
		s.w.broke(InUseCoversMounts, "%s is mounted by %v, but attached as %v", handle, publishContext, a.publishContext())
	}
}

func (s *storage) checkPublish(r *csipb.NodePublishVolumeRequest) {
	s.checkAttachment(r.VolumeId, r.PublishContext)
	if s.stages && slices.Contains(claimNames, r.VolumeId) && s.files.mountAt(r.StagingTargetPath) != r.VolumeId {
		s.w.broke(StageComesFirst, "%s is not staged at %q", r.VolumeId, r.StagingTargetPath)
	}
	if failed := s.failures[driverCall{publishCall, r.TargetPath}]; failed.leftFolder && s.files[r.TargetPath] != nil && r.VolumeId != blockClaim {
		s.w.broke(StageComesFirst, "%s is left from a failed publish", r.TargetPath)
	}
}

// failure is the latest of a call's failures in a row.
type failure struct {
	count int
	at    time.Duration
	// era is what may end a back-off, as it was at the first of them.
	era era
	// leftFolder means that a failure has left a target folder, and that the agent which heard of it still runs.
	leftFolder bool
}

type era struct {
	agent        *agent
	registration int
	clockOffset  time.Duration
}

func (s *storage) era() era {
	return era{s.w.agent, s.registration, s.w.Now().Add(-s.w.Elapsed()).Sub(time.Unix(0, 0))}
}

// checkBackOff lets the first retry of an era come at once: news of the driver may have crossed the call before it.
func (s *storage) checkBackOff(c driverCall) {
	failed := s.failures[c]
	if failed.era != s.era() {
		s.failures[c] = failure{era: s.era()}
		return
	}
	if failed.count < 2 {
		return
	}
	least := min(250*time.Millisecond<<min(failed.count-2, 6), 15*time.Second)
	if waited := s.w.Elapsed() - failed.at; waited < least {
		s.w.broke(CallsBackOff, "%v comes again %v after failure number %d", c, waited, failed.count)
	}
}

func (s *storage) noteAnswer(c driverCall, err error) {
	if err == nil {
		s.forgetFailures(c.method, c.path)
		return
	}
	failed := s.failures[c]
	failed.count, failed.at = failed.count+1, s.w.Elapsed()
	failed.leftFolder = s.files[c.path] != nil && s.files.mountAt(c.path) == "" && !s.vanished[c.path]
	s.failures[c] = failed
}

func (s *storage) forgetFailures(method, path string) { delete(s.failures, driverCall{method, path}) }

// target is where the runtime is told to find a pod's volume.
func target(uid types.UID, name string) string {
	if name == blockClaim {
		return path.Join(layout.Root, "plugins/kubernetes.io/csi/volumeDevices/publish", name, string(uid))
	}
	return path.Join(layout.Volume(uid, "csi", name), "mount")
}

// checkStart allows for a mount that was taken away after the agent had last looked.
func (s *storage) checkStart(c *containerd.Container, pod *v1.Pod) {
	for spec := range podspec.Containers(pod) {
		for _, name := range append(slices.Clone(claimNames), inlineVolume) {
			at := target(pod.UID, name)
			if spec.Name == c.Name() && podspec.Uses(spec, name) && s.files.mountAt(at) == "" && !s.vanished[at] {
				s.w.broke(SetUpComesFirst, "%v starts without %s", c, name)
			}
		}
	}
}

// whatIsSpare names a mount, a record or an entry of volumesInUse that no unfinished pod needs.
func (s *storage) whatIsSpare() string {
	if !s.inPlay {
		return ""
	}
	pods := slices.DeleteFunc(s.w.api.List(), func(pod *v1.Pod) bool { return podspec.IsTerminal(pod.Status.Phase) })
	needs := func(handle string) bool {
		return slices.ContainsFunc(pods, func(pod *v1.Pod) bool { return podspec.Volume(pod, handle) != nil })
	}
	for _, handle := range claimNames {
		if listed := slices.Contains(s.node.inUse, uniqueName(handle)); !needs(handle) && (listed || s.files.mounts(handle) != nil) {
			return fmt.Sprintf("no pod needs %s, but it is at %v and listed is %t", handle, s.files.mounts(handle), listed)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.files)) {
		ofPod := slices.ContainsFunc(pods, func(pod *v1.Pod) bool { return strings.Contains(name+"/", "/"+string(pod.UID)+"/") })
		if entry := s.files[name]; entry.mount != "" && name != s.stagedAt[entry.mount] && !ofPod || entry.content != nil && len(pods) == 0 {
			return name + " is left"
		}
	}
	return ""
}
