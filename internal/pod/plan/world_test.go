package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"cleat/internal/pod/podspec"
)

// world is the least that can carry out a plan. Steps work at once, unless they depend on a container or are held.
type world struct {
	t    *testing.T
	out  strings.Builder
	pod  *v1.Pod
	seen Observed
	now  time.Time
	disk Record
	held map[Kind]bool
	// mounted is what the disk shows.
	mounted []DiskVolume
	crowded bool // other pods have every turn at making a sandbox
	plan    Plan
	events  []Event
}

var epoch = time.Unix(1_000_000, 0)

func newWorld(t *testing.T) *world {
	return &world{t: t, now: epoch, held: map[Kind]bool{}, seen: Observed{
		RuntimeKnown: true, Steps: map[Key]*Progress{},
		Node: NodeState{RuntimeName: "cri", IPs: []string{"192.0.2.1"}, MaxBackOff: 5 * time.Minute},
	}}
}

func (w *world) number(text string) int64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		w.t.Fatal(err)
	}
	return n
}

// apply makes one thing happen.
func (w *world) apply(command string) {
	verb, rest, _ := strings.Cut(command, " ")
	args := append(strings.Fields(rest), "", "")
	runtime := &w.seen.Runtime
	switch verb {
	case "pod": // SPEC
		w.pod = &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "pod", UID: "uid", Generation: 1}}
		w.pod.Spec.RestartPolicy = v1.RestartPolicyAlways
		if err := yaml.UnmarshalStrict([]byte(rest), &w.pod.Spec); err != nil {
			w.t.Fatal(err)
		}
	case "static":
		w.pod.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
	case "put-back":
		gone := w.pod.DeepCopy()
		gone.Status = w.seen.Memory.Status
		w.seen.Withdrawn, w.seen.Memory = false, Memory{}
		w.seen.Recall(Succeeding(gone, w.pod))
		w.apply("admit")
	case "unserved": // RESOURCE
		w.seen.Hardware.Unserved = args[0]
	case "needs-hardware":
		w.seen.NeedsHardware = true
	case "admit":
		w.seen.Grant = Grant{Allocation: Allocate(w.pod, nil)}
	case "defer":
		w.seen.Grant.Holdup = Holdup{Kind: ResizeDeferred, Rejection: podspec.Rejection{Detail: "no room"}}
	case "verdict": // REASON [GRACE]
		w.seen.Grant.Verdict = &podspec.Verdict{Reason: args[0], Message: "by the node", Disruption: w.seen.Grant.Allocation != nil}
		if args[1] != "" {
			w.seen.Grant.Verdict.Grace = new(w.number(args[1]))
		}
	case "reject": // REASON
		w.seen.Grant.Verdict = podspec.Rejection{Reason: args[0], Detail: "by the node"}.Verdict()
	case "forget-verdict":
		w.seen.Grant.Verdict = nil
	case "image": // CONTAINER IMAGE
		w.edit(args[0]).Image = args[1]
	case "memory": // CONTAINER LIMIT
		w.edit(args[0]).Resources.Limits[v1.ResourceMemory] = resource.MustParse(args[1])
	case "pod-memory": // LIMIT
		w.edit("")
		w.pod.Spec.Resources.Limits[v1.ResourceMemory] = resource.MustParse(args[0])
	case "delete": // GRACE
		w.pod.DeletionTimestamp, w.pod.DeletionGracePeriodSeconds = &metav1.Time{Time: w.now}, new(w.number(args[0]))
	case "withdraw":
		w.seen.Withdrawn = true
	case "gate": // TYPE STATUS
		w.seen.Reported = &v1.PodStatus{Conditions: []v1.PodCondition{{Type: v1.PodConditionType(args[0]), Status: v1.ConditionStatus(args[1])}}}
	case "runtime": // [ERROR]
		w.seen.RuntimeError = rest
	case "offline-recovery": // [controlled]
		w.seen.Node.OfflineRecovery, w.seen.Reported = true, &v1.PodStatus{Phase: v1.PodRunning}
		if args[0] != "" {
			w.pod.OwnerReferences = []metav1.OwnerReference{{Controller: new(true)}}
		}
	case "server": // away|answers
		w.seen.Contact = map[string]Contact{"away": ServerAway, "answers": ServerAnswers}[args[0]]
	case "api-catches-up":
		w.seen.Reported = w.seen.Memory.Status.DeepCopy()
	case "readmission": // [REFUSAL]
		if w.seen.Readmission = (Holdup{}); rest != "" {
			w.seen.Readmission = Holdup{Kind: NodeUnfit, Rejection: podspec.Rejection{Detail: rest}}
		}
	case "restart": // [CONTAINER]
		shown := *w.pod
		shown.Status = w.seen.Memory.Status
		var err error
		if w.seen.Restarts, err = RestartsFor(&shown, args[0]); err != nil {
			fmt.Fprintln(&w.out, "  refused:", err)
		}
	case "network": // [ERROR]
		w.seen.Node.NetworkError = rest
	case "wait": // SECONDS
		w.now = w.now.Add(seconds(w.number(args[0])))
	case "exit": // CONTAINER CODE [REASON]
		w.exit(runtime.Newest(args[0]), int32(w.number(args[1])))
		runtime.Newest(args[0]).Reason = cmp.Or(args[2], "Exit")
	case "broken-instance": // CONTAINER
		w.apply("late-instance " + args[0])
		runtime.Newest(args[0]).ID = "broken"
		runtime.Newest(args[0]).State = Unknown
	case "exited-earlier": // CONTAINER CODE SECONDS
		instance := runtime.Newest(args[0])
		w.exit(instance, int32(w.number(args[1])))
		instance.FinishedAt = w.now.Add(-seconds(w.number(args[2])))
	case "unknown": // CONTAINER
		runtime.Newest(args[0]).State = Unknown
	case "addresses": // [IP...]
		runtime.Sandboxes[0].IPs = strings.Fields(rest)
	case "node-addresses": // IP...
		w.seen.Node.IPs = strings.Fields(rest)
	case "most-back-off": // SECONDS
		w.seen.Node.MaxBackOff = seconds(w.number(args[0]))
	case "lose-sandbox":
		runtime.Sandboxes[0].Ready = false
	case "inherit-sandbox": // MANIFEST
		runtime.Sandboxes = []Sandbox{{ID: "sandbox.0", Ready: true, IPs: []string{"10.0.0.1"}, Manifest: args[0]}}
	case "late-sandbox":
		late := Sandbox{ID: "late", Attempt: runtime.Sandboxes[0].Attempt + 1, Ready: true, IPs: []string{"10.0.0.99"}}
		runtime.Sandboxes = slices.Insert(runtime.Sandboxes, 0, late)
	case "find-sandbox":
		runtime.Sandboxes[0].Ready = true
	case "remove": // CONTAINER
		runtime.Instances = slices.DeleteFunc(runtime.Instances, func(i Instance) bool { return i.Name == args[0] })
	case "discard-start": // CONTAINER
		instance := *runtime.Newest(args[0])
		w.apply("remove " + args[0])
		w.seen.NoteFailedStart(instance, w.seen.Fail(w.running("StartContainer", args[0]).Key, podspec.Problem{Reason: "RunContainerError"}, w.now, 0))
	case "late-instance": // CONTAINER
		runtime.Instances = append(runtime.Instances, Instance{ID: args[0] + ".0", SandboxID: runtime.Sandboxes[0].ID, Name: args[0]})
		if c, _ := podspec.Container(w.pod, args[0]); c != nil {
			runtime.Instances[len(runtime.Instances)-1].Hash = podspec.ContainerHash(c)
		}
	case "change": // KIND NAME
		w.seen.Changes.Add(podspec.Dependency{Kind: podspec.DependencyKind(args[0]), Name: args[1]})
	case "staging": // VOLUME waiting|failed|ready
		phase := map[string]VolumePhase{"waiting": VolumeWaiting, "failed": VolumeFailed}[args[1]]
		w.seen.Staging = map[string]VolumeState{args[0]: {Phase: phase, Since: w.now}}
	case "debug": // CONTAINER [VOLUME]
		w.pod = w.pod.DeepCopy()
		w.pod.Spec.EphemeralContainers = append(w.pod.Spec.EphemeralContainers, v1.EphemeralContainer{
			EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: args[0], VolumeMounts: []v1.VolumeMount{{Name: args[1]}}},
		})
	case "crowd", "uncrowd":
		w.crowded = verb == "crowd"
	case "power-cut":
		for i := range runtime.Instances {
			if runtime.Instances[i].Live() {
				w.exit(&runtime.Instances[i], 255)
			}
		}
		runtime.Sandboxes[0].Ready = false
		w.apply("restart-agent")
	case "api-phase": // PHASE
		w.seen.Reported = &v1.PodStatus{Phase: v1.PodPhase(args[0])}
	case "wipe-runtime":
		*runtime = Runtime{}
	case "reboot-and-wipe":
		w.apply("wipe-runtime")
		w.apply("restart-agent offline")
	case "damage-record":
		w.disk = Record{}
	case "restart-agent": // [offline]
		w.seen.Memory, w.seen.Found = Memory{Status: w.seen.Memory.Status}, runtime.Found()
		w.seen.Recall(w.disk)
		if args[0] == "offline" {
			w.seen.Memory.Status = *cmp.Or(w.seen.Reported, &v1.PodStatus{})
		}
	case "hold": // KIND
		w.held[Kind(args[0])] = true
	case "finish", "answer-no": // KIND [CONTAINER|VOLUME]
		delete(w.held, Kind(args[0]))
		w.finish(w.running(args[0], args[1]), verb == "finish")
	case "fail": // KIND CONTAINER|VOLUME|- REASON [for-good|runtime-away|registry-away|AWAITED-KIND/NAME]
		problem := podspec.Problem{Reason: args[2], Message: "it failed", Final: args[3] == "for-good"}
		problem.Cause = map[string]podspec.Cause{"runtime-away": podspec.RuntimeUnavailable, "registry-away": podspec.RegistryUnreachable}[args[3]]
		if kind, name, awaits := strings.Cut(args[3], "/"); awaits {
			problem.Awaits = podspec.Dependency{Kind: podspec.DependencyKind(kind), Name: name}
		}
		if problem.Awaits.Kind == podspec.OnDevicePlugin {
			problem.Cause = podspec.DevicePluginAbsent
		}
		_ = w.seen.Fail(w.running(args[0], strings.Trim(args[1], "-")).Key, problem, w.now, 0)
	default:
		w.t.Fatalf("no such command: %s", command)
	}
}

