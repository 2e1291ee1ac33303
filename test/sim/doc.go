// Package sim runs the agent's deciding code against models of the runtime, the API server and the node, on one thread and
// a fake clock. docs/reliability.md has its rules.
//
// A run has up to 90 seconds of chaos, then calm, then the deletion of everything. A third of the runs have offline
// recovery and a long outage, and a quarter replay their recordings. A fault excuses only the instance or sandbox that it
// struck. A sweep prints how often each fault and each kind of step occurred, and the fixed seeds fail if a count is zero.
// `make simulate-coverage` shows what the seeds reach.
//
// A seed replays only for as long as the code stays the same, so keep a finding as a transcript in
// internal/pod/plan/testdata. To add:
//
//   - a fault at a moment of its own: actions, in actions.go; one that strikes calls: rated, in faults.go;
//   - a rule: a call of broke, where the model acts;
//   - a cause to stop an instance, end a pod or retry early: condemn, allowEnd or changed, where the model makes it true;
//   - something that has to converge, or must not leak: whyNotConverged or whatIsLeft.
//
// The watches and the source of manifests are stand-ins. Local, NFS and iSCSI mounts, fsGroup, SELinux and expansion are
// left out. The contract test in ./containerd covers neither a restart of the runtime nor a cancelled call.
package sim
