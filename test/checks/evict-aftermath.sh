# An eviction's event names what was short. Once the disk has room again, logs are kept, though DiskPressure still stands.
inside mount -t tmpfs -o size=128m tmpfs /var/lib/kubelet # pressure begins below 100Mi free
inside cp "$CONFIG" /var/lib/kubelet/config.yaml
start_agent
static survivor "[ -e /m/crashed ] || { echo last words; $(gate crash); touch /m/crashed; exit 1; }; $IDLE"
run hog "$(gate fill); dd if=/dev/zero of=/scratch/fill bs=1M count=40; $IDLE" '
  .spec.volumes += [{name: "scratch", emptyDir: {}}] | .spec.containers[0].volumeMounts += [{name: "scratch", mountPath: "/scratch"}]'
for p in survivor-node1 hog; do within 60 "$p is Ready" ready pod/$p; done

touch "$MARKS/fill"
within 90 "the hog is evicted" is pod/hog '.status.phase == "Failed" and .status.reason == "Evicted"'
within 20 "there is an event" events 'any(.reason == "Evicted")'
also must "the event has upstream's annotations" events 'any(.reason == "Evicted" and (.metadata.annotations
  | .starved_resource == "ephemeral-storage" and has("offending_containers") and has("offending_containers_usage")))'

has_room() { (($(inside df -m --output=avail /var/lib/kubelet | tail -n 1) > 110)); }
within 60 "the disk has room again" has_room
sleep 12 # either agent looks at the disk every 10 s at least
touch "$MARKS/crash"
within 60 "the container runs again" is pod/survivor-node1 'main.restartCount == 1 and main.ready'
throughout 5 "the log of the crash is kept" prints "last words" k logs --previous survivor-node1
must "the condition still stands" is node/node1 'cond("DiskPressure").status == "True"'
