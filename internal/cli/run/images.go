package run

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/distribution/reference"
	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"cleat/internal/pod/podspec"
)

// findArchives returns the named archives and those beside the manifests, as absolute paths, each once.
func findArchives(sources []source, named []string) (found []string, err error) {
	var candidates []string
	for _, s := range sources {
		if s.IsStream {
			continue
		}
		dir := filepath.Join(s.folder(), "images")
		entries, _ := os.ReadDir(dir) // there need be no such folder
		for _, entry := range entries {
			if filepath.Ext(entry.Name()) == ".tar" {
				candidates = append(candidates, filepath.Join(dir, entry.Name()))
			}
		}
	}
	for _, path := range append(candidates, named...) { // a later archive's tag wins
		if info, err := os.Stat(path); err != nil {
			return nil, err
		} else if !info.Mode().IsRegular() {
			return nil, fmt.Errorf("%s: an image archive must be a regular file", path)
		}
		if path, err = filepath.Abs(path); err != nil {
			return nil, err
		}
		if !slices.Contains(found, path) {
			found = append(found, path)
		}
	}
	return found, nil
}

// images fills the private containerd, and keeps what that pulls.
type images struct {
	out     printer
	runtime runtimeapi.ImageServiceClient

	// provided has, by name, the ID that an image had before any pod could pull it. That is empty if it was not there.
	provided sync.Map
	kept     map[string]bool // by name
	keeping  sync.WaitGroup
}

func newImages(out printer, runtime runtimeapi.ImageServiceClient) *images {
	return &images{out: out, runtime: runtime, kept: map[string]bool{}}
}

func ctrImages(ctx context.Context, in io.Reader, out io.Writer, args ...string) error {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "ctr", append([]string{"--address", runtimeSocket, "--namespace", "k8s.io", "images"}, args...)...)
	cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = []string{"CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=1"}, in, out, &stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s (%w)", bytes.TrimSpace(stderr.Bytes()), err)
	}
	return nil
}

// load imports the sandbox image and the archives.
func (im *images) load(ctx context.Context, archives []string) error {
	pause, err := pauseArchive(ctx)
	if err == nil {
		err = ctrImages(ctx, bytes.NewReader(pause), nil, "import", "-")
	}
	if err != nil {
		return fmt.Errorf("loading the sandbox image: %w", err)
	}
	for _, path := range archives {
		im.out.say("Loading %s", path)
		if err := ctrImages(ctx, nil, nil, "import", path); err != nil {
			return fmt.Errorf("%s: not loaded as an image archive: %w", path, err)
		}
	}
	var names strings.Builder
	if err := ctrImages(ctx, nil, &names, "list", "--quiet"); err != nil {
		return err
	}
	for name := range strings.FieldsSeq(names.String()) {
		if _, err := im.awaitImport(ctx, name); err != nil {
			return err
		}
	}
	return nil
}

// id is empty for an image that is not there.
func (im *images) id(ctx context.Context, name string) (string, error) {
	reply, err := im.runtime.ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: name}})
	return reply.GetImage().GetId(), err
}

// awaitImport waits for containerd's CRI side, which hears of an import a moment later. Until then it would try to pull.
func (im *images) awaitImport(ctx context.Context, name string) (id string, err error) {
	err = await(ctx, func(ctx context.Context) (err error) {
		if id, err = im.id(ctx, name); err == nil && id == "" {
			err = fmt.Errorf("image %s was loaded, but containerd cannot run it: is it for linux/%s?", name, runtime.GOARCH)
		}
		return err
	})
	return id, err
}

// provide imports those of the pods' images that can be had without a pull. A pull may still mend a failure.
func (im *images) provide(ctx context.Context, pods []*v1.Pod) {
	for _, pod := range pods {
		for _, name := range imagesOf(pod) {
			if _, done := im.provided.Load(name); done {
				continue
			}
			id, err := im.id(ctx, name)
			switch {
			case err != nil || id != "":
			case name == demoImage:
				id, err = im.makeDemo(ctx)
			default:
				id, err = im.restore(ctx, name)
			}
			if im.provided.Store(name, id); err != nil && ctx.Err() == nil {
				im.out.say("Cannot load %s: %v", name, err)
			}
		}
	}
}

func (im *images) makeDemo(ctx context.Context) (id string, err error) {
	im.out.say("Making %s from this machine's busybox", demoImage)
	archive, err := demoArchive(ctx)
	if err == nil {
		err = ctrImages(ctx, bytes.NewReader(archive), nil, "import", "-")
	}
	if err != nil {
		return "", err
	}
	return im.awaitImport(ctx, demoImage)
}

// imagesOf names a pod's images as containerd does. The agent tells of a name that is none.
func imagesOf(pod *v1.Pod) (names []string) {
	add := func(written string) {
		if name, ok := fullName(written); ok {
			names = append(names, name)
		}
	}
	for c := range podspec.Containers(pod) {
		add(c.Image)
	}
	for _, volume := range pod.Spec.Volumes {
		if volume.Image != nil {
			add(volume.Image.Reference)
		}
	}
	return names
}

func fullName(written string) (string, bool) {
	name, err := reference.ParseDockerRef(written)
	if err != nil {
		return "", false
	}
	return name.String(), true
}
