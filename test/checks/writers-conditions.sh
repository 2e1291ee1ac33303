# Pod conditions written by others keep their values and times through a container crash and an agent restart.
start_agent
run app "$(gate crash); rm /m/crash; exit 1"
within 60 "the pod is Ready" ready pod/app
box stop "$NAME" controllers # the disruption controller would itself reset an old DisruptionTarget

write_status pod/app '{"conditions": [
  {"type": "example.com/Audited", "status": "True", "reason": "Passed", "message": "by the auditor",
   "lastProbeTime": "2020-01-02T03:04:05Z", "lastTransitionTime": "2020-01-01T00:00:00Z"},
  {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "message": "to make room",
   "lastTransitionTime": "2021-01-01T00:00:00Z"}]}' >/dev/null
record pods

touch "$MARKS/crash"
within 60 "the container is restarted" is pod/app 'main.restartCount == 1 and main.ready'
restart_agent
touch "$MARKS/crash"
within 60 "the new agent restarts it too" is pod/app 'main.restartCount == 2 and main.ready'

must "both conditions are there" is pod/app 'cond("example.com/Audited").reason == "Passed" and cond("DisruptionTarget").status == "True"'
must "the custom condition never changed" steady pod/app 'cond("example.com/Audited")'
must "DisruptionTarget never changed" steady pod/app 'cond("DisruptionTarget")'
