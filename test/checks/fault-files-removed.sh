# Sockets, log links and a self-signed certificate are made again, whether they go while the agent runs or rot while it is down.
# For cleat only.
start_agent
run app "$IDLE"
within 60 "the pod is Ready" ready pod/app
linked() { inside sh -c 'test -f /var/log/containers/app_default_main-*.log'; }
socket=$BOX/kubelet/pod-resources/kubelet.sock
within 10 "its log has a link" linked
must "there is a socket and a certificate" test -S "$socket" -a -s "$BOX/kubelet/pki/kubelet.crt"

rm -r "${socket%/*}" "$BOX"/kubelet/pki/kubelet.{crt,key} "$BOX/log/containers"
also within 10 "the socket is back" test -S "$socket"
also within 10 "the link is back" linked
also within 10 "the certificate is back" test -s "$BOX/kubelet/pki/kubelet.crt"

restart_agent
kill_agent
: >"$BOX/kubelet/pki/kubelet.key"
box start "$NAME" agent
within 20 "an agent whose own key is empty serves" k exec app -- true
