package persistent

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/pod/podspec"
	"cleat/internal/volume/csi"
)

const factPrefix = "csi.storage.k8s.io/"

// addPodFacts adds what the driver asks to know of the pod, and returns the secrets of the call to publish.
// They override a volume's own attributes, which a pod's author could otherwise use to pass for another.
func (m *Manager) addPodFacts(ctx context.Context, described *csi.Volume, volume *Volume, driver *csi.Driver) (map[string]string, error) {
	secrets, err := m.secrets(ctx, volume.PV.Spec.CSI.NodePublishSecretRef)
	if err != nil {
		return nil, err
	}
	pod, attributes := volume.pod, map[string]string{}
	maps.Copy(attributes, described.Attributes)
	described.Attributes = attributes
	if ptr.Deref(driver.Spec.PodInfoOnMount, false) {
		attributes[factPrefix+"pod.name"] = pod.Name
		attributes[factPrefix+"pod.namespace"] = pod.Namespace
		attributes[factPrefix+"pod.uid"] = string(pod.UID)
		attributes[factPrefix+"serviceAccount.name"] = pod.Spec.ServiceAccountName
		attributes[factPrefix+"ephemeral"] = strconv.FormatBool(volume.Claim == "")
	}
	if len(driver.Spec.TokenRequests) == 0 {
		return secrets, nil
	}
	tokens := map[string]authenticationv1.TokenRequestStatus{}
	for _, request := range driver.Spec.TokenRequests {
		token, _, err := m.Objects.Token(ctx, pod, request.Audience, request.ExpirationSeconds)
		if err != nil {
			return nil, err
		}
		expires, err := expiry(token)
		if err != nil {
			return nil, err
		}
		tokens[request.Audience] = authenticationv1.TokenRequestStatus{Token: token, ExpirationTimestamp: expires}
	}
	text, err := json.Marshal(tokens)
	carrier := attributes
	if ptr.Deref(driver.Spec.ServiceAccountTokenInSecrets, false) {
		carrier = secrets
	}
	carrier[factPrefix+"serviceAccount.tokens"] = string(text)
	return secrets, err
}

// expiry reads the time at which a service account token ends.
func expiry(token string) (metav1.Time, error) {
	var claims struct {
		Expires int64 `json:"exp"`
	}
	_, rest, _ := strings.Cut(token, ".")
	encoded, _, _ := strings.Cut(rest, ".")
	if payload, err := base64.RawURLEncoding.DecodeString(encoded); err != nil || json.Unmarshal(payload, &claims) != nil {
		return metav1.Time{}, errors.New("the API server issued a token that is not a JWT") // the cause could quote it
	}
	return metav1.Unix(claims.Expires, 0), nil
}

func (m *Manager) secrets(ctx context.Context, ref *v1.SecretReference) (map[string]string, error) {
	values := map[string]string{}
	if ref == nil {
		return values, nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	secret, err := m.Objects.Secret(ctx, ref.Namespace, ref.Name)
	if apierrors.IsNotFound(err) {
		err = &podspec.Problem{Cause: podspec.ObjectMissing, Message: err.Error()}
	}
	if err != nil {
		return nil, fmt.Errorf("getting secret %s/%s for the volume's driver: %w", ref.Namespace, ref.Name, err)
	}
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, nil
}
