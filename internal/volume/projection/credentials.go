package projection

import (
	"cmp"
	"context"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/atomicdir"
)

var credentials = podspec.Dependency{Kind: podspec.OnCredentials}

func (b *builder) addToken(ctx context.Context, source *v1.ServiceAccountTokenProjection) error {
	token, refreshAt, err := b.Objects.Token(ctx, b.pod, source.Audience, source.ExpirationSeconds)
	if err != nil {
		return err
	}
	b.refreshAt = Earlier(b.refreshAt, refreshAt)
	return b.addCredential(source.Path, []byte(token))
}

func (b *builder) addCertificate(ctx context.Context, index int, source *v1.PodCertificateProjection) error {
	key, chain, err := b.Certificates.Credential(ctx, b.pod, b.name, index, source)
	if err != nil {
		return podspec.Awaiting(credentials, "", "getting a certificate from signer %q: %v", source.SignerName, err)
	}
	for path, content := range map[string][]byte{
		source.CredentialBundlePath: slices.Concat(key, chain),
		source.KeyPath:              key,
		source.CertificateChainPath: chain,
	} {
		if path == "" {
			continue
		}
		if err := b.addCredential(path, content); err != nil {
			return err
		}
	}
	return nil
}

// addCredential keeps a file from other users whenever the pod says who has to read it.
func (b *builder) addCredential(path string, content []byte) error {
	file := atomicdir.File{Data: content, Mode: b.mode(nil), User: soleUser(b.pod)}
	if file.User != nil || FSGroup(b.pod) != nil {
		file.Mode = 0o600
	}
	return b.files.Add(path, file)
}

// FSGroup is the group that owns the pod's volumes, or nil.
func FSGroup(pod *v1.Pod) *int64 {
	return ptr.Deref(pod.Spec.SecurityContext, v1.PodSecurityContext{}).FSGroup
}

// soleUser is the user that the spec has every container run as, or nil. In a user namespace it needs
// no translation, because the runtime maps IDs on the mount.
func soleUser(pod *v1.Pod) *int64 {
	var sole *int64
	fallback := ptr.Deref(pod.Spec.SecurityContext, v1.PodSecurityContext{}).RunAsUser
	for c := range podspec.Containers(pod) {
		user := cmp.Or(ptr.Deref(c.SecurityContext, v1.SecurityContext{}).RunAsUser, fallback)
		if user == nil || sole != nil && *sole != *user {
			return nil
		}
		sole = user
	}
	return sole
}
