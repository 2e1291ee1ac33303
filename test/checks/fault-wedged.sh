# An agent whose work is stuck, here behind a log that nobody reads, fails its health check, and passes again once it moves.
# For cleat only.
mkfifo "$BOX/pipe"
exec 3<>"$BOX/pipe"
printf '#!/bin/sh\nexec %s "$@" 2>%s\n' "$AGENT" "$BOX/pipe" >"$BOX/piped"
chmod +x "$BOX/piped"
AGENT=$BOX/piped start_agent
health() { inside curl -s -m 15 -o /dev/null -w '%{http_code}' http://127.0.0.1:10248/healthz/syncloop; }
within 10 "the agent is healthy" prints 200 health

dd if=/dev/zero of="$BOX/pipe" bs=1 oflag=nonblock 2>/dev/null || true # until it is full
run app "$IDLE"
sleep 50
must "the agent is stuck" prints "" live app container
within 30 "the health check fails" prints 500 health

inside cat "$BOX/pipe" >>"$BOX/agent.log" &
within 60 "the pod runs" ready pod/app
within 10 "the agent is healthy again" prints 200 health