func (w *world) edit(container string) *v1.Container {
	w.pod = w.pod.DeepCopy()
	w.pod.Generation++
	c, _ := podspec.Container(w.pod, container)
	return c
}

func (w *world) running(kind, container string) Step {
	for key, progress := range w.seen.Steps {
		if progress.Running != nil && string(key.Kind) == kind && key.Container+key.Volume == container {
			return progress.Running.Step
		}
	}
	w.t.Fatalf("%s %s is not under way after:\n%s", kind, container, &w.out)
	return Step{}
}

func (w *world) exit(instance *Instance, code int32) {
	instance.State, instance.ExitCode, instance.FinishedAt, instance.Reason = Exited, code, w.now, "Exit"
	key := Key{Kind: StopContainer, Container: instance.Name, ID: instance.ID}
	if stop := w.seen.Steps[key]; stop != nil && stop.Running != nil {
		w.seen.Succeed(key, nil, w.now)
	}
}

func (w *world) finish(step Step, answer bool) {
	var result Result
	switch step.Kind {
	case ListVolumes:
		result = DiskVolumes(slices.Clone(w.mounted))
	case AcquireVolumes:
		result = Answer(slices.ContainsFunc(w.mounted, func(v DiskVolume) bool { return v.Name == step.Volume }))
	case FindImage, ProbeStartup, ProbeReadiness, ProbeLiveness:
		result = Answer(answer)
	case PullImage, ReuseImage:
		if answer {
			result = Pulled{argsOf[ImageArgs](step).Image: "id"}
		}
	default:
	}
	w.seen.Succeed(step.Key, result, w.now)
	runtime := &w.seen.Runtime
	switch step.Kind {
	case Store:
		w.disk = w.plan.Memory.Record
	case UnmountVolumes:
		w.mounted = slices.DeleteFunc(w.mounted, func(v DiskVolume) bool { return v == step.Args })
	case MountVolumes:
		own := podspec.ClassOf(podspec.Volume(w.pod, step.Volume)).IsOwn()
		if volume := (DiskVolume{Kind: "disk", Name: step.Volume, Persistent: !own}); !slices.Contains(w.mounted, volume) {
			w.mounted = append(w.mounted, volume)
		}
	case RunSandbox:
		step := argsOf[SandboxArgs](step)
		runtime.Sandboxes = slices.Insert(runtime.Sandboxes, 0, Sandbox{
			ID: fmt.Sprint("sandbox.", step.Attempt), Attempt: step.Attempt, Ready: true, IPs: []string{fmt.Sprint("10.0.0.", step.Attempt+1)},
		})
	case CreateContainer:
		c, _ := podspec.Container(w.plan.Pod, step.Container)
		step := argsOf[CreateArgs](step)
		runtime.Instances = append(runtime.Instances, Instance{
			ID: fmt.Sprint(c.Name, ".", step.Attempt), SandboxID: step.SandboxID, Name: c.Name, Attempt: step.Attempt,
			Streak: step.Streak, Hash: podspec.ContainerHash(c), Resources: new(podspec.Resources(w.plan.Pod, c)),
		})
		slices.SortStableFunc(runtime.Instances, func(a, b Instance) int { return int(b.Attempt - a.Attempt) })
	case StartContainer:
		runtime.Instance(step.ID).State, runtime.Instance(step.ID).StartedAt = Running, w.now
	case StopSandbox:
		i := slices.IndexFunc(runtime.Sandboxes, func(s Sandbox) bool { return s.ID == step.ID })
		runtime.Sandboxes[i].Ready, runtime.Sandboxes[i].IPs = false, nil
	case RemoveContainer, RemoveSandbox:
		delete(w.seen.Steps, Key{Kind: StopSandbox, ID: step.ID}) // the next sandbox may get its ID
		runtime.Sandboxes = slices.DeleteFunc(runtime.Sandboxes, func(s Sandbox) bool { return s.ID == step.ID })
		runtime.Instances = slices.DeleteFunc(runtime.Instances, func(i Instance) bool { return i.ID == step.ID || i.SandboxID == step.ID })
	default:
	}
}

