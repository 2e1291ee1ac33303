package config

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	"k8s.io/kubelet/config/v1beta1"
	netutils "k8s.io/utils/net"

	"cleat/internal/base/yamlfile"
)

const kind = "KubeletConfiguration"

// withoutFile holds the defaults that the kubelet kept from before it had a configuration file.
const withoutFile = `{"authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
	"authorization": {"mode": "AlwaysAllow"}, "readOnlyPort": 10255}`

// loader gathers what is known about a configuration besides its values.
type loader struct {
	flags    map[string]uses
	origins  map[string]string // the last file to name each top-level field
	warnings []string
}

// Load reads the agent's arguments and the files that they name: the file, then drop-ins, then flags.
// The error has one line for each problem. If everything could be read, the Config comes with it.
func Load(args []string) (c *Config, warnings []string, err error) {
	l := &loader{origins: map[string]string{}}
	if l.flags, err = readFlags(args); err != nil {
		return nil, nil, err
	}
	c = &Config{}
	if err := l.readFiles(&c.FileSettings); err != nil {
		return nil, l.warnings, err
	}
	c.applyDefaults()
	if err := c.applyFlags(l.flags); err != nil {
		return nil, l.warnings, err
	}
	if err := c.derive(); err != nil {
		return nil, l.warnings, err
	}
	c.ClusterDNS = slices.DeleteFunc(c.ClusterDNS, func(server string) bool {
		invalid := netutils.ParseIPSloppy(server) == nil
		if invalid {
			l.warnings = append(l.warnings, fmt.Sprintf("clusterDNS: %q is left out: it is not an IP address", server))
		}
		return invalid
	})
	err = l.judge(c)
	return c, l.warnings, err
}

func (l *loader) lastUse(flag string) string {
	if values := l.flags[flag]; len(values) > 0 {
		return values[len(values)-1]
	}
	return ""
}

func (l *loader) readFiles(into *FileSettings) (err error) {
	merged, main := []byte(withoutFile), l.lastUse("config")
	if main != "" {
		if merged, err = l.readMain(main); err != nil {
			return err
		}
	}
	if dir := l.lastUse("config-dir"); dir != "" {
		// The trailing slash makes the walk follow a folder that is a link.
		err := filepath.WalkDir(dir+"/", func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() || filepath.Ext(path) != ".conf" {
				return err
			}
			patch, _, err := l.readFile(path)
			if err == nil {
				merged, err = jsonpatch.MergePatch(merged, patch)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	if _, err := yamlfile.Decode(merged, into); err != nil {
		return err
	}
	for _, path := range []*string{
		&into.StaticPodPath, &into.Authentication.X509.ClientCAFile, &into.TLSCertFile, &into.TLSPrivateKeyFile,
		into.ResolverConfig, &into.VolumePluginDir, &into.PodLogsDir,
	} {
		if path != nil && *path != "" && !filepath.IsAbs(*path) {
			if *path, err = filepath.Abs(filepath.Join(filepath.Dir(main), *path)); err != nil {
				return err
			}
		}
	}
	return nil
}

// readMain settles the default eviction thresholds before any drop-in is merged, as upstream does.
func (l *loader) readMain(path string) ([]byte, error) {
	content, parsed, err := l.readFile(path)
	if err != nil {
		return nil, err
	}
	if merge := parsed.MergeDefaultEvictionSettings; parsed.EvictionHard != nil && (merge == nil || !*merge) {
		return content, nil
	}
	thresholds := defaultEvictionHard()
	maps.Copy(thresholds, parsed.EvictionHard)
	patch, err := json.Marshal(map[string]map[string]string{"evictionHard": thresholds})
	if err != nil {
		return nil, err
	}
	return jsonpatch.MergePatch(content, patch)
}

func (l *loader) readFile(path string) ([]byte, *FileSettings, error) {
	reader := yamlfile.Reader{Repeated: func(warning string) { l.warnings = append(l.warnings, path+": "+warning) }}
	documents, err := reader.ReadFile(path)
	if err != nil {
		return nil, nil, err
	}
	if len(documents) != 1 {
		return nil, nil, fmt.Errorf("%s: holds %d documents; it must hold one %s", path, len(documents), kind)
	}
	var parsed FileSettings
	unknown, err := yamlfile.Decode(documents[0], &parsed)
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", path, err)
	}
	if want := v1beta1.SchemeGroupVersion.String(); parsed.APIVersion != want || parsed.Kind != kind {
		return nil, nil, fmt.Errorf("%s: has apiVersion %q and kind %q; it needs apiVersion: %s and kind: %s",
			path, parsed.APIVersion, parsed.Kind, want, kind)
	}
	for _, field := range unknown {
		l.warnings = append(l.warnings, fmt.Sprintf("%s: unknown field %q is ignored; check its spelling and indentation", path, field))
	}
	var fields map[string]json.RawMessage
	err = json.Unmarshal(documents[0], &fields)
	for field := range fields {
		l.origins[field] = path
	}
	return documents[0], &parsed, err
}

// derive works out the fields that no setting gives directly.
func (c *Config) derive() error {
	hostname, err := os.Hostname()
	if err != nil {
		return err
	}
	c.NodeName = strings.ToLower(strings.TrimSpace(cmp.Or(c.NodeName, hostname)))
	c.ExternalCloud = c.CloudProvider == "external"
	c.Layout.PodLogs, c.Layout.ContainerLogs = c.PodLogsDir, "/var/log/containers"
	if c.Layout.Root == "" {
		return fmt.Errorf("--root-dir: %w", errEmpty)
	}
	// Kubeconfigs and mounts name these, and are read from other working directories.
	for _, dir := range []*string{&c.Layout.Root, &c.CertDir} {
		if *dir, err = filepath.Abs(*dir); err != nil {
			return err
		}
	}
	return nil
}
