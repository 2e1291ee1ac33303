// Package workload turns the manifests that people write for a cluster into what one node can run without any: static
// pods, and the objects that they refer to. It does once what controllers would keep doing. It does no I/O.
package workload

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"

	"cleat/internal/base/yamlfile"
	"cleat/internal/staticpod/manifest"
)

// File is the documents of one file or stream, as JSON.
type File struct {
	Name      string
	Documents [][]byte
}

// Options describe the node.
type Options struct {
	NodeName string
	// ClaimsDir has a folder for each claim.
	ClaimsDir string
}

// Set is what some files ask for.
type Set struct {
	// Pods are ready for the fleet. An unchanged pod has the same UID in every Set.
	Pods       []*v1.Pod
	ConfigMaps []*v1.ConfigMap
	Secrets    []*v1.Secret
	// Services have no address until Addresses.Assign gives them one.
	Services []*v1.Service
	// Folders stand in for claims. They must exist before the pods start.
	Folders []string
	// Owners gives, by a pod's full name, the name of the object that it comes from.
	Owners map[string]string
	// Notes name all that is not honoured, one line for each reason.
	Notes []string
}

// origin is one object, and where it was written.
type origin struct{ file, kind, namespace, name string }

func (o origin) String() string {
	return o.kind + " " + Label(o.namespace, o.name)
}

func (o origin) fault(err error) error { return fmt.Errorf("%s: %.300s: %w", o.file, o, err) }

// Label is a name as people say it: without the default namespace.
func Label(namespace, name string) string {
	return strings.TrimPrefix(namespace+"/", metav1.NamespaceDefault+"/") + name
}

type builder struct {
	Options
	set       Set
	definedIn map[origin]string // by an origin without its file
	groups    []group
	notes     notes
	// These count towards the limits.
	replicas, podBytes, servicePorts int
}

// Build takes all of the files or none. Its error names the file, the object and the field, and quotes no Secret.
func Build(files []File, options Options) (*Set, error) {
	b := &builder{Options: options, set: Set{Owners: map[string]string{}}, definedIn: map[origin]string{}}
	for _, file := range files {
		for i, text := range file.Documents {
			place := file.Name
			if len(file.Documents) > 1 {
				place = fmt.Sprintf("%s: document %d", file.Name, i+1)
			}
			if err := b.document(place, text, metav1.TypeMeta{}); err != nil {
				return nil, err
			}
		}
	}
	if err := b.makePods(); err != nil {
		return nil, err
	}
	b.set.Notes = b.notes.lines()
	return &b.set, nil
}

// kind is one that means something on a node.
type kind struct {
	apiVersion string
	add        func(b *builder, from origin, text []byte) error
}

var kinds = map[string]kind{
	"Pod":                   {"v1", (*builder).addPod},
	"ConfigMap":             {"v1", (*builder).addConfigMap},
	"Secret":                {"v1", (*builder).addSecret},
	"Service":               {"v1", (*builder).addService},
	"PersistentVolumeClaim": {"v1", (*builder).addClaim},
	"ReplicationController": {"v1", addController[replicaSetSpec]},
	"ReplicaSet":            {"apps/v1", addController[replicaSetSpec]},
	"Deployment":            {"apps/v1", addController[deploymentSpec]},
	"StatefulSet":           {"apps/v1", addController[statefulSetSpec]},
	"DaemonSet":             {"apps/v1", addController[daemonSetSpec]},
	"Job":                   {"batch/v1", addController[jobSpec]},
}

