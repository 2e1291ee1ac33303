# A credential provider that wants an annotation which the pod's service account lacks is passed over without a warning.
mkdir "$BOX/providers"
printf '#!/bin/sh\nexit 1\n' >"$BOX/providers/choosy"
chmod +x "$BOX/providers/choosy"
cat >"$BOX/providers.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
- name: choosy
  apiVersion: credentialprovider.kubelet.k8s.io/v1
  matchImages: [registry.k8s.io]
  defaultCacheDuration: 1m
  tokenAttributes:
    serviceAccountTokenAudience: registry
    cacheType: ServiceAccount
    requireServiceAccount: true
    requiredServiceAccountAnnotationKeys: [example.com/role]
YAML
start_agent --image-credential-provider-config "$BOX/providers.yaml" --image-credential-provider-bin-dir "$BOX/providers"
run app "$IDLE"
within 60 "the pod has pulled its image and started" events 'map(.reason) | contains(["Pulling", "Started"])'
must "the pod has no warning" events 'all(.involvedObject.name != "app" or .type == "Normal")'
