# A resize tells the runtime the sandbox's new size. It needs a containerd that logs the call.
start_agent
run app "$IDLE" '.spec.containers[0].resources.requests.cpu = "125m"'
within 60 "the pod is Ready" ready pod/app
k patch pod app --subresource resize -p '{"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "500m"}}}]}}'
within 60 "the pod is resized" is pod/app 'main.resources.requests.cpu == "500m"'
within 5 "the runtime was told" grep -E 'UpdatePodSandboxResources for .*Resources: .*(cpu_shares|CpuShares):512' "$BOX/containerd.log"
