// Package manifest does for static pods what the API server does for the others: it decodes, defaults and
// validates them. It does no I/O.
package manifest

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"cleat/internal/base/yamlfile"
	"cleat/internal/pod/podspec"
)

// MaxPods is the most pods that one file may hold.
const MaxPods = 1000

// Pods turns the JSON documents of one file into pods as the node runs them, named for the node. They have no UID,
// unless the file gives one. One bad pod spoils the file. The error names the field and the cause, but not the file.
// The paths of fields that a pod does not have come with the pods.
func Pods(documents [][]byte, nodeName string) (pods []*v1.Pod, unknown []string, err error) {
	d := decoder{nodeName: nodeName}
	pods, err = d.file(documents)
	return pods, d.unknown, err
}

type decoder struct {
	nodeName string
	unknown  []string
}

func (d *decoder) file(documents [][]byte) ([]*v1.Pod, error) {
	if len(documents) == 0 {
		return nil, errors.New("it is empty; to run nothing, remove it or make it a PodList without items")
	}
	var pods []*v1.Pod
	names := map[string]bool{}
	for i, text := range documents {
		more, err := d.document(text)
		if err != nil && len(documents) > 1 {
			err = fmt.Errorf("document %d: %w", i+1, err)
		}
		if err != nil {
			return nil, err
		}
		for _, pod := range more {
			if names[podspec.FullName(pod)] {
				return nil, fmt.Errorf("metadata.name: pod %s is defined twice", podspec.FullName(pod))
			}
			names[podspec.FullName(pod)] = true
		}
		if pods = append(pods, more...); len(pods) > MaxPods {
			return nil, errTooMany
		}
	}
	return pods, nil
}

var errTooMany = fmt.Errorf("it holds more than the limit of %d pods", MaxPods)

func (d *decoder) document(text []byte) ([]*v1.Pod, error) {
	var kind metav1.TypeMeta
	if _, err := yamlfile.Decode(text, &kind); err != nil {
		return nil, err
	}
	// Upstream takes these two keys in any letter case, as this call does, and Talos relies on that.
	if err := json.Unmarshal(text, &kind); err != nil {
		return nil, errors.New("apiVersion and kind must be text")
	}
	switch {
	case kind.Kind != "Pod" && kind.Kind != "PodList" && kind.Kind != "List":
		return nil, fmt.Errorf("kind: must be Pod, PodList or List, not %.64q", kind.Kind)
	case kind.APIVersion != "v1":
		return nil, fmt.Errorf("apiVersion: must be v1, not %.64q", kind.APIVersion)
	case kind.Kind == "Pod":
		pod, err := d.pod(text)
		return []*v1.Pod{pod}, err
	}
	var list struct {
		metav1.TypeMeta `json:",inline"`
		Metadata        metav1.ListMeta   `json:"metadata"`
		Items           []json.RawMessage `json:"items"`
	}
	unknown, err := yamlfile.Decode(text, &list)
	switch d.note(unknown); {
	case err != nil:
		return nil, err
	case list.Items == nil: // also what a half-written list looks like
		return nil, errors.New("items: Required value: to run nothing, write items: []")
	case len(list.Items) > MaxPods:
		return nil, errTooMany
	}
	pods := make([]*v1.Pod, len(list.Items))
	for i, item := range list.Items {
		if pods[i], err = d.pod(item); err != nil {
			return nil, fmt.Errorf("items[%d]: %w", i, err)
		}
	}
	return pods, nil
}

func (d *decoder) note(unknown []string) {
	for _, path := range unknown {
		if !strings.EqualFold(path, "apiVersion") && !strings.EqualFold(path, "kind") {
			d.unknown = append(d.unknown, path)
		}
	}
}

func (d *decoder) pod(text []byte) (*v1.Pod, error) {
	var written v1.Pod
	unknown, err := yamlfile.Decode(text, &written)
	switch d.note(unknown); {
	case err != nil:
		return nil, err
	case written.Kind != "" && written.Kind != "Pod":
		return nil, fmt.Errorf("kind: must be Pod, not %.64q", written.Kind)
	case written.Name == "":
		return nil, field.Required(field.NewPath("metadata", "name"), "")
	}
	written.Name += "-" + d.nodeName
	return complete(&written, d.nodeName, checker{})
}

// WithObjects defaults and validates a pod whose manifest comes with the ConfigMaps and Secrets that it refers to.
// The result shares its parts with the argument.
func WithObjects(written *v1.Pod, nodeName string) (*v1.Pod, error) {
	return complete(written, nodeName, checker{hasObjects: true})
}

func complete(written *v1.Pod, nodeName string, k checker) (*v1.Pod, error) {
	// What only a server may set is left behind, so that a saved copy of an API object is a valid manifest.
	pod := &v1.Pod{Spec: written.Spec, ObjectMeta: metav1.ObjectMeta{
		Name: written.Name, Namespace: written.Namespace, UID: written.UID,
		Labels: written.Labels, Annotations: written.Annotations, Finalizers: written.Finalizers,
	}}
	for _, key := range ownAnnotations {
		delete(pod.Annotations, key)
	}
	pod.Spec.NodeName = nodeName
	Default(pod)
	k.pod(pod)
	if err := k.err(); err != nil {
		return nil, err
	}
	return pod, nil
}

// err names the first fault, if there is one.
func (k *checker) err() error {
	if len(k.faults) == 0 {
		return nil
	}
	return fmt.Errorf("%.1000s%s", k.faults[0].Error(), andMore(len(k.faults)-1))
}

var ownAnnotations = []string{
	podspec.SourceAnnotation, podspec.SeenAnnotation, podspec.HashAnnotation, podspec.ManifestAnnotation, v1.MirrorPodAnnotationKey,
}

func andMore(n int) string {
	if n == 0 {
		return ""
	}
	return fmt.Sprintf(" (and %d more)", n)
}

// Digest is the same for two results of Pods if they mean the same, however their files were written.
func Digest(pod *v1.Pod) string {
	text, _ := json.Marshal(pod) //nolint:errchkjson // it was decoded from JSON
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:16])
}
