# What every check may use. NAME is the box, BOX its folder (the same path inside), AGENT the agent under test.
BUSYBOX=registry.k8s.io/e2e-test-images/busybox:1.37.0-2
IDLE='trap "exit 0" TERM; sleep 99999 & wait'  # leaves at once when asked
DEAF='trap "" TERM; while :; do sleep 1; done' # has to be killed
MANIFESTS=$BOX/kubernetes/manifests
CONFIG=$BOX/kubelet/config.yaml
MARKS=$BOX/marks # pods from `pod` see it at /m: a record of what really ran
mkdir -p "$MARKS"

fail() { echo "$*" >&2; exit 1; }
inside() { box in "$NAME" "$@"; }
k() { inside kubectl "$@"; }

# A command given to the next three runs without set -e: join its steps with &&. On failure its last output is shown.
try() { "$@" &>"$BOX/seen"; }
refuted() { cat "$BOX/seen" >&2; fail "$@"; }

# must WHAT COMMAND...: the command succeeds now.
must() { try "${@:2}" || refuted "not so: $1"; }

# within SECONDS WHAT COMMAND...: the command succeeds before the time is up.
within() {
  local end=$((SECONDS + $1))
  until try "${@:3}"; do ((SECONDS < end)) || refuted "not within $1 s: $2"; sleep 0.3; done
}

# throughout SECONDS WHAT COMMAND...: the command succeeds every time until then.
throughout() {
  local end=$((SECONDS + $1))
  while ((SECONDS < end)); do try "${@:3}" || refuted "did not hold: $2"; sleep 0.5; done
}

# also ASSERTION...: one of those three, whose failure lets the check go on, and fails it at its end.
also() { ("$@") 2>"$BOX/also" || { cat "$BOX/also" >&2; FAULTS+="${FAULTS:+; }$(tail -n 1 "$BOX/also")"; }; }
FAULTS=
trap '[[ -z $FAULTS ]] || fail "$FAULTS"' EXIT

# prints TEXT COMMAND...: the command succeeds and prints exactly that.
prints() { local got; got=$("${@:2}") && echo "wanted: $1"$'\n'"got:    $got" && [[ $got == "$1" ]]; }

# marked FILE WORDS: the pods wrote exactly these lines to /m/FILE.
marked() { prints "$2" paste -sd ' ' "$MARKS/$1"; }

# Words for the jq expressions below.
WORDS='def cond($type): first(.status.conditions[]? | select(.type == $type)) // null;
  def ctr($name): first(.status.containerStatuses[]? | select(.name == $name)) // null;
  def main: ctr("main");
  def ended: .status.phase == "Succeeded" or .status.phase == "Failed";'

# is KIND/NAME JQ: the object exists and the expression is true of it.
is() { k get "$1" -o json | jq -e "$WORDS if ($2) then true else .status, false end"; }
# value KIND/NAME JQ: prints the expression's value, which must not be null.
value() { k get "$1" -o json | jq -rcS "$WORDS ($2) | if . == null then error(\"no such value\") else . end"; }
ready() { is "$1" 'cond("Ready").status == "True"'; }
absent() { local found; found=$(k get "$1" --ignore-not-found -o name) && [[ -z $found ]]; }
# events JQ: the expression is true of the list of events in the default namespace.
events() { k get events -o json | jq -e ".items | if ($1) then true else (.[] | [.involvedObject.name, .reason, .message] | @text), false end"; }

# write_status KIND/NAME JSON: merges into the status, as another controller would. Prints the result.
write_status() { k patch "$1" --subresource status -p "{\"status\": $2}" -o json; }

start_agent() { box agent "$NAME" "$AGENT" "$@"; within 60 "the node is Ready" ready node/node1; }
kill_agent() { box stop "$NAME" agent KILL; }

# The node still reads Ready after a kill, so this waits until the new agent has run a pod to its end.
restart_agent() {
  local canary=canary-$SECONDS
  kill_agent
  start_agent "$@"
  run $canary true '.spec += {restartPolicy: "Never", hostNetwork: true}'
  within 60 "the restarted agent runs a pod" is pod/$canary '.status.phase == "Succeeded"'
}

