# An agent that starts while the API server is down still replaces and removes static pods, and leaves the other pods alone.
# Upstream 1.37 fails this: the container of a removed manifest still ran 45 s later.
start_agent
static edited "echo v1 >>/m/edited; $IDLE"
static removed "$IDLE"
run ordinary "$IDLE"
for p in edited-node1 removed-node1 ordinary; do within 60 "$p is Ready" ready pod/$p; done
ordinary=$(id_of ordinary)
old=$(id_of edited-node1)
replaced() { local now; now=$(live edited-node1 container) && [[ -n $now && $now != *$old* ]]; }

stop_api
kill_agent
box agent "$NAME" "$AGENT"
static added "echo ran >>/m/added; $IDLE"
within 60 "a new static pod starts" marked added ran

static edited "echo v2 >>/m/edited; $IDLE"
rm "$MANIFESTS/removed.yaml"
within 45 "the removed pod stops" prints "" live removed-node1 container
within 45 "the edited pod's old container gives way to a new one" replaced
within 10 "each version ran once" marked edited "v1 v2"
throughout 5 "the ordinary pod's container is left alone" prints "$ordinary" live ordinary container

start_api
within 90 "the removed pod's mirror goes" absent pod/removed-node1
within 110 "the edited pod's mirror catches up" is pod/edited-node1 '(.spec.containers[0].command[2] | contains("v2")) and main.ready'
must "the ordinary pod still runs the same container" prints "$ordinary" live ordinary container
