package credential

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	configv1 "k8s.io/kubelet/config/v1"

	"cleat/internal/base/metrics"
	"cleat/internal/base/yamlfile"
)

// The three versions of the configuration and of the protocol differ only in that v1 has tokens.
var versions = []string{"v1", "v1beta1", "v1alpha1"}

func knownVersion(apiVersion, group string) bool {
	version, found := strings.CutPrefix(apiVersion, group+"/")
	return found && slices.Contains(versions, version)
}

func readProviders(options Options) (providers []*provider, err error) {
	if options.CredentialProviderConfig == "" {
		return nil, nil
	}
	paths := []string{options.CredentialProviderConfig}
	if entries, err := os.ReadDir(options.CredentialProviderConfig); err == nil {
		paths = nil
		for _, entry := range entries {
			if !entry.IsDir() && slices.Contains([]string{".json", ".yaml", ".yml"}, filepath.Ext(entry.Name())) {
				paths = append(paths, filepath.Join(options.CredentialProviderConfig, entry.Name()))
			}
		}
	}
	for _, path := range paths {
		specs, err := readProviderFile(path)
		if err != nil {
			return nil, err
		}
		for i, spec := range specs {
			p, err := newProvider(options, spec)
			if err == nil && slices.ContainsFunc(providers, func(other *provider) bool { return other.Name == spec.Name }) {
				err = fmt.Errorf("name: %q is used twice", spec.Name)
			}
			if err != nil {
				return nil, fmt.Errorf("%s: providers[%d].%w", path, i, err)
			}
			providers = append(providers, p)
		}
	}
	if len(providers) == 0 {
		return nil, fmt.Errorf("%s: names no provider", options.CredentialProviderConfig)
	}
	metrics.ProviderConfig.WithLabelValues(digestOf(paths)).Set(1)
	return providers, nil
}

// digestOf lets a fleet's owner see which nodes have the same files.
func digestOf(paths []string) string {
	sum := sha256.New()
	for _, path := range paths {
		content, _ := os.ReadFile(path) // it has just been read
		sum.Write(content)
	}
	return fmt.Sprintf("sha256:%x", sum.Sum(nil))
}

func readProviderFile(path string) (specs []configv1.CredentialProvider, err error) {
	documents, err := yamlfile.ReadFile(path)
	if err != nil {
		return nil, err
	}
	for _, content := range documents {
		var file configv1.CredentialProviderConfig
		unknown, err := yamlfile.Decode(content, &file)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		if file.Kind != "CredentialProviderConfig" || !knownVersion(file.APIVersion, configv1.GroupName) {
			return nil, fmt.Errorf("%s: needs apiVersion: %s and kind: CredentialProviderConfig", path, configv1.SchemeGroupVersion)
		}
		for _, field := range unknown {
			slog.Warn("Ignoring an unknown field", "file", path, "field", field)
		}
		specs = append(specs, file.Providers...)
	}
	return specs, nil
}

// newProvider's errors begin with the field at fault.
func newProvider(options Options, spec configv1.CredentialProvider) (*provider, error) {
	token := spec.TokenAttributes
	switch {
	case spec.Name != filepath.Base(spec.Name) || !filepath.IsLocal(spec.Name):
		return nil, fmt.Errorf("name: %q is not the name of a file", spec.Name)
	case !knownVersion(spec.APIVersion, protocolGroup):
		return nil, fmt.Errorf("apiVersion: must be %s/v1", protocolGroup)
	case len(spec.MatchImages) == 0:
		return nil, errors.New("matchImages: must not be empty")
	case spec.DefaultCacheDuration == nil || spec.DefaultCacheDuration.Duration < 0:
		return nil, errors.New("defaultCacheDuration: must be 0s or more")
	case token == nil:
	case !options.ServiceAccountTokens:
		return nil, errors.New("tokenAttributes: needs the feature gate KubeletServiceAccountTokenForCredentialProviders")
	case spec.APIVersion != protocolGroup+"/v1":
		return nil, fmt.Errorf("tokenAttributes: needs apiVersion %s/v1", protocolGroup)
	case token.ServiceAccountTokenAudience == "" || token.RequireServiceAccount == nil:
		return nil, errors.New("tokenAttributes: needs serviceAccountTokenAudience and requireServiceAccount")
	case token.CacheType != configv1.TokenServiceAccountTokenCacheType && token.CacheType != configv1.ServiceAccountServiceAccountTokenCacheType:
		return nil, errors.New("tokenAttributes.cacheType: must be Token or ServiceAccount")
	}
	program, err := filepath.Abs(filepath.Join(options.CredentialProviderBinDir, spec.Name))
	if err == nil {
		_, err = exec.LookPath(program)
	}
	if err != nil {
		return nil, fmt.Errorf("name: %w", err)
	}
	return &provider{CredentialProvider: spec, program: program, answers: map[cacheKey]answer{}}, nil
}
