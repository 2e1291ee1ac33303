package sim

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/kube"
	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
	"cleat/internal/runtime/crispec"
)

// A third of the runs have offline recovery. What it keeps on disk is modelled here, and offline_rules.go judges it.

const (
	longOutage Fault = "API server is down for long"
	weekPasses Fault = "clock leaps a week"
	clockReset Fault = "node boots with its clock a day behind"

	// These follow from others, and are counted so that a sweep shows that they were reached.
	podsRecalled  Fault = "pods are started from disk"
	podComesBack  Fault = "pod comes back from its end"
	tokenExpired  Fault = "expired token is handed to a pod"
	claimRecalled Fault = "claim is mounted on a kept record"
	nodeRoutes    Fault = "node routes Services itself"

	week = 7 * 24 * time.Hour
	// outageLength leaves, after the last blow, time for the longest back-off.
	outageLength = 14 * time.Minute
	tokenVolume  = "token"
	tokenLife    = time.Hour
)

// recovery is what offline recovery has on the node.
type recovery struct {
	enabled  bool
	kept     map[types.UID]*v1.Pod
	bindings map[types.UID]map[string]kube.Binding
	tokens   map[types.UID]podspec.TokenLife
	// tagMoves counts the pushes to the registry, each of which gives every tag a new image.
	tagMoves int
	localRouting
}

func newRecovery() recovery {
	return recovery{kept: map[types.UID]*v1.Pod{}, bindings: map[types.UID]map[string]kube.Binding{}, tokens: map[types.UID]podspec.TokenLife{}}
}

// furnish makes a pod one of a shop's: most have a controller, and some a tag that moves.
func (w *world) furnish(pod *v1.Pod) {
	if !w.recovery.enabled {
		return
	}
	pod.Labels = map[string]string{serviceLabel: pod.Name}
	if w.Chance(0.75) {
		pod.OwnerReferences = []metav1.OwnerReference{{Controller: new(true)}}
	}
	if w.Chance(0.4) {
		pod.Spec.Containers[0].ImagePullPolicy = v1.PullAlways
	}
}

// keep writes a pod that the agent has been sent to the disk, a little later.
func (a *agent) keep(pod *v1.Pod, gone bool) {
	w := a.w
	if !w.recovery.enabled || podspec.IsMirror(pod) {
		return
	}
	if a.toKeep[pod.UID] = pod; gone {
		a.toKeep[pod.UID] = nil
	}
	var write func()
	write = func() {
		switch newest, old := a.toKeep[pod.UID], w.recovery.kept[pod.UID]; {
		case a.Dead():
		case newest == nil:
			delete(w.recovery.kept, pod.UID)
		case !w.holds(diskFull):
			w.recovery.kept[pod.UID] = newest
		default:
			if old != nil && podspec.Outdates(newest, old) {
				delete(w.recovery.kept, pod.UID)
			}
			w.After(5*time.Second, write)
		}
	}
	w.After(w.Between(0, 10*time.Millisecond), write)
}

func (a *agent) keepAll(pods []*v1.Pod) {
	for _, uid := range slices.Sorted(maps.Keys(a.w.recovery.kept)) {
		if !slices.ContainsFunc(pods, func(pod *v1.Pod) bool { return pod.UID == uid }) {
			a.keep(a.w.recovery.kept[uid], true)
		}
	}
	for _, pod := range pods {
		a.keep(pod, false)
	}
}

func (a *agent) recall() {
	w := a.w
	if a.Dead() || a.listed {
		return
	}
	var pods []*v1.Pod
	for _, uid := range slices.Sorted(maps.Keys(w.recovery.kept)) {
		pods = append(pods, w.recovery.kept[uid])
		a.told(w.recovery.kept[uid], false)
	}
	w.count(podsRecalled, fmt.Sprint(len(pods)))
	a.recalled = pods
	a.fleet.Recall(pods)
}

