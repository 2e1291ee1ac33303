// Package projection works out the files of the volumes that show API objects. ConfigMap, Secret and downward API
// volumes are treated as projected volumes with one source, so that each rule is written once.
package projection

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/atomicdir"
)

// Objects gives the API objects that pods name. A missing one is the API's NotFound error.
type Objects interface {
	ConfigMapFor(ctx context.Context, pod *v1.Pod, name string) (*v1.ConfigMap, error)
	SecretFor(ctx context.Context, pod *v1.Pod, name string) (*v1.Secret, error)
	Token(ctx context.Context, pod *v1.Pod, audience string, expirationSeconds *int64) (string, time.Time, error)
}

// Bundles gives the trust anchors that a source selects, as PEM, and follows them for the pod until Release.
type Bundles interface {
	Anchors(ctx context.Context, pod *v1.Pod, source *v1.ClusterTrustBundleProjection) ([]byte, error)
	Release(uid types.UID)
}

// Certificates gives the key and chain, as PEM, of the source at that index of that volume,
// and renews them until Release.
type Certificates interface {
	Credential(ctx context.Context, pod *v1.Pod, volume string, index int, source *v1.PodCertificateProjection) (key, chain []byte, err error)
	Release(uid types.UID)
}

// Sources is where content comes from.
type Sources struct {
	Objects      Objects
	Bundles      Bundles
	Certificates Certificates
	// Allocatable stands in for the limits that a container does not set.
	Allocatable v1.ResourceList
}

// Of returns the volume as a projected one, or nil if it shows no API object.
func Of(volume *v1.Volume) *v1.ProjectedVolumeSource {
	single := func(mode *int32, source v1.VolumeProjection) *v1.ProjectedVolumeSource {
		return &v1.ProjectedVolumeSource{DefaultMode: mode, Sources: []v1.VolumeProjection{source}}
	}
	if s := volume.ConfigMap; s != nil {
		return single(s.DefaultMode, v1.VolumeProjection{ConfigMap: &v1.ConfigMapProjection{
			LocalObjectReference: s.LocalObjectReference, Items: s.Items, Optional: s.Optional,
		}})
	}
	if s := volume.Secret; s != nil {
		return single(s.DefaultMode, v1.VolumeProjection{Secret: &v1.SecretProjection{
			LocalObjectReference: v1.LocalObjectReference{Name: s.SecretName}, Items: s.Items, Optional: s.Optional,
		}})
	}
	if s := volume.DownwardAPI; s != nil {
		return single(s.DefaultMode, v1.VolumeProjection{DownwardAPI: &v1.DownwardAPIProjection{Items: s.Items}})
	}
	return volume.Projected
}

// Check reports whether the objects and keys that the volume needs exist. It asks for nothing to be issued.
func (s *Sources) Check(ctx context.Context, pod *v1.Pod, volume *v1.Volume) error {
	b := s.builder(pod, volume)
	for i, source := range b.volume.Sources {
		if source.ServiceAccountToken == nil && source.PodCertificate == nil {
			if err := b.add(ctx, i); err != nil {
				return err
			}
		}
	}
	return nil
}

// Files returns the volume's content, and when a token in it has to be replaced, if ever.
// Where sources name the same path, the later one wins.
func (s *Sources) Files(ctx context.Context, pod *v1.Pod, volume *v1.Volume) (atomicdir.Files, time.Time, error) {
	b := s.builder(pod, volume)
	for i := range b.volume.Sources {
		if err := b.add(ctx, i); err != nil {
			return nil, time.Time{}, err
		}
	}
	return b.files, b.refreshAt, nil
}

// Earlier returns the earlier of two times, where zero means never.
func Earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

type builder struct {
	*Sources
	pod       *v1.Pod
	name      string
	volume    *v1.ProjectedVolumeSource
	files     atomicdir.Files
	refreshAt time.Time
}

func (s *Sources) builder(pod *v1.Pod, volume *v1.Volume) *builder {
	return &builder{Sources: s, pod: pod, name: volume.Name, volume: Of(volume), files: atomicdir.Files{}}
}

