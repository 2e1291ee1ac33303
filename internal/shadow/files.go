package shadow

import (
	"bytes"
	"context"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"syscall"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/shadow/judge"
	"cleat/internal/volume"
	"cleat/internal/volume/atomicdir"
	"cleat/internal/volume/projection"
)

// compareVolumes covers the volumes that show API objects.
func (p *subject) compareVolumes(ctx context.Context, pod *v1.Pod) (found []judge.Mismatch) {
	api := unissued{p.objects}
	sources := projection.Sources{Objects: api, Bundles: api, Certificates: api, Allocatable: p.node.Load().Status.Allocatable}
	for used := range podspec.UsedVolumes(pod) {
		if used.Class != podspec.ProjectedVolume {
			continue
		}
		spec := podspec.Volume(pod, used.Name)
		files, _, err := sources.Files(ctx, pod, spec)
		if err != nil {
			continue // either agent leaves a volume the files that it has
		}
		secret := slices.ContainsFunc(projection.Of(spec).Sources, func(source v1.VolumeProjection) bool {
			return source.ConfigMap == nil && source.DownwardAPI == nil
		})
		group, ours := projection.FSGroup(pod), map[string]judge.FileState{}
		for path, file := range files {
			ours[path] = judge.FileState{
				Content: file.Data, Secret: secret, Issued: bytes.HasPrefix(file.Data, []byte(issued)),
				Permissions: uint32(file.ModeFor(group).Perm()), User: ptr.Deref(file.User, 0), Group: ptr.Deref(group, 0),
			}
		}
		source, _ := volume.PreviewSource(p.Launch.Layout, pod, spec, "", 0, "")
		found = append(found, judge.Files("volume "+used.Name, readFiles(atomicdir.Current(source.HostPath), secret), ours, p.Resync)...)
		if slices.ContainsFunc(slices.Collect(maps.Values(ours)), func(file judge.FileState) bool { return file.Issued }) {
			p.note(judge.GapIssued)
		}
	}
	return found
}

// readFiles follows no link out of the folder. What it cannot read is missing.
func readFiles(dir string, secret bool) map[string]judge.FileState {
	files := map[string]judge.FileState{}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return files
	}
	defer root.Close()
	_ = fs.WalkDir(root.FS(), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if file, ok := readFile(root.FS(), path); ok {
				file.Secret = secret
				files[path] = file
			}
		}
		return nil
	})
	return files
}

// largestFile is more than any API object or hosts file holds.
const largestFile = 16 << 20

func readFile(folder fs.FS, path string) (state judge.FileState, ok bool) {
	file, err := folder.Open(path)
	if err != nil {
		return state, false
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return state, false
	}
	owner := info.Sys().(*syscall.Stat_t)
	state = judge.FileState{Permissions: uint32(info.Mode().Perm()), User: int64(owner.Uid), Group: int64(owner.Gid)}
	state.Content, err = io.ReadAll(io.LimitReader(file, largestFile))
	return state, err == nil
}

// compareHosts looks only at how the file begins, since a container may add to it.
func (p *subject) compareHosts(files unwritten) []judge.Mismatch {
	path := p.Launch.Layout.HostsFile(p.uid)
	held, ok := readFile(os.DirFS("/"), path[1:])
	ours := held
	if ours.Content = files[path]; !ok || bytes.HasPrefix(held.Content, ours.Content) {
		return nil
	}
	found := judge.Files("the pod's folder", map[string]judge.FileState{"etc-hosts": held}, map[string]judge.FileState{"etc-hosts": ours}, 0)
	for i := range found {
		found[i].Final = true
	}
	return found
}

func (p *subject) compareCgroup(look *judge.Look) (found []judge.Mismatch) {
	pod := look.Grant.Allocation.Apply(look.Pod)
	held, wanted := p.cgroups.Limits(pod)
	if group, belongs := p.cgroups.Pod(pod); belongs && held == nil {
		return []judge.Mismatch{{Area: judge.Cgroup, Field: "path", Upstream: "another", Cleat: group.Path()}}
	}
	for _, file := range slices.Sorted(maps.Keys(wanted)) {
		if held[file] != wanted[file] {
			found = append(found, judge.Mismatch{Area: judge.Cgroup, Field: file, Upstream: held[file], Cleat: wanted[file]})
		}
	}
	return found
}
