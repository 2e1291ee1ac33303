package credential

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/base/yamlfile"
)

// errMalformed stands in for the parsers' errors, which may quote what they could not read.
var errMalformed = errors.New("not a valid Docker configuration")

type dockerEntry struct {
	Login
	Auth string `json:"auth"` // base64 of username:password
}

func (k *keyring) addSecret(secret *v1.Secret) error {
	owner := &Owner{secret.UID, secret.Namespace, secret.Name}
	switch secret.Type {
	case v1.SecretTypeDockerConfigJson:
		return k.addDockerFile(bytes.NewReader(secret.Data[v1.DockerConfigJsonKey]), false, owner)
	case v1.SecretTypeDockercfg:
		return k.addDockerFile(bytes.NewReader(secret.Data[v1.DockerConfigKey]), true, owner)
	default:
		return fmt.Errorf("its type is %s, not %s", secret.Type, v1.SecretTypeDockerConfigJson)
	}
}

// addDockerFile reads a config.json or, if bare, a .dockercfg, which is the former's auths alone.
func (k *keyring) addDockerFile(content io.Reader, bare bool, secret *Owner) error {
	documents, err := yamlfile.Read("", content)
	if err != nil || len(documents) != 1 {
		return errMalformed
	}
	var file struct {
		Auths map[string]dockerEntry `json:"auths"`
	}
	if bare {
		err = json.Unmarshal(documents[0], &file.Auths)
	} else {
		err = json.Unmarshal(documents[0], &file)
	}
	if err != nil {
		return errMalformed
	}
	for _, address := range slices.Sorted(maps.Keys(file.Auths)) {
		login := file.Auths[address].Login
		if auth := file.Auths[address].Auth; auth != "" {
			pair, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(auth), "="))
			var found bool
			if login.Username, login.Password, found = strings.Cut(string(pair), ":"); err != nil || !found {
				return fmt.Errorf("%w: auth must be base64 of username:password", errMalformed)
			}
		}
		k.add(address, Credential{Login: login, Secret: secret})
	}
	return nil
}