// settle plans and acts until nothing more happens by itself, and writes down each round's new steps.
func (w *world) settle() {
	for range 100 {
		before := w.seen.Memory.Status.DeepCopy()
		w.seen.HasTurn = !w.crowded
		w.plan = Next(w.pod, &w.seen, w.now)
		if !equality.Semantic.DeepEqual(before, &w.seen.Memory.Status) {
			w.t.Fatal("Next changed its input")
		}
		w.seen.Memory = w.plan.Memory
		w.events = append(w.events, w.plan.Events...)
		for _, event := range w.plan.Events {
			fmt.Fprintf(&w.out, "  event: %s\n", event.Reason)
		}
		if !w.act() && !w.comeBack() {
			fmt.Fprintf(&w.out, "  = %s\n", w.plan.Words(w.now))
			return
		}
	}
	w.t.Fatalf("the plan never settles:\n%s", &w.out)
}

func (w *world) comeBack() bool {
	if w.plan.Comeback == nil || w.seen.Readmission != (Holdup{}) {
		return false
	}
	w.seen.Grant.Verdict = nil
	w.seen.ComeBack(w.plan.Comeback)
	return true
}

func (w *world) act() (acted bool) {
	var words []string
	for key, progress := range w.seen.Steps {
		if progress.Running != nil && key.Kind.Interruptible() && !slices.ContainsFunc(w.plan.Steps, progress.Running.Same) {
			progress.Running, words = nil, append(words, strings.TrimSpace(fmt.Sprint("cancel ", key.Kind, " ", key.Container, key.Volume)))
		}
	}
	slices.Sort(words)
	for _, step := range w.plan.Steps {
		if progress := w.seen.Steps[step.Key]; progress == nil || progress.Running == nil {
			w.seen.Begin(step, w.now)
			words = append(words, step.Words(w.now))
			if !step.Kind.IsProbe() && !w.held[step.Kind] && !slices.Contains([]Kind{PostStart, PreStop, StopContainer}, step.Kind) {
				w.finish(step, true)
			}
		}
	}
	if len(words) > 0 {
		fmt.Fprintf(&w.out, "  %s\n", strings.Join(words, ", "))
	}
	return len(words) > 0
}
