# Runs cleat shadow on every Linux node. It changes nothing; `kubectl delete -f` ends it.
# It needs no Role: it reads with the kubelet's own credentials, which reach only this node's pods and what they name.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cleat-shadow
  namespace: kube-system
spec:
  selector:
    matchLabels: {app: cleat-shadow}
  template:
    metadata:
      labels: {app: cleat-shadow}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9270"}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      hostPID: true # to find the kubelet, and its flags
      hostNetwork: true # to reach the API server as the kubelet does
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: shadow
          image: localhost/cleat:VERSION
          imagePullPolicy: IfNotPresent
          args: [shadow, --node-root=/node, "--metrics=:9270"]
          ports: [{name: metrics, containerPort: 9270}]
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: spc_t} # or SELinux keeps it from the runtime's socket
            capabilities:
              drop: [ALL]
              add: [SYS_CHROOT, DAC_READ_SEARCH] # to enter /node, and to read files that pods' users own
          volumeMounts:
            # Propagation shows it the volumes of later pods.
            - {name: node, mountPath: /node, readOnly: true, mountPropagation: HostToContainer}
            - {name: report, mountPath: /var/lib/cleat-shadow}
      volumes:
        - {name: node, hostPath: {path: /}}
        - {name: report, hostPath: {path: /var/lib/cleat-shadow, type: DirectoryOrCreate}}
