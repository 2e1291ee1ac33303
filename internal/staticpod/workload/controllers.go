package workload

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
)

// The specs are spelt out here because the API's own types for them would link two more groups into the agent.

// unread is a field that only a controller acts on.
type unread = json.RawMessage

func isSet(field unread) bool {
	return !slices.Contains([]string{"", "null", "{}", "0", "false", `""`}, string(field))
}

// group is the pods of one object.
type group struct {
	origin
	template     v1.PodTemplateSpec
	first, count int32
	// ownsNames means that others rely on its pods' names, so that they cannot give way.
	ownsNames bool
	// tell gives a pod what tells it from its fellows. It may be nil.
	tell func(pod *v1.Pod, index string)
	// claims are those that each pod gets one of.
	claims []v1.PersistentVolumeClaim
}

type controllerSpec interface {
	// pods also says which fields are not honoured.
	pods(name string) (pods group, ignored map[string]bool, err error)
}

func addController[S controllerSpec](b *builder, from origin, text []byte) error {
	object, err := decode[struct {
		metav1.TypeMeta `json:",inline"`
		Metadata        metav1.ObjectMeta `json:"metadata"`
		Spec            S                 `json:"spec"`
		Status          unread            `json:"status"`
	}](text)
	if err != nil {
		return err
	}
	g, ignored, err := object.Spec.pods(from.name)
	if err != nil {
		return err
	}
	b.notes.fields(noController, from, ignored)
	g.origin, g.template.UID = from, ""
	return b.addGroup(g)
}

type commonSpec struct {
	Selector unread             `json:"selector"` // nothing is adopted, so the template's labels say it all
	Template v1.PodTemplateSpec `json:"template"`
}

// lasting is for pods that run for good.
func (s commonSpec) lasting(replicas *int32) (group, error) {
	g := group{template: s.Template, count: ptr.Deref(replicas, 1)}
	switch policy := s.Template.Spec.RestartPolicy; {
	case g.count < 0:
		return g, errors.New("spec.replicas: must not be negative")
	case policy != "" && policy != v1.RestartPolicyAlways:
		return g, errors.New("spec.template.spec.restartPolicy: must be Always")
	}
	return g, nil
}

type replicaSetSpec struct {
	commonSpec      `json:",inline"`
	Replicas        *int32 `json:"replicas"`
	MinReadySeconds unread `json:"minReadySeconds"`
}

func (s replicaSetSpec) pods(string) (group, map[string]bool, error) {
	g, err := s.lasting(s.Replicas)
	return g, map[string]bool{"minReadySeconds": isSet(s.MinReadySeconds)}, err
}

type deploymentSpec struct {
	replicaSetSpec          `json:",inline"`
	Strategy                unread `json:"strategy"`
	RevisionHistoryLimit    unread `json:"revisionHistoryLimit"`
	Paused                  unread `json:"paused"`
	ProgressDeadlineSeconds unread `json:"progressDeadlineSeconds"`
}

func (s deploymentSpec) pods(string) (group, map[string]bool, error) {
	g, err := s.lasting(s.Replicas)
	return g, map[string]bool{
		"minReadySeconds": isSet(s.MinReadySeconds), "strategy": isSet(s.Strategy), "revisionHistoryLimit": isSet(s.RevisionHistoryLimit),
		"paused": isSet(s.Paused), "progressDeadlineSeconds": isSet(s.ProgressDeadlineSeconds),
	}, err
}

type daemonSetSpec struct {
	commonSpec           `json:",inline"`
	MinReadySeconds      unread `json:"minReadySeconds"`
	UpdateStrategy       unread `json:"updateStrategy"`
	RevisionHistoryLimit unread `json:"revisionHistoryLimit"`
}

func (s daemonSetSpec) pods(string) (group, map[string]bool, error) {
	g, err := s.lasting(nil)
	return g, s.ignored(), err
}

func (s daemonSetSpec) ignored() map[string]bool {
	return map[string]bool{
		"minReadySeconds": isSet(s.MinReadySeconds), "updateStrategy": isSet(s.UpdateStrategy), "revisionHistoryLimit": isSet(s.RevisionHistoryLimit),
	}
}

type statefulSetSpec struct {
	daemonSetSpec        `json:",inline"`
	Replicas             *int32                     `json:"replicas"`
	ServiceName          string                     `json:"serviceName"`
	VolumeClaimTemplates []v1.PersistentVolumeClaim `json:"volumeClaimTemplates"`
	PodManagementPolicy  string                     `json:"podManagementPolicy"`
	RetentionPolicy      unread                     `json:"persistentVolumeClaimRetentionPolicy"`
	Ordinals             struct {
		Start uint16 `json:"start"`
	} `json:"ordinals"`
}

func (s statefulSetSpec) pods(string) (group, map[string]bool, error) {
	g, err := s.lasting(s.Replicas)
	g.first, g.ownsNames, g.claims = int32(s.Ordinals.Start), true, s.VolumeClaimTemplates
	g.tell = func(pod *v1.Pod, index string) {
		pod.Spec.Hostname, pod.Spec.Subdomain = pod.Name, s.ServiceName
		metav1.SetMetaDataLabel(&pod.ObjectMeta, "statefulset.kubernetes.io/pod-name", pod.Name)
		metav1.SetMetaDataLabel(&pod.ObjectMeta, "apps.kubernetes.io/pod-index", index)
	}
	ignored := s.ignored()
	ignored["persistentVolumeClaimRetentionPolicy"] = isSet(s.RetentionPolicy)
	ignored["the order of its pods"] = g.count > 1 && s.PodManagementPolicy != "Parallel"
	return g, ignored, err
}