stop_api() { box stop "$NAME" apiserver KILL; }
start_api() { box start "$NAME" apiserver; within 90 "the API server is back" k get --raw /readyz; }

# pod NAME SCRIPT [JQ]: prints a pod that runs the script in busybox, edited by the jq filter.
pod() {
  jq -n --arg name "$1" --arg script "$2" --arg image $BUSYBOX --arg marks "$MARKS" --arg idle "$IDLE" --arg deaf "$DEAF" '
    def container($name; $script): {name: $name, image: $image, command: ["sh", "-c", $script],
      volumeMounts: [{name: "marks", mountPath: "/m"}]};
    {apiVersion: "v1", kind: "Pod", metadata: {name: $name}, spec: {containers: [container("main"; $script)],
      volumes: [{name: "marks", hostPath: {path: $marks}}]}} | '"${3:-.}"
}

# run NAME SCRIPT [JQ]: creates that pod, bound to the node.
run() { pod "$1" "$2" ".spec.nodeName = \"node1\" | ${3:-.}" | k create -f - >/dev/null; }

# static NAME SCRIPT [JQ]: writes or replaces that pod's manifest in one step. Its mirror is pod/NAME-node1.
static() { pod "$@" >"$BOX/manifest" && mv "$BOX/manifest" "$MANIFESTS/$1.yaml"; }

# gate FILE: a script step that waits until the check creates $MARKS/FILE.
gate() { echo "until [ -e /m/$1 ]; do sleep 0.2; done"; }

# record KIND [FILE]: from now on, appends every version of every pod or node to the file, one to a line.
record() {
  local path=/api/v1/${1%s}s file=${2:-$BOX/${1%s}.record} list
  list=$(k get --raw "$path")
  jq -c '.items[]' <<<"$list" >"$file"
  k get --raw "$path?watch=1&resourceVersion=$(jq -r .metadata.resourceVersion <<<"$list")" 2>/dev/null |
    jq -c --unbuffered .object >>"$file" &
}

# versions KIND/NAME JQ: the expression is true of the list of recorded versions, which reaches to the present one.
versions() {
  local file=$BOX/${1%/*}.record now
  now=$(value "$1" .metadata.resourceVersion) || return
  for _ in {1..50}; do grep -q "\"resourceVersion\":\"$now\"" "$file" && break; sleep 0.2; done
  jq -ceRn --arg name "${1#*/}" --arg now "$now" "$WORDS"'[inputs | fromjson? | select(.metadata.name == $name)]
    | if all(.metadata.resourceVersion != $now) then error("the record has stopped")
      elif ('"$2"') then true else .[].status, false end' "$file"
}
always() { versions "$1" "all($2)"; }
steady() { versions "$1" "map($2) | unique | length == 1"; }

# What the runtime holds, whatever the API says. KIND is container or sandbox.
runtime() { inside env CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=1 ctr -n k8s.io "$@"; }
# known POD KIND, live POD KIND: print the IDs of all of them, or of those that run.
known() { runtime containers ls -q "labels.\"io.kubernetes.pod.name\"==$1,labels.\"io.cri-containerd.kind\"==$2"; }
live() {
  local ids
  ids=$(known "$@") && runtime tasks ls | ids=$ids awk '$3 == "RUNNING" && index(ENVIRON["ids"], $1) { print $1 }'
}
# id_of POD: prints the ID that the API gives for the container named main.
id_of() { value "pod/$1" 'main.containerID | sub(".*://"; "")'; }
# containerd's CRI service sees what ctr removed only after this.
restart_runtime() {
  box stop "$NAME" containerd
  box start "$NAME" containerd
  within 60 "containerd is back" runtime version
}

# The network hands out addresses in order from .2, so the last one tells how many sandboxes have asked.
sandboxes_made() { awk -F. '{ print $4 - 1 }' "$BOX/cni/networks/box/last_reserved_ip.0"; }
addresses_held() { find "$BOX/cni/networks/box" -name '10.*' | wc -l; }
