package run

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"debug/elf"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// These images are made from the machine's own programs, so that neither a sandbox nor an example needs a registry.
const (
	pauseImage = "localhost/cleat-pause:1"
	demoImage  = "localhost/busybox:demo"
)

// librariesDir is where an image has the shared libraries of its program.
const librariesDir = "/lib"

// tree is the files of an archive, by their absolute paths.
type tree map[string]treeFile

type treeFile struct {
	content []byte
	link    string
}

func pauseArchive(ctx context.Context) ([]byte, error) {
	files, err := programTree(ctx, fmt.Sprintf("/proc/%d/exe", os.Getpid()), pauseStage)
	if err != nil {
		return nil, err
	}
	return imageArchive(pauseImage, files, imageConfig{User: "65535:65535", Entrypoint: []string{pauseStage, "run"}})
}

func demoArchive(ctx context.Context) ([]byte, error) {
	program, err := exec.LookPath("busybox")
	if err != nil {
		return nil, errors.New("cannot find busybox; on Debian or Ubuntu: apt-get install busybox-static")
	}
	applets, err := exec.CommandContext(ctx, program, "--list").Output()
	if err != nil {
		return nil, fmt.Errorf("%s --list: %w", program, err)
	}
	files, err := programTree(ctx, program, "/bin/busybox")
	if err != nil {
		return nil, err
	}
	for applet := range strings.FieldsSeq(string(applets)) {
		if applet != "busybox" {
			files["/bin/"+applet] = treeFile{link: "busybox"}
		}
	}
	files["/tmp/"] = treeFile{}
	return imageArchive(demoImage, files, imageConfig{Env: []string{"PATH=/bin"}, Cmd: []string{"sh"}})
}

// programTree has a program and, unless that is static, its loader and its libraries. `go install` makes one that is not.
func programTree(ctx context.Context, program, as string) (tree, error) {
	sources := map[string]string{as: program}
	loader, err := loaderOf(program)
	if err != nil {
		return nil, err
	}
	if loader != "" {
		listing, err := exec.CommandContext(ctx, loader, "--list", program).Output()
		if err != nil {
			return nil, fmt.Errorf("listing the libraries of %s: %w", program, err)
		}
		for line := range strings.Lines(string(listing)) { // such as "libc.so.6 => /lib/libc.so.6 (0x7f...)"
			if words := strings.Fields(line); len(words) > 2 && words[1] == "=>" {
				sources[filepath.Join(librariesDir, filepath.Base(words[0]))] = words[2]
			}
		}
		sources[loader] = loader
	}
	files := tree{}
	for path, source := range sources {
		content, err := os.ReadFile(source)
		if err != nil {
			return nil, err
		}
		files[path] = treeFile{content: content}
	}
	return files, nil
}

func loaderOf(path string) (string, error) {
	program, err := elf.Open(path)
	if err != nil {
		return "", err
	}
	defer program.Close()
	for _, segment := range program.Progs {
		if segment.Type == elf.PT_INTERP {
			name, err := io.ReadAll(segment.Open())
			return strings.TrimRight(string(name), "\x00"), err
		}
	}
	return "", nil
}

type imageConfig struct {
	User                 string   `json:",omitempty"`
	Env, Entrypoint, Cmd []string `json:",omitempty"`
}

// imageArchive is an image as `docker save` would write it.
func imageArchive(name string, files tree, config imageConfig) ([]byte, error) {
	config.Env = append(config.Env, "LD_LIBRARY_PATH="+librariesDir)
	settings, err := json.Marshal(config)
	layer := files.tar()
	return tree{
		"/layer.tar": {content: layer},
		"/config.json": {content: fmt.Appendf(nil, `{"os": "linux", "architecture": %q, "config": %s, "rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]}}`,
			runtime.GOARCH, settings, sha256.Sum256(layer))},
		"/manifest.json": {content: fmt.Appendf(nil, `[{"Config": "config.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]`, name)},
	}.tar(), err
}

// tar takes a path that ends in a slash for a folder that anybody may write to.
func (t tree) tar() []byte {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, path := range slices.Sorted(maps.Keys(t)) { // writing to memory cannot fail
		header := &tar.Header{Name: path[1:], Mode: 0o755, Size: int64(len(t[path].content)), Linkname: t[path].link}
		if header.Linkname != "" {
			header.Typeflag = tar.TypeSymlink
		} else if strings.HasSuffix(path, "/") {
			header.Typeflag, header.Mode = tar.TypeDir, 0o1777
		}
		_ = writer.WriteHeader(header)
		_, _ = writer.Write(t[path].content)
	}
	_ = writer.Close()
	return archive.Bytes()
}
