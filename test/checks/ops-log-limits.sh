# A fast writer's log is rotated near its limit, and compression follows no link. For cleat only.
printf '%s\n' 'containerLogMaxSize: 200Ki' 'containerLogMaxFiles: 50' >>"$CONFIG"
start_agent
run talker "$(gate go); for i in \$(seq 220); do seq 500; sleep 0.1; done; touch /m/done; $IDLE" # about the limit each second
within 60 "the pod is Ready" ready pod/talker
logs=$(echo "$BOX"/log/pods/default_talker_*/main)
echo private >"$BOX/private"
ln -s "$BOX/private" "$logs/0.log.20200101-000000"
touch "$MARKS/go"
within 90 "the container has written everything" test -e "$MARKS/done"
compressed() { ls "$logs"/*.gz; }
within 30 "a file has been compressed" compressed

box stop "$NAME" agent # so that the files hold still
mapfile -t files < <(find "$logs" -type f ! -name '*.tmp')
near_limit() { for f in "${files[@]}"; do zcat -f "$f" | wc -c; done | sort -n | awk 'END { print; exit $1 > 4 * 200 * 1024 }'; }
uncopied() { ! zgrep -l private "${files[@]}"; }
also must "no file is over four times the limit" near_limit
must "no log holds what the link leads to" uncopied
