# The runtime is killed and comes back: an exit that happened meanwhile is reported, and nothing else restarts.
start_agent
script() { echo "echo $1 >>/m/starts; $2"; }
for p in one two; do run $p "$(script $p "$IDLE")"; done
pod static "$(script static "$IDLE")" >"$BOX/static" && mv "$BOX/static" "$MANIFESTS"
run job "$(script job 'until [ -e /m/exit ]; do sleep 0.2; done; touch /m/exiting; exit 7')" '.spec.restartPolicy = "Never"'
for p in one two static-node1 job; do within 60 "$p is Ready" ready pod/$p; done
identity() { k get pod one two static-node1 -o json | jq -c '[.items[].status | .podIP, (.containerStatuses[0] | .containerID, .restartCount)]'; }
before=$(identity)
record pods "$BOX/pods.json"

box stop "$NAME" containerd KILL
touch "$MARKS/exit"
within 10 "the job exits while the runtime is away" test -e "$MARKS/exiting"
run late "$(script late "$IDLE")"
sleep 12
box start "$NAME" containerd

within 45 "the exit is reported" is pod/job '.status.phase == "Failed" and main.state.terminated'
# containerd 2 loses the code of an exit that it missed, and gives 255.
must "the exit code is the runtime's" is pod/job 'main.state.terminated.exitCode | IN(7, 255)'
within 60 "the pod that arrived meanwhile is Ready" ready pod/late
within 30 "the node is Ready" ready node/node1
for p in one two static-node1; do
  within 20 "$p is Ready" ready pod/$p
  k exec $p -- true || fail "no exec into $p"
done
[[ $(identity) == "$before" ]] || fail "containers or addresses changed"
[[ $(sort "$MARKS/starts" | xargs) == "job late one static two" ]] || fail "started: $(xargs <"$MARKS/starts")"
jq -se 'map(select(.metadata.name | IN("one", "two", "static-node1")).status) |
  length >= 3 and all(.phase == "Running" and .containerStatuses[0].state.running)' "$BOX/pods.json" ||
  fail "a pod that never stopped was reported as not running"
k delete pod one --wait=false
within 30 "a pod from before can be deleted" absent pod/one
