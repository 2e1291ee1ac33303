# A Secret's value reaches no event and no line of the agent's log, whichever failure quotes it. For cleat only.
start_agent
k create secret generic login --from-literal probe=/tangerine-1 --from-literal args=/tangerine-2 \
  --from-literal path="$(printf 'tangerine%.0s' {1..30})" # too long for a file's name
given() { echo ".spec.containers[0].env = [{name: \"WORD\", valueFrom: {secretKeyRef: {name: \"login\", key: \"$1\"}}}]"; }
run probe "$IDLE" "$(given probe)"' |
  .spec.containers[0].readinessProbe = {exec: {command: ["sh", "-c", "echo no login with $WORD; exit 1"]}, periodSeconds: 2, timeoutSeconds: 5}'
run args true "$(given args)"' | .spec.containers[0].command = ["$(WORD)"]'
run path "$IDLE" "$(given path)"' | .spec.volumes += [{name: "data", emptyDir: {}}] |
  .spec.containers[0].volumeMounts += [{name: "data", mountPath: "/data", subPathExpr: "$(WORD)"}]'

within 60 "the probe's failure is told" events 'any(.involvedObject.name == "probe" and (.message | contains("no login with")))'
for p in args path; do within 60 "the failure of $p is told" events "any(.involvedObject.name == \"$p\" and .reason == \"Failed\")"; done
unlogged() { ! grep "$@" "$BOX/agent.log"; }
for p in probe args path; do
  also must "no event about $p has the value" events "all(.involvedObject.name != \"$p\" or (.message | contains(\"tangerine\") | not))"
done
must "the agent's log has no value" unlogged tangerine
