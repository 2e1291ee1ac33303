# A volume of a kind that the agent cannot mount stays in volumesInUse while it is mounted, so that nobody detaches it.
# For cleat only. A tmpfs stands in for the disk that the upstream kubelet mounted.
volume=kubernetes.io/fc/3600508b400105e21
in_use() { is node/node1 "(.status.volumesInUse // []) == [$*]"; }
start_agent
kill_agent
inside mkdir -p /var/lib/kubelet/plugins/$volume
inside mount -t tmpfs disk /var/lib/kubelet/plugins/$volume
write_status node/node1 "{\"volumesInUse\": [\"$volume\"]}" >/dev/null

restart_agent
throughout 10 "the mounted volume is listed" in_use "\"$volume\""

inside umount /var/lib/kubelet/plugins/$volume
restart_agent
within 30 "the unmounted volume is not" in_use