// document adds one object or list. The items of a list such as PodList need not say what they are: that is implied.
func (b *builder) document(place string, text []byte, implied metav1.TypeMeta) error {
	var head struct {
		metav1.TypeMeta `json:",inline"`
		Metadata        struct {
			Name         string `json:"name"`
			GenerateName string `json:"generateName"`
			Namespace    string `json:"namespace"`
		} `json:"metadata"`
		Items json.RawMessage `json:"items"`
	}
	// Decoding goes on past a value of the wrong type, which is no fault in a kind that is skipped.
	_, headErr := yamlfile.Decode(text, &head)
	version, meta := cmp.Or(head.APIVersion, implied.APIVersion), head.Metadata
	from := origin{
		place, cmp.Or(head.Kind, implied.Kind), cmp.Or(meta.Namespace, metav1.NamespaceDefault), cmp.Or(meta.Name, strings.TrimRight(meta.GenerateName, "-.")),
	}
	item, isList := strings.CutSuffix(from.kind, "List")
	known, taken := kinds[from.kind]
	// Only a custom resource has a dot in its group. It may be called Service or Job, and is neither.
	isCustom := strings.Contains(schema.FromAPIVersionAndKind(version, from.kind).Group, ".")
	for name := range kinds {
		if !taken && !isCustom && strings.EqualFold(name, from.kind) { // to skip it would mislead
			return fmt.Errorf("%s: kind: must be %s, not %q", place, name, from.kind)
		}
	}
	switch {
	case version == "" || from.kind == "":
		return fmt.Errorf("%s: this is no Kubernetes object: it needs both apiVersion and kind", place)
	case isList && !isCustom:
		return b.list(place, head.Items, metav1.TypeMeta{APIVersion: version, Kind: item})
	case !taken || isCustom:
		b.notes.add(skipped, strings.TrimSpace(from.String()))
		return nil
	case headErr != nil:
		return fmt.Errorf("%s: %w", place, headErr)
	case version != known.apiVersion:
		return from.fault(fmt.Errorf("apiVersion: must be %s, not %.64q", known.apiVersion, version))
	}
	if err := b.define(from); err != nil {
		return err
	}
	if err := known.add(b, from, text); err != nil {
		return from.fault(err)
	}
	return nil
}

func (b *builder) list(place string, text json.RawMessage, implied metav1.TypeMeta) error {
	var items []json.RawMessage
	if json.Unmarshal(text, &items) != nil || items == nil { // also what a half-written list looks like
		return fmt.Errorf("%s: items: must be a list; to run nothing, write items: []", place)
	}
	for i, item := range items {
		if err := b.document(fmt.Sprintf("%s: items[%d]", place, i), item, implied); err != nil {
			return err
		}
	}
	return nil
}

// define checks an object's name, which becomes part of paths, and that no other has it.
func (b *builder) define(from origin) error {
	if from.name == "" {
		return fmt.Errorf("%s: %s: metadata.name: Required value", from.file, from.kind)
	}
	if err := cmp.Or(spelt("metadata.name", from.name, validation.IsDNS1123Subdomain), spelt("metadata.namespace", from.namespace, validation.IsDNS1123Label)); err != nil {
		return from.fault(err)
	}
	key := origin{"", from.kind, from.namespace, from.name}
	if other, taken := b.definedIn[key]; taken {
		return fmt.Errorf("%s: metadata.name: %s is also in %s", from.file, from, other)
	}
	b.definedIn[key] = from.file
	return nil
}

func spelt(path, value string, complaints func(string) []string) error {
	if all := complaints(value); len(all) > 0 {
		return fmt.Errorf("%s: %s", path, all[0])
	}
	return nil
}

// decode refuses a field that the kind does not have, as kubectl does.
func decode[T any](text []byte) (*T, error) {
	object := new(T)
	unknown, err := yamlfile.Decode(text, object)
	if len(unknown) > 0 {
		err = errors.Join(err, fmt.Errorf("unknown field %.300q", slices.Min(unknown)))
	}
	return object, err
}

func (b *builder) addConfigMap(from origin, text []byte) error {
	object, err := decode[v1.ConfigMap](text)
	if err != nil {
		return err
	}
	object.Namespace, object.Name, b.set.ConfigMaps = from.namespace, from.name, append(b.set.ConfigMaps, object)
	return manifest.ConfigMap(object)
}

func (b *builder) addSecret(from origin, text []byte) error {
	object, err := decode[v1.Secret](text)
	if err != nil {
		return err
	}
	object.Namespace, object.Name, b.set.Secrets = from.namespace, from.name, append(b.set.Secrets, object)
	return manifest.Secret(object)
}
