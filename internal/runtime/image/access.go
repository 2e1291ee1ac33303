package image

import (
	"fmt"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/base/sched"
	"cleat/internal/runtime/image/credential"
)

// maxProofs bounds a record on a node where Secrets come and go. A pod whose proof was dropped pulls again.
const maxProofs = 100

// proofs says who has shown that they can pull an image, by the repository name that they used.
type proofs = map[string]v1beta1.ImagePullCredentials

// access decides which pods may use an image that the node already has.
type access struct {
	policy    v1beta1.ImagePullCredentialsVerificationPolicy
	allowlist []string
	files     recordFiles
	writing   chan struct{} // held while a change goes to disk, so that readers need not wait for one

	mu      sync.Mutex
	pulled  map[string]proofs  // by image ID; values are replaced, never changed
	pulling map[string]*intent // by tagged name
}

// intent stands for pulls with a pod's own credentials whose outcome is not yet recorded.
type intent struct {
	full      string
	running   int
	unsettled bool // one ended, perhaps in a crash, without a record
}

func openAccess(options Options) (*access, error) {
	a := &access{
		policy: options.ImagePullCredentialsVerificationPolicy, allowlist: options.PreloadedImagesVerificationAllowlist,
		files: recordFiles(options.Root), writing: make(chan struct{}, 1), pulling: map[string]*intent{},
	}
	for _, pattern := range a.allowlist {
		sample := strings.TrimSuffix(pattern, "/*")
		if sample != pattern {
			sample += "/any"
		}
		if n, err := parseName(sample); err != nil || n.short != sample {
			return nil, fmt.Errorf("preloadedImagesVerificationAllowlist: %q must be a repository without a tag, and may end in /*", pattern)
		}
	}
	pulled, pulling, err := a.files.load()
	a.pulled = pulled
	for _, tagged := range pulling {
		if n, err := parseName(tagged); err == nil {
			a.pulling[tagged] = &intent{full: n.full, unsettled: true}
		}
	}
	return a, err
}

// allows looks for the pod's credentials only if the answer depends on them.
func (a *access) allows(image *runtimeapi.Image, n name, credentials func() []credential.Credential) bool {
	if a.policy == v1beta1.NeverVerify || a.policy == v1beta1.NeverVerifyAllowlistedImages && a.allowlisted(n) {
		return true
	}
	known, preloaded := a.lookUp(image)
	if preloaded {
		return a.policy == v1beta1.NeverVerifyPreloadedImages
	}
	var shown []v1beta1.ImagePullCredentials
	for short, proof := range known {
		if other, err := parseName(short); err == nil && other.repository == n.repository {
			if proof.NodePodsAccessible {
				return true
			}
			shown = append(shown, proof)
		}
	}
	for _, proof := range shown {
		if slices.ContainsFunc(credentials(), func(c credential.Credential) bool { return proves(proof, c) }) {
			return true
		}
	}
	return false
}

// lookUp counts an image as preloaded if no pull has brought it, and none may be bringing it.
func (a *access) lookUp(image *runtimeapi.Image) (known proofs, preloaded bool) {
	names := slices.Concat(image.GetRepoTags(), image.GetRepoDigests())
	a.mu.Lock()
	defer a.mu.Unlock()
	if known, recorded := a.pulled[recordKey(image.GetId())]; recorded {
		return known, false
	}
	for _, pull := range a.pulling {
		if slices.Contains(names, pull.full) {
			return nil, false
		}
	}
	return nil, true
}

// allowlisted goes by the name as it is written: only the runtime knows which registry a short one means.
func (a *access) allowlisted(n name) bool {
	return slices.ContainsFunc(a.allowlist, func(pattern string) bool {
		if prefix, isGlob := strings.CutSuffix(pattern, "*"); isGlob {
			return strings.HasPrefix(n.short, prefix)
		}
		return pattern == n.short
	})
}

// proves accepts the same login from any Secret, and any login from the same Secret, which may have been rotated.
func proves(proof v1beta1.ImagePullCredentials, c credential.Credential) bool {
	if c.Account != nil {
		return slices.Contains(proof.KubernetesServiceAccounts, accountProof(c))
	}
	return c.Secret != nil && slices.ContainsFunc(proof.KubernetesSecrets, func(secret v1beta1.ImagePullSecret) bool {
		return secret.CredentialHash == c.Hash() || secret.UID == string(c.Secret.UID) && secret.Namespace == c.Secret.Namespace
	})
}

