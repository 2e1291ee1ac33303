package cluster

import (
	"archive/tar"
	"bytes"
	_ "crypto/sha256" // for digest
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// Image is a stand-in image: busybox, and one more layer.
type Image struct {
	// Files has paths without a leading slash. A file that is to run needs a Mode such as 0o755.
	Files fstest.MapFS
	// Config gives the entry point, user and so on.
	Config oci.ImageConfig
}

var tagging sync.Mutex

// AddImage has the node's registry serve an image under a name such as "tools/driver:1", or moves that tag.
// It returns the reference to put in a pod.
func (n *Node) AddImage(t testing.TB, name string, image Image) string {
	t.Helper()
	shared, own := filepath.Join(cache(), "images"), filepath.Join(n.Dir, "images")
	read := func(path string, into any) {
		content, err := os.ReadFile(path)
		Must(t, err)
		Must(t, json.Unmarshal(content, into))
	}
	encode := func(value any) []byte {
		content, err := json.Marshal(value)
		Must(t, err)
		return content
	}
	put := func(mediaType string, content []byte) oci.Descriptor {
		blob := oci.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(content), Size: int64(len(content))}
		Must(t, os.WriteFile(filepath.Join(own, "blobs", blob.Digest.String()), content, 0o644))
		return blob
	}
	var (
		tags     map[string]string
		manifest oci.Manifest
		config   oci.Image
		files    bytes.Buffer
	)
	read(filepath.Join(shared, "tags.json"), &tags)
	read(filepath.Join(shared, "blobs", tags["library/busybox:latest"]), &manifest)
	read(filepath.Join(shared, "blobs", manifest.Config.Digest.String()), &config)

	tagging.Lock()
	defer tagging.Unlock()
	if len(image.Files) > 0 {
		archive := tar.NewWriter(&files)
		Must(t, archive.AddFS(image.Files))
		Must(t, archive.Close())
		layer := put(oci.MediaTypeImageLayer, files.Bytes())
		manifest.Layers = append(manifest.Layers, layer)
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, layer.Digest)
	}
	image.Config.Env = append(config.Config.Env, image.Config.Env...)
	config.Config = image.Config
	config.Author = name // so that no two names share an image ID
	manifest.Config = put(oci.MediaTypeImageConfig, encode(config))

	tagFile := filepath.Join(own, "tags.json")
	clear(tags)
	if _, err := os.Stat(tagFile); err == nil {
		read(tagFile, &tags)
	}
	tags[name] = put(oci.MediaTypeImageManifest, encode(manifest)).Digest.String()
	Must(t, os.WriteFile(tagFile+".new", encode(tags), 0o644))
	Must(t, os.Rename(tagFile+".new", tagFile))
	return "registry.k8s.io/" + name
}

// Build compiles a main package of the test module, named by import path, into a static binary. It returns its path,
// which nodes see too.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	binary := filepath.Join(t.TempDir(), filepath.Base(pkg))
	cmd := exec.CommandContext(t.Context(), "go", "build", "-ldflags", "-s -w", "-o", binary, pkg)
	cmd.Dir, cmd.Env = filepath.Join(Repository(), "test"), append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("building %s: %v\n%s", pkg, err, out)
	}
	return binary
}
