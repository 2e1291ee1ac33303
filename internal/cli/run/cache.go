package run

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
	"cleat/internal/pod/podview"
)

// The cache has one archive for each image's name, and nothing of containerd's own state. So any number of runs can
// share it, on any version of containerd, and it holds nothing of a pod's.

// CacheDir is where pulled images are kept.
func CacheDir() string {
	return filepath.Join(cmp.Or(os.Getenv("CLEAT_CACHE"), "/var/cache/cleat"), "pulled")
}

func cachePath(name string) string {
	return filepath.Join(CacheDir(), fmt.Sprintf("%x.tar", sha256.Sum256([]byte(name))))
}

// ClearCache removes the pulled images, and returns how many bytes they took. Runs that are going on do not need them.
func ClearCache() (freed int64, err error) {
	entries, err := os.ReadDir(CacheDir())
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			freed += info.Size()
		}
	}
	return freed, os.RemoveAll(CacheDir())
}

// restore imports an image that an earlier run pulled, if there was one.
func (im *images) restore(ctx context.Context, name string) (id string, err error) {
	archive, err := os.Open(cachePath(name))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	defer archive.Close()
	im.out.say("Loading %s from the cache", name)
	if err := ctrImages(ctx, archive, nil, "import", "-"); err != nil {
		return "", err // the pull that follows replaces it
	}
	return im.awaitImport(ctx, name)
}

// keep saves, in the background, the images that were pulled for the pod's containers so far.
func (im *images) keep(ctx context.Context, view *podview.Pod) {
	for _, written := range imagesInUse(view) {
		name, ok := fullName(written)
		if !ok || im.kept[name] {
			continue
		}
		im.kept[name] = true
		im.keeping.Go(func() {
			before, _ := im.provided.Load(name)
			id, err := im.id(ctx, name)
			if err == nil && id != before && id != "" {
				im.out.say("Keeping %s for the next run", name)
				err = save(ctx, name)
			}
			if err != nil && ctx.Err() == nil {
				im.out.say("Cannot keep %s for the next run: %v", name, err)
			}
		})
	}
}

func imagesInUse(view *podview.Pod) (written []string) {
	for _, instance := range view.Runtime.Instances {
		if c, _ := podspec.Container(view.Pod, instance.Name); c != nil {
			written = append(written, c.Image)
			for _, volume := range view.Pod.Spec.Volumes {
				if volume.Image != nil && slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return m.Name == volume.Name }) {
					written = append(written, volume.Image.Reference)
				}
			}
		}
	}
	return written
}

// save shows other runs only a whole archive. Only root may read it, since the pull may have taken credentials.
func save(ctx context.Context, name string) error {
	if err := errors.Join(os.MkdirAll(filepath.Dir(CacheDir()), 0o755), os.MkdirAll(CacheDir(), 0o700)); err != nil {
		return err
	}
	args := []string{"export", "--platform", "linux/" + runtime.GOARCH}
	var help strings.Builder
	// Left to containerd 2's transfer service, an export may lose its end and still succeed. ctr 1.6 lacks the flag.
	if ctrImages(ctx, nil, &help, "export", "--help") == nil && strings.Contains(help.String(), "--local") {
		args = append(args, "--local")
	}
	part, err := os.CreateTemp(CacheDir(), "*.part")
	if err != nil {
		return err
	}
	if err = errors.Join(ctrImages(ctx, nil, part, append(args, "-", name)...), part.Close()); err == nil {
		err = os.Rename(part.Name(), cachePath(name))
	}
	if err != nil {
		_ = os.Remove(part.Name()) // clearing the cache would get it
	}
	return err
}
