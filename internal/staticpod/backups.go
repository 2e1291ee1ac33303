package staticpod

import (
	"path/filepath"
	"slices"
	"strings"

	"cleat/internal/pod/podspec"
)

// backupKey names one pod's definition in one file. The first release stored the file alone, for all its pods.
func backupKey(origin, pod string) string { return origin + "\n" + pod }

// isBackup reports whether a file's definition of a pod is a copy of that in its original, which is nil if there is none.
func (m memory) isBackup(f, original *file, pod string) bool {
	switch held := m.pods[pod]; {
	case m.backups[backupKey(f.origin, pod)]:
		return true
	case original == nil:
		return m.backups[f.origin]
	case original.err == nil:
		return slices.ContainsFunc(original.pods, func(d definition) bool { return podspec.FullName(d.pod) == pod })
	case held != nil:
		return held.Origin == original.origin
	}
	return false
}

// mayBeBackup reports that there is no telling: the original is broken, and the pod runs without a record.
func (m memory) mayBeBackup(original *file, pod string) bool {
	originalIsBroken := original != nil && original.err != nil
	return originalIsBroken && m.pods[pod] == nil && m.sandboxes[pod] != nil
}

func hasManifestSuffix(path string) bool {
	return slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(path))
}

func hasBackupSuffix(path string) bool {
	return strings.HasSuffix(path, "~") || strings.HasSuffix(path, "#") ||
		slices.Contains([]string{".bak", ".backup", ".bk", ".old", ".orig", ".save", ".tmp"}, strings.ToLower(filepath.Ext(path)))
}

// findOriginals maps each file that is named as a copy of another, such as web.yaml.bak, web.yaml-2024 or
// #web.yaml#, to that other.
func findOriginals(files []*file) map[string]*file {
	present, originals := map[string]*file{}, map[string]*file{}
	for _, f := range files {
		present[f.origin] = f
	}
	for _, f := range files {
		dir, name := filepath.Split(f.origin)
		if hasManifestSuffix(name) {
			continue
		}
		name = strings.TrimPrefix(name, "#")
		for end := 1; end < len(name) && originals[f.origin] == nil; end++ {
			stem, suffix := dir+name[:end], name[end:]
			isPlainBackup := hasBackupSuffix(suffix) && (len(suffix) == 1 || suffix == filepath.Ext(suffix))
			for _, original := range []string{stem, stem + ".yaml", stem + ".yml", stem + ".json"} {
				if present[original] != nil && (isPlainBackup || original == stem && hasManifestSuffix(stem)) {
					originals[f.origin] = present[original]
					break
				}
			}
		}
	}
	return originals
}