// cutOff begins an outage with blows of its own, and looks at the shop just before it ends.
func (w *world) cutOff() {
	w.count(longOutage, "")
	end := w.Elapsed() + outageLength
	w.until[apiOutage], w.until[longOutage] = end, end
	if w.Chance(0.6) {
		w.until[registryDown] = end
	}
	for range 1 + w.Rand.IntN(4) {
		blow := pick(w, (*world).shutDown, (*world).shutDown, (*world).squeezeDisk, (*world).squeezeMemory, (*world).writeFiles, (*world).killContainer,
			(*world).killSandbox, (*world).leapWeek, (*world).bootWithoutClock, func(w *world) string { return w.reboot(false) })
		w.After(w.Between(0, 2*time.Minute), func() { w.note("world", "strikes offline %s", blow(w)) })
	}
	w.After(outageLength-time.Second, w.checkShop)
}

func (w *world) leapWeek() string {
	w.count(weekPasses, "")
	return w.stepClockBy(week)
}

// bootWithoutClock is a power cut on a machine whose clock has no battery. It is set right when the network is back.
func (w *world) bootWithoutClock() string {
	if w.rebooting {
		return nothing
	}
	defer w.stepClockBy(-24 * time.Hour)
	w.count(clockReset, "")
	w.After(w.until[longOutage]-w.Elapsed(), func() { w.stepClockBy(24 * time.Hour) })
	return w.reboot(false)
}

// token is the part of a volume's set-up that gets one. It returns when to do that again.
func (a *agent) token(uid types.UID) (time.Time, error) {
	w, now := a.w, a.Now()
	life := w.recovery.tokens[uid]
	switch {
	case !life.IsDue(now):
	case !w.holds(apiOutage):
		life = podspec.TokenLife{RefreshAt: now.Add(tokenLife * 4 / 5), Expires: now.Add(tokenLife)}
		w.recovery.tokens[uid] = life
	case life.Serves(now, true):
		if now.After(life.Expires) {
			w.count(tokenExpired, string(uid))
		}
		return now.Add(20 * time.Second), nil
	default:
		return time.Time{}, errTimeout
	}
	return life.RefreshAt, nil
}

// pullAlways returns the ID that the tag has now.
func (w *world) pullAlways(image string) (string, error) {
	if w.holds(registryDown) {
		return "", &podspec.Problem{Cause: podspec.RegistryUnreachable, Message: "connection refused"}
	}
	if w.Chance(0.3) {
		w.recovery.tagMoves++
	}
	w.images[image] = true
	return fmt.Sprint(image, "@", w.recovery.tagMoves), nil
}

func (n nodePorts) Reuse(ctx context.Context, pod *v1.Pod, c *v1.Container, _ *runtimeapi.RunPodSandboxRequest, ran plan.Pulled) (crispec.Images, bool, error) {
	found := false
	err := n.send(ctx, call{step: plan.ReuseImage, uid: pod.UID}, func() error {
		found = n.w.images[c.Image]
		n.w.checkReuse(pod, c, ran[c.Image])
		return nil
	})
	return crispec.Images{Ref: ran[c.Image]}, found && err == nil, err
}

// keptVolumes has bindings on the disk at once.
type keptVolumes struct{ *agent }

func (k keptVolumes) Away() bool { return k.w.holds(apiOutage) }

func (k keptVolumes) KeepBinding(uid types.UID, volume string, binding kube.Binding) {
	if k.w.recovery.bindings[uid] == nil {
		k.w.recovery.bindings[uid] = map[string]kube.Binding{}
	}
	k.w.recovery.bindings[uid][volume] = binding
}

func (k keptVolumes) KeptBinding(uid types.UID, volume string) (kube.Binding, bool) {
	binding, found := k.w.recovery.bindings[uid][volume]
	return binding, found
}

func (k keptVolumes) DriverSpec(context.Context, string) (storagev1.CSIDriverSpec, error) {
	return k.w.storage.spec, nil
}

// restartByHand is `cleat restart`.
func (w *world) restartByHand() string {
	if w.agent == nil || len(w.agent.index.All()) == 0 {
		return nothing
	}
	view := pick(w, w.agent.index.All()...)
	restarts, err := plan.RestartsFor(view.Pod, pick(w, "", "a", "i"))
	if err != nil || view.Ending || !view.Active {
		return nothing
	}
	for _, c := range w.runtime.Containers {
		if uidOf(c.Sandbox) == view.Pod.UID && restarts[c.Name()] == int32(c.Config.Metadata.Attempt)+1 {
			w.condemn(c.ID)
			w.fateOf(c.ID).byHand = true
		}
	}
	w.agent.index.Restart(view.Pod.UID, restarts)
	return string(view.Pod.UID)
}
