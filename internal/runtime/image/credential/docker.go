package credential

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/yamlfile"
)

var errMalformed = errors.New("not a valid Docker configuration")

type dockerEntry struct {
	Login
	Auth string `json:"auth"` // base64 of username:password
}

func (k *keyring) addSecret(secret *v1.Secret) error {
	owner := &Owner{secret.UID, secret.Namespace, secret.Name}
	switch secret.Type {
	case v1.SecretTypeDockerConfigJson:
		return k.addDockerFile(v1.DockerConfigJsonKey, secret.Data[v1.DockerConfigJsonKey], false, owner)
	case v1.SecretTypeDockercfg:
		return k.addDockerFile(v1.DockerConfigKey, secret.Data[v1.DockerConfigKey], true, owner)
	default:
		return fmt.Errorf("its type is %s, not %s", secret.Type, v1.SecretTypeDockerConfigJson)
	}
}

func (k *keyring) addNodeFile(path string) error {
	content, err := yamlfile.ReadText(path)
	if err != nil {
		return err
	}
	return k.addDockerFile(path, content, filepath.Base(path) == ".dockercfg", nil)
}

// addDockerFile reads a config.json or, if bare, a .dockercfg, which is the former's auths alone.
func (k *keyring) addDockerFile(name string, content []byte, bare bool, secret *Owner) error {
	reader := yamlfile.Reader{Repeated: func(string) { slog.Debug("A Docker configuration repeats a key; the later one counts", "file", name) }}
	documents, err := reader.Read(name, bytes.NewReader(content))
	if err != nil {
		return fmt.Errorf("%w: %w", errMalformed, err)
	}
	if len(documents) != 1 {
		return fmt.Errorf("%w: %s: it must hold one JSON object", errMalformed, name)
	}
	var file struct {
		Auths map[string]dockerEntry `json:"auths"`
	}
	if bare {
		err = json.Unmarshal(documents[0], &file.Auths)
	} else {
		err = json.Unmarshal(documents[0], &file)
	}
	if err != nil { // It may quote what it could not read.
		return fmt.Errorf("%w: %s: it must give each registry a login whose fields are text", errMalformed, name)
	}
	for _, address := range slices.Sorted(maps.Keys(file.Auths)) {
		login := file.Auths[address].Login
		if auth := file.Auths[address].Auth; auth != "" {
			pair, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(auth), "="))
			var found bool
			if login.Username, login.Password, found = strings.Cut(string(pair), ":"); err != nil || !found {
				return fmt.Errorf("%w: %s: auth must be base64 of username:password", errMalformed, name)
			}
		}
		k.add(address, Credential{Login: login, Secret: secret})
	}
	return nil
}
