package run

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// pauseImage holds this very program, so that a sandbox needs no registry.
const pauseImage = "localhost/cleat-pause:1"

// findArchives returns the named archives and those beside the manifests, as absolute paths, each once.
func findArchives(manifests, named []string) (found []string, err error) {
	var candidates []string
	for _, manifest := range manifests {
		dir := filepath.Join(filepath.Dir(manifest), "images")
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

func checkStatic() error {
	program, err := elf.Open("/proc/self/exe")
	if err != nil {
		return err
	}
	defer program.Close()
	if slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return errors.New("this cleat is dynamically linked, so it cannot serve as the sandbox image: build it with `make build`")
	}
	return nil
}

func ctrImages(ctx context.Context, input io.Reader, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "ctr", append([]string{"--address", runtimeSocket, "--namespace", "k8s.io", "images"}, args...)...)
	cmd.Env, cmd.Stdin, cmd.Stderr = []string{"CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=1"}, input, &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s (%w)", bytes.TrimSpace(stderr.Bytes()), err)
	}
	return string(out), nil
}

func loadImages(ctx context.Context, w workspace, images runtimeapi.ImageServiceClient) error {
	program, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	if _, err := ctrImages(ctx, bytes.NewReader(pauseArchive(program)), "import", "-"); err != nil {
		return fmt.Errorf("loading the sandbox image: %w", err)
	}
	links, err := os.ReadDir(w.archives())
	if err != nil {
		return err
	}
	for _, link := range links {
		path, err := os.Readlink(filepath.Join(w.archives(), link.Name()))
		if err != nil {
			return err
		}
		fmt.Println("Loading", path)
		if _, err := ctrImages(ctx, nil, "import", path); err != nil {
			return fmt.Errorf("%s: not loaded as an image archive: %w", path, err)
		}
	}
	names, err := ctrImages(ctx, nil, "list", "--quiet")
	if err != nil {
		return err
	}
	// containerd's CRI side hears of an import a moment later. Until then it would try to pull.
	return await(ctx, func(ctx context.Context) error {
		for name := range strings.FieldsSeq(names) {
			reply, err := images.ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: name}})
			if err != nil {
				return err
			}
			if reply.Image == nil {
				return fmt.Errorf("image %s was loaded, but containerd cannot run it: is it for linux/%s?", name, runtime.GOARCH)
			}
		}
		return nil
	})
}

// pauseArchive is the sandbox image as `docker save` would write it.
func pauseArchive(program []byte) []byte {
	layer := tarOf(map[string][]byte{pauseStage[1:]: program})
	config := fmt.Appendf(nil, `{"os": "linux", "architecture": %q, "config": {"User": "65535:65535", "Entrypoint": [%q, "run"]},
		"rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]}}`, runtime.GOARCH, pauseStage, sha256.Sum256(layer))
	manifest := fmt.Appendf(nil, `[{"Config": "config.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]`, pauseImage)
	return tarOf(map[string][]byte{"layer.tar": layer, "config.json": config, "manifest.json": manifest})
}

func tarOf(files map[string][]byte) []byte {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for name, content := range files { // writing to memory cannot fail
		_ = writer.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(content))})
		_, _ = writer.Write(content)
	}
	_ = writer.Close()
	return archive.Bytes()
}
