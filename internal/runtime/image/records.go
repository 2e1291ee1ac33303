package image

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kubelet/config/v1beta1"

	"cleat/internal/base/store"
)

const (
	pullingDir = "image_manager/pulling"
	pulledDir  = "image_manager/pulled"
)

// recordFiles is the agent's root folder. The records there have the upstream kubelet's names and format:
// an image that one agent pulled for a pod must not look preloaded, and so open to all, to the other.
type recordFiles string

// recordKey is the file name for an image's ID or name.
func recordKey(image string) string { return fmt.Sprintf("sha256-%x", sha256.Sum256([]byte(image))) }

func (root recordFiles) load() (pulled map[string]proofs, pulling []string, err error) {
	pulled = map[string]proofs{}
	err = errors.Join(
		readEach(filepath.Join(string(root), pulledDir), func(key string, record v1beta1.ImagePulledRecord) {
			pulled[key] = proofs{} // a damaged record still shows that the image was pulled
			maps.Copy(pulled[key], record.CredentialMapping)
		}),
		readEach(filepath.Join(string(root), pullingDir), func(_ string, record v1beta1.ImagePullIntent) {
			pulling = append(pulling, record.Image)
		}))
	return pulled, pulling, err
}

func readEach[T any](dir string, take func(key string, record T)) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), "sha256-") || strings.HasSuffix(entry.Name(), ".tmp") {
			continue
		}
		var record T
		content, err := store.ReadFile(filepath.Join(dir, entry.Name()))
		if err == nil {
			err = json.Unmarshal(content, &record)
		}
		if err != nil {
			slog.Warn("A record of an image pull is damaged", "file", filepath.Join(dir, entry.Name()), "err", err)
		}
		take(entry.Name(), record)
	}
	return err
}

func typeMeta(kind string) metav1.TypeMeta {
	return metav1.TypeMeta{APIVersion: v1beta1.SchemeGroupVersion.String(), Kind: kind}
}

func (root recordFiles) putPulled(id string, known proofs) error {
	return put(filepath.Join(string(root), pulledDir, recordKey(id)), v1beta1.ImagePulledRecord{
		TypeMeta: typeMeta("ImagePulledRecord"), LastUpdatedTime: metav1.Now(), ImageRef: id, CredentialMapping: known,
	})
}

func (root recordFiles) putIntent(tagged string) error {
	return put(filepath.Join(string(root), pullingDir, recordKey(tagged)), v1beta1.ImagePullIntent{TypeMeta: typeMeta("ImagePullIntent"), Image: tagged})
}

func put[T any](path string, record T) error {
	content, err := json.Marshal(record)
	if err == nil {
		err = store.MakeDir(filepath.Dir(path), 0o700)
	}
	if err != nil {
		return err
	}
	return store.WriteFile(path, content, 0o600)
}

func (root recordFiles) remove(dir, key string) error {
	if err := os.Remove(filepath.Join(string(root), dir, key)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