type jobSpec struct {
	commonSpec              `json:",inline"`
	Parallelism             *int32 `json:"parallelism"`
	Completions             *int32 `json:"completions"`
	CompletionMode          string `json:"completionMode"`
	ActiveDeadlineSeconds   *int64 `json:"activeDeadlineSeconds"`
	Suspend                 bool   `json:"suspend"`
	BackoffLimit            *int32 `json:"backoffLimit"`
	ManualSelector          unread `json:"manualSelector"`
	BackoffLimitPerIndex    unread `json:"backoffLimitPerIndex"`
	MaxFailedIndexes        unread `json:"maxFailedIndexes"`
	PodFailurePolicy        unread `json:"podFailurePolicy"`
	SuccessPolicy           unread `json:"successPolicy"`
	PodReplacementPolicy    unread `json:"podReplacementPolicy"`
	TTLSecondsAfterFinished unread `json:"ttlSecondsAfterFinished"`
	ManagedBy               unread `json:"managedBy"`
	Scheduling              unread `json:"scheduling"`
}

// pods gives a Job one pod for each completion, all at once.
func (s jobSpec) pods(name string) (group, map[string]bool, error) {
	parallelism, policy, indexed := ptr.Deref(s.Parallelism, 1), s.Template.Spec.RestartPolicy, s.CompletionMode == "Indexed"
	g := group{template: s.Template, count: ptr.Deref(s.Completions, parallelism)}
	switch {
	case g.count < 0 || parallelism < 0:
		return g, nil, errors.New("spec.completions and spec.parallelism must not be negative")
	case policy != v1.RestartPolicyNever && policy != v1.RestartPolicyOnFailure:
		return g, nil, errors.New("spec.template.spec.restartPolicy: must be Never or OnFailure")
	case !indexed && s.CompletionMode != "" && s.CompletionMode != "NonIndexed":
		return g, nil, errors.New("spec.completionMode: must be Indexed or NonIndexed")
	case s.Suspend || parallelism == 0:
		g.count = 0
	}
	if own := g.template.Spec.ActiveDeadlineSeconds; s.ActiveDeadlineSeconds != nil && (own == nil || *s.ActiveDeadlineSeconds < *own) {
		g.template.Spec.ActiveDeadlineSeconds = s.ActiveDeadlineSeconds
	}
	g.tell = func(pod *v1.Pod, index string) {
		metav1.SetMetaDataLabel(&pod.ObjectMeta, "job-name", name)
		metav1.SetMetaDataLabel(&pod.ObjectMeta, "batch.kubernetes.io/job-name", name)
		if indexed {
			tellIndex(pod, name, index)
		}
	}
	return g, map[string]bool{
		"parallelism":          g.count > parallelism,
		"backoffLimit":         s.BackoffLimit != nil && (*s.BackoffLimit > 0 || policy == v1.RestartPolicyOnFailure),
		"backoffLimitPerIndex": isSet(s.BackoffLimitPerIndex), "maxFailedIndexes": isSet(s.MaxFailedIndexes),
		"podFailurePolicy": isSet(s.PodFailurePolicy), "successPolicy": isSet(s.SuccessPolicy), "podReplacementPolicy": isSet(s.PodReplacementPolicy),
		"ttlSecondsAfterFinished": isSet(s.TTLSecondsAfterFinished), "managedBy": isSet(s.ManagedBy), "scheduling": isSet(s.Scheduling),
	}, nil
}

func tellIndex(pod *v1.Pod, job, index string) {
	const key, variable = "batch.kubernetes.io/job-completion-index", "JOB_COMPLETION_INDEX"
	pod.Spec.Hostname = job + "-" + index
	metav1.SetMetaDataLabel(&pod.ObjectMeta, key, index)
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, index)
	for c := range podspec.Containers(pod) {
		if !slices.ContainsFunc(c.Env, func(env v1.EnvVar) bool { return env.Name == variable }) {
			c.Env = append(c.Env, v1.EnvVar{Name: variable, Value: index})
		}
	}
}

// replica is one of the group's pods, as it would be written.
func (g *group) replica(name string, index int32) *v1.Pod {
	template := g.template.DeepCopy()
	pod := &v1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	pod.Namespace, pod.Name = g.namespace, name
	for _, claim := range g.claims {
		pod.Spec.Volumes = append(slices.DeleteFunc(pod.Spec.Volumes, func(v v1.Volume) bool { return v.Name == claim.Name }), v1.Volume{
			Name: claim.Name, VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: claimOf(claim, name)}},
		})
	}
	if g.tell != nil {
		g.tell(pod, strconv.Itoa(int(index)))
	}
	return pod
}

func claimOf(template v1.PersistentVolumeClaim, pod string) string {
	return fmt.Sprintf("%s-%s", template.Name, pod)
}
