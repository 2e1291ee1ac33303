package check

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"cleat/internal/config"
)

const distributionsDir = "../../config/testdata/distributions"

// distribution is what one gives its kubelet. The files are text, so that they keep its spelling.
type distribution struct {
	Flags              string         `json:"flags"`
	Config             string         `json:"config"`
	DropIn             string         `json:"dropIn"`
	CredentialProvider map[string]any `json:"credentialProvider"`
}

func TestEachDistributionsSettings(t *testing.T) {
	outcomes := map[string]struct{ warned string }{
		"aks":          {warned: "--pod-infra-container-image --volume-plugin-dir"},
		"bottlerocket": {warned: "--containerd hairpinMode volumePluginDir"},
		"eks":          {warned: "hairpinMode"},
		"gce":          {warned: "--experimental-mounter-path --volume-plugin-dir"},
		"gke":          {warned: "--experimental-mounter-path --version --volume-plugin-dir kernelMemcgNotification"},
		"k0s":          {warned: "--containerd"},
		"kind":         {},
		"kops":         {},
		"kubespray":    {},
		"microk8s":     {warned: "--containerd"},
		"minikube":     {warned: "hairpinMode"},
		"rke2":         {warned: "--sync-frequency --volume-plugin-dir"},
		"talos":        {warned: "LocalStorageCapacityIsolationFSQuotaMonitoring streamingConnectionIdleTimeout"},
	}
	if files, err := os.ReadDir(distributionsDir); err != nil || len(files) != len(outcomes) {
		t.Errorf("got %d files for %d rows: %v", len(files), len(outcomes), err)
	}
	for name, want := range outcomes {
		t.Run(name, func(t *testing.T) {
			cfg, warnings, err := config.Load(argumentsOf(t, name))
			if err != nil {
				t.Fatal(err)
			}
			if got := settingsNamed(warnings); got != want.warned {
				t.Errorf("warned of %q, want %q", got, want.warned)
			}

			// The machine that runs this test has other folders and certificates, and may have swap.
			cfg.Layout.Root, *cfg.EnableServer, *cfg.FailSwapOn = t.TempDir(), false, false
			s := &survey{cfg: cfg}
			if s.checkSettings(); len(s.Findings) > 0 {
				t.Errorf("the agent's parts object: %v", s.Findings)
			}
		})
	}
}

// argumentsOf writes the distribution's files, and returns its flags with those that name the files.
func argumentsOf(t *testing.T, name string) []string {
	t.Helper()
	var d distribution
	content, err := os.ReadFile(filepath.Join(distributionsDir, name+".yaml"))
	if err := errors.Join(err, yaml.UnmarshalStrict(content, &d)); err != nil {
		t.Fatal(err)
	}
	dir, args := t.TempDir(), strings.Fields(d.Flags)
	write := func(file, content string) string {
		path := filepath.Join(dir, file)
		if err := os.WriteFile(path, []byte(content), 0o755); err != nil { // a provider must be executable
			t.Fatal(err)
		}
		return path
	}
	const header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
	if d.Config != "" {
		args = append(args, "--config", write("config.yaml", header+d.Config))
	}
	if d.DropIn != "" {
		write("drop-in.conf", header+d.DropIn)
		args = append(args, "--config-dir", dir)
	}
	if d.CredentialProvider != nil {
		providers, err := yaml.Marshal(map[string]any{
			"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": []any{d.CredentialProvider},
		})
		if err != nil {
			t.Fatal(err)
		}
		write(fmt.Sprint(d.CredentialProvider["name"]), "")
		args = append(args, "--image-credential-provider-bin-dir", dir, "--image-credential-provider-config", write("providers.yaml", string(providers)))
	}
	return args
}

var namesSetting = regexp.MustCompile(`([\w.-]+)(?:" set to \w+)? (?:has no effect|is not supported):`)

// settingsNamed shortens each message to its setting, and sorts them. A message of another form stays whole.
func settingsNamed(messages []string) string {
	names := slices.Clone(messages)
	for i, message := range messages {
		if match := namesSetting.FindStringSubmatch(message); match != nil {
			names[i] = match[1]
		}
	}
	slices.Sort(names)
	return strings.Join(names, " ")
}
