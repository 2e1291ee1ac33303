package host

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os/exec"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// hintChain tells kube-proxy and network plugins whether the node uses the legacy or the nft form of iptables.
	hintChain     = "KUBE-IPTABLES-HINT"
	firewallChain = "KUBE-FIREWALL"
	// A flush of the firewall gives no notice, and each look costs a process, so looks are rare.
	// kube-proxy, whose route_localnet makes the rule necessary, keeps a copy of its own.
	firewallPeriod = 5 * time.Minute
)

var dropForeignLoopback = []string{
	"-m", "comment", "--comment", "block incoming localnet connections",
	"--dst", "127.0.0.0/8", "!", "--src", "127.0.0.0/8",
	"-m", "conntrack", "!", "--ctstate", "RELATED,ESTABLISHED,DNAT", "-j", "DROP",
}

// KeepFirewall makes the kubelet's iptables chains, and makes them again after a flush, until the context ends.
func KeepFirewall(ctx context.Context) {
	if _, err := exec.LookPath("iptables"); err != nil {
		slog.Info("This machine has no iptables, so its chains are left out")
		return
	}
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		if err := ensureFirewall(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("Could not set up iptables chains", "error", err)
		}
	}, firewallPeriod, 0.1, true)
}

func ensureFirewall(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if iptables(ctx, "iptables", "filter", "-C", firewallChain, dropForeignLoopback...) == nil {
		return nil // it is made last, so the rest was made too
	}
	_ = ensure(ctx, "ip6tables", "mangle", "-S", "-N", hintChain) // a node may lack IPv6
	return errors.Join(
		ensure(ctx, "iptables", "mangle", "-S", "-N", hintChain),
		ensure(ctx, "iptables", "filter", "-S", "-N", firewallChain),
		ensure(ctx, "iptables", "filter", "-C", "-I", "INPUT", "-j", firewallChain),
		ensure(ctx, "iptables", "filter", "-C", "-I", "OUTPUT", "-j", firewallChain),
		ensure(ctx, "iptables", "filter", "-C", "-A", firewallChain, dropForeignLoopback...),
	)
}

// ensure runs the second verb unless the first finds the chain or rule.
func ensure(ctx context.Context, program, table, find, add, chain string, rule ...string) error {
	if iptables(ctx, program, table, find, chain, rule...) == nil {
		return nil
	}
	return iptables(ctx, program, table, add, chain, rule...)
}

func iptables(ctx context.Context, program, table, verb, chain string, rule ...string) error {
	args := slices.Concat([]string{"-w", "5", "-t", table, verb, chain}, rule)
	if output, err := exec.CommandContext(ctx, program, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s %s %s: %w: %s", program, verb, chain, err, strings.TrimSpace(string(output)))
	}
	return nil
}