func (b *builder) add(ctx context.Context, index int) error {
	switch source := &b.volume.Sources[index]; {
	case source.ConfigMap != nil:
		return b.addConfigMap(ctx, source.ConfigMap)
	case source.Secret != nil:
		return b.addSecret(ctx, source.Secret)
	case source.DownwardAPI != nil:
		return b.addDownward(source.DownwardAPI.Items)
	case source.ServiceAccountToken != nil:
		return b.addToken(ctx, source.ServiceAccountToken)
	case source.ClusterTrustBundle != nil:
		anchors, err := b.Bundles.Anchors(ctx, b.pod, source.ClusterTrustBundle)
		if err != nil {
			return podspec.Awaiting(credentials, "", "%v", err)
		}
		return b.addCredential(source.ClusterTrustBundle.Path, anchors)
	case source.PodCertificate != nil:
		return b.addCertificate(ctx, index, source.PodCertificate)
	}
	return nil // the API allows an empty source
}

func (b *builder) mode(own *int32) fs.FileMode {
	mode := ptr.Deref(own, ptr.Deref(b.volume.DefaultMode, v1.ProjectedVolumeSourceDefaultMode))
	return fs.FileMode(mode) & fs.ModePerm
}

func (b *builder) addConfigMap(ctx context.Context, source *v1.ConfigMapProjection) error {
	object, err := b.Objects.ConfigMapFor(ctx, b.pod, source.Name)
	data := map[string][]byte{}
	if err == nil {
		for key, value := range object.Data {
			data[key] = []byte(value)
		}
		maps.Copy(data, object.BinaryData)
	}
	return b.addKeys(podspec.Dependency{Kind: podspec.OnConfigMap, Name: source.Name}, data, err, source.Items, source.Optional)
}

func (b *builder) addSecret(ctx context.Context, source *v1.SecretProjection) error {
	object, err := b.Objects.SecretFor(ctx, b.pod, source.Name)
	var data map[string][]byte
	if err == nil {
		data = object.Data
	}
	return b.addKeys(podspec.Dependency{Kind: podspec.OnSecret, Name: source.Name}, data, err, source.Items, source.Optional)
}

func (b *builder) addKeys(source podspec.Dependency, data map[string][]byte, lookup error, items []v1.KeyToPath, optional *bool) error {
	object := fmt.Sprintf("%s %q", strings.ToLower(string(source.Kind)), source.Name)
	required := !ptr.Deref(optional, false)
	switch missing := apierrors.IsNotFound(lookup); {
	case missing && required:
		return podspec.Awaiting(source, podspec.ObjectMissing, "%s not found", object)
	case !missing && lookup != nil:
		return fmt.Errorf("%s: %w", object, lookup)
	}
	if len(items) == 0 {
		items = make([]v1.KeyToPath, 0, len(data))
		for key := range data {
			items = append(items, v1.KeyToPath{Key: key, Path: key})
		}
	}
	for _, item := range items {
		if value, ok := data[item.Key]; ok {
			if err := b.files.Add(item.Path, atomicdir.File{Data: value, Mode: b.mode(item.Mode)}); err != nil {
				return err
			}
		} else if required {
			return podspec.Awaiting(source, podspec.KeyMissing, "%s has no key %q", object, item.Key)
		}
	}
	return nil
}

func (b *builder) addDownward(items []v1.DownwardAPIVolumeFile) error {
	for _, item := range items {
		var value string
		var err error
		switch {
		case item.FieldRef != nil:
			value, err = podspec.FieldValue(b.pod, item.FieldRef.FieldPath)
		case item.ResourceFieldRef != nil:
			value, err = podspec.ResourceValue(b.pod, item.ResourceFieldRef.ContainerName, item.ResourceFieldRef, b.Allocatable)
		default:
			err = errors.New("it has neither a fieldRef nor a resourceFieldRef")
		}
		if err != nil {
			return fmt.Errorf("file %q: %w", item.Path, err)
		}
		if err := b.files.Add(item.Path, atomicdir.File{Data: []byte(value), Mode: b.mode(item.Mode)}); err != nil {
			return err
		}
	}
	return nil
}
