# Resizes that the upstream kubelet has deferred stay so when the agent takes over, and happen once there is room.
share() { echo "{requests: {cpu: \"$(($(nproc) * $1 * 10))m\"}}"; } # share PERCENT
deferred() { is "pod/$1" 'cond("PodResizePending").reason == "Deferred"'; }
static neighbour "$IDLE" ".spec.containers[0].resources = $(share 70)"
AGENT=$CLEAT_CACHE/bin/kubelet start_agent
run container "$IDLE" ".spec.containers[0].resources = $(share 5)"
run whole "$IDLE" ".spec.resources = $(share 5)"
for p in neighbour-node1 container whole; do within 60 "$p is Ready" ready pod/$p; done
k patch pod container --subresource resize -p "$(jq -n "{spec: {containers: [{name: \"main\", resources: $(share 35)}]}}")"
k patch pod whole --subresource resize -p "$(jq -n "{spec: {resources: $(share 35)}}")"
for p in container whole; do within 60 "upstream defers the resize of $p" deferred $p; done

restart_agent
also throughout 5 "a container's resize stays deferred" deferred container
also throughout 5 "a whole pod's resize stays deferred" deferred whole

rm "$MANIFESTS/neighbour.yaml"
for p in container whole; do
  within 60 "$p is resized once there is room" is pod/$p 'cond("PodResizePending") == null and cond("PodResizeInProgress") == null'
done