func accountProof(c credential.Credential) v1beta1.ImagePullServiceAccount {
	return v1beta1.ImagePullServiceAccount{UID: string(c.Account.UID), Namespace: c.Account.Namespace, Name: c.Account.Name}
}

// grant records that the credential pulled the image.
func (a *access) grant(id string, n name, c credential.Credential) error {
	return a.update(id, func(known proofs) {
		proof := known[n.short]
		switch {
		case proof.NodePodsAccessible || !c.Restricted():
			proof = v1beta1.ImagePullCredentials{NodePodsAccessible: true}
		case c.Account != nil:
			proof.KubernetesServiceAccounts = including(proof.KubernetesServiceAccounts, accountProof(c))
		default:
			proof.KubernetesSecrets = including(proof.KubernetesSecrets, v1beta1.ImagePullSecret{
				UID: string(c.Secret.UID), Namespace: c.Secret.Namespace, Name: c.Secret.Name, CredentialHash: c.Hash(),
			})
		}
		known[n.short] = proof
	})
}

func including[T comparable](list []T, item T) []T {
	if slices.Contains(list, item) {
		return list
	}
	return slices.Concat(list[max(0, len(list)+1-maxProofs):], []T{item})
}

// restrict records that the image was pulled, by nobody known.
func (a *access) restrict(id string) error { return a.update(id, func(proofs) {}) }

func (a *access) takeTurn() (done func()) {
	a.writing <- struct{}{}
	return func() { <-a.writing }
}

func (a *access) update(id string, change func(proofs)) error {
	defer sched.Unrecoverable()
	defer a.takeTurn()()
	old, recorded := a.pulled[recordKey(id)] // only the holder of the turn writes the map
	updated := proofs{}
	maps.Copy(updated, old)
	if change(updated); recorded && reflect.DeepEqual(old, updated) {
		return nil
	}
	a.mu.Lock()
	a.pulled[recordKey(id)] = updated
	a.mu.Unlock()
	return a.files.putPulled(id, updated)
}

func (a *access) intend(n name) error {
	defer sched.Unrecoverable()
	defer a.takeTurn()()
	if err := a.files.putIntent(n.tagged); err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.pulling[n.tagged] == nil {
		a.pulling[n.tagged] = &intent{full: n.full}
	}
	a.pulling[n.tagged].running++
	return nil
}

// finish ends what intend began. Unless the outcome was recorded, the intent stays until it is settled.
func (a *access) finish(n name, recorded bool) {
	a.changeIntent(n.tagged, func(pull *intent) {
		pull.running--
		pull.unsettled = pull.unsettled || !recorded
	})
}

func (a *access) settle(tagged string) {
	a.changeIntent(tagged, func(pull *intent) { pull.unsettled = false })
}

func (a *access) changeIntent(tagged string, change func(*intent)) {
	defer sched.Unrecoverable()
	defer a.takeTurn()()
	a.mu.Lock()
	pull := a.pulling[tagged]
	change(pull)
	over := pull.running == 0 && !pull.unsettled
	if over {
		delete(a.pulling, tagged)
	}
	a.mu.Unlock()
	if over {
		if err := a.files.remove(pullingDir, recordKey(tagged)); err != nil {
			slog.Warn("Could not remove the mark of a finished pull", "err", err)
		}
	}
}

func (a *access) unsettled() (tagged []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for name, pull := range a.pulling {
		if pull.unsettled {
			tagged = append(tagged, name)
		}
	}
	return tagged
}

// keys lists the records, for forget.
func (a *access) keys() []string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Keys(a.pulled))
}

// forget drops the record of an image that is gone, unless a pull may have brought it back meanwhile.
func (a *access) forget(key string, stillGone func() bool) error {
	defer a.takeTurn()()
	if !stillGone() {
		return nil
	}
	a.mu.Lock()
	delete(a.pulled, key)
	a.mu.Unlock()
	return a.files.remove(pulledDir, key)
}
