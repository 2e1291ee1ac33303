# No probe kills before the latest moment at which upstream's might, a near miss costs no period, and a hung child delays
# no failure. For cleat only: when upstream probes depends on the phase of its clock.
start_agent
run hung "$IDLE" '.spec.containers[0].readinessProbe = {periodSeconds: 1, timeoutSeconds: 1, failureThreshold: 1,
  exec: {command: ["sh", "-c", "[ ! -e /m/hang ] || { touch /m/hanging; sleep 60; true; }"]}}'
within 60 "the first pod is Ready" ready pod/hung

# up_after NAME SECONDS KIND SETTINGS: a pod whose probe of that kind passes from then on.
up_after() {
  run "$1" "sleep $2; touch /tmp/up; $IDLE" ".spec.terminationGracePeriodSeconds = 1 |
    .spec.containers[0].$3 = {exec: {command: [\"test\", \"-e\", \"/tmp/up\"]}, timeoutSeconds: 5} + $4"
}
up_after startup 18 startupProbe '{periodSeconds: 15, failureThreshold: 2}'
up_after liveness 16 livenessProbe '{initialDelaySeconds: 11, periodSeconds: 10, failureThreshold: 1}'
up_after quick-startup 1 startupProbe '{periodSeconds: 50}'
up_after quick-readiness 1 readinessProbe '{periodSeconds: 50}'
for p in quick-startup quick-readiness; do
  within 60 "$p runs" is pod/$p main.state.running
  also within 12 "$p is Ready soon after a near miss" ready pod/$p
done
within 60 "the slow starter is Ready or killed" is pod/startup 'main.ready or main.restartCount > 0'
also must "a startup probe allows its threshold of whole periods" is pod/startup 'main.restartCount == 0'
also must "a liveness probe waits for the first tick after its delay" is pod/liveness 'main.restartCount == 0'

within 30 "the first pod is still Ready" ready pod/hung
touch "$MARKS/hang"
within 30 "its probe hangs" test -e "$MARKS/hanging"
within 8 "a probe whose child hangs fails" is pod/hung 'main.ready == false'
