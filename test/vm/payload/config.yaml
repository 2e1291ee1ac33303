# There is no cgroupDriver here: the runtime names it.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: /payload/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
staticPodPath: /etc/kubernetes/manifests
clusterDNS: [10.96.0.10]
resolvConf: ""
failSwapOn: false
memorySwap: {swapBehavior: LimitedSwap}
memoryReservationPolicy: TieredReservation
podPidsLimit: 500
systemReserved: {cpu: 500m, memory: 256Mi}
systemReservedCgroup: /system.slice
enforceNodeAllocatable: [pods, system-reserved-compressible]
evictionHard: {memory.available: 1Gi}
evictionPressureTransitionPeriod: 1s
shutdownGracePeriod: 60s
shutdownGracePeriodCriticalPods: 30s # no less than the others get, so a static pod goes last
