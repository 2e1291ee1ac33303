# The agent's name alone, typed on a terminal, prints its usage and starts nothing. For cleat only.
inside timeout -s KILL 15 script -qec "$AGENT" /dev/null </dev/null >"$BOX/said" || true
cat "$BOX/said"
must "it printed its usage" grep -q '^Usage:' "$BOX/said"
