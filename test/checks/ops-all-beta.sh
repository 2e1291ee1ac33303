# AllBeta=false turns off the beta features that can be turned off, and names those that stay. For cleat only.
echo 'featureGates: {AllBeta: false}' >>"$CONFIG"
start_agent
k create clusterrolebinding checkpoints --clusterrole cluster-admin --user kube-apiserver-kubelet-client
client=/etc/kubernetes/pki/apiserver-kubelet-client
checkpoint() {
  inside curl -ks -X POST --cert $client.crt --key $client.key https://127.0.0.1:10250/checkpoint/default/none/main >"$BOX/said" &&
    cat "$BOX/said" && grep -q ContainerCheckpoint "$BOX/said"
}
also must "the log says where the setting has no effect" grep 'AllBeta.*no effect' "$BOX/agent.log"
within 10 "checkpoints are refused for their gate" checkpoint
