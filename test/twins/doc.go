// Package twins plays scenarios under the upstream kubelet and under cleat at the same time, each in a cluster of its
// own, and compares what a user can see.
//
// An act waits until both pods have come to rest, or for a cue such as a back-off, so the outcome does not depend on the
// machine's speed. Each container runs a small actor that reports what it saw: its image, settings, limit, hooks and
// signals. Both agents have a back-off of at most 10 s, and a resync of 10 s. The states between two rests, eviction,
// static pods and persistent volumes are not compared.
//
// Cleat may be sooner, but not later by over 5 s and a quarter. It may not kill over 1.5 s sooner after a notice, or 5 s
// sooner after a probe fails. A difference counts if it comes three times running. It is printed as one line, and the first
// scenario of its kind is shrunk. If cleat is better on purpose, give it a row in docs/differences.md, and allow the line in
// intended.txt.
//
// Upstream's side of a scenario that agreed is kept in $CLEAT_CACHE/twins, and played again only if cleat differs from it.
// `make twins` also takes:
//
//	ONLY=7,/tmp/small.yaml   these seeds and scenario files; a failure prints its scenario in that form
//	FOR=10m                  begin no play after that long, and name the seeds that are left
//	SHRINK=false             save the minutes that shrinking takes
//	AGENT=...kubelet         play upstream against itself, which tests the tool
package twins
