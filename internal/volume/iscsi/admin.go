package iscsi

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
)

// Exit codes of iscsiadm.
const (
	noSession     = 2
	alreadyExists = 15
	noRecord      = 21
)

// CHAP is how to prove to a target who the node is. Secret has the keys that the API documents.
type CHAP struct {
	Discovery, Session bool
	Secret             map[string]string
}

// run never quotes its arguments, which may be secrets.
func run(ctx context.Context, program string, args ...string) (string, error) {
	out, err := exec.CommandContext(ctx, program, args...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s (%w)", strings.Join(strings.Fields(string(out)), " "), err)
	}
	return string(out), nil
}

func ignoring(err error, codes ...int) error {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && slices.Contains(codes, exit.ExitCode()) {
		return nil
	}
	return err
}

// record is the arguments that select one record of iscsiadm's database.
type record []string

func interfaceRecord(name string) record { return record{"-m", "iface", "-I", name} }

func nodeRecord(portal, target, iface string) record {
	return record{"-m", "node", "-p", portal, "-T", target, "-I", iface}
}

func (r record) do(ctx context.Context, args ...string) error {
	_, err := run(ctx, "iscsiadm", slices.Concat(r, args)...)
	return err
}

// ensure keeps a record that is there, which an administrator may have tuned.
func (r record) ensure(ctx context.Context) error {
	if r.do(ctx, "-o", "show") == nil {
		return nil
	}
	return ignoring(r.do(ctx, "-o", "new"), alreadyExists)
}

func (r record) set(ctx context.Context, name, value string) error {
	return r.do(ctx, "-o", "update", "-n", name, "-v", value)
}

func (r record) authenticate(ctx context.Context, prefix string, secret map[string]string) error {
	if err := r.set(ctx, prefix+"authmethod", "CHAP"); err != nil {
		return err
	}
	for _, key := range []string{"username", "password", "username_in", "password_in"} {
		if value := secret[prefix+key]; value != "" && r.set(ctx, prefix+key, value) != nil {
			return fmt.Errorf("iscsiadm does not take the Secret's %s", prefix+key) // its own words may quote the value
		}
	}
	return nil
}

// copyInterface makes the interface that has the volume's own initiator name.
func (l LUN) copyInterface(ctx context.Context) error {
	shown, err := run(ctx, "iscsiadm", append(interfaceRecord(l.Template), "-o", "show")...)
	if err != nil {
		return err
	}
	own := interfaceRecord(l.Interface)
	if err := own.ensure(ctx); err != nil {
		return err
	}
	for line := range strings.Lines(shown) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " = ")
		if strings.HasPrefix(name, "iface.") && name != "iface.iscsi_ifacename" && value != "<empty>" {
			if err := own.set(ctx, name, value); err != nil {
				return err
			}
		}
	}
	return own.set(ctx, "iface.initiatorname", l.InitiatorName)
}

// logIn makes a record of this one target. A discovery that is stored would make one of each target at the portal,
// and some nodes log in to all their records when they boot.
func (l LUN) logIn(ctx context.Context, portal string, chap CHAP) error {
	if chap.Discovery {
		discovery := record{"-m", "discoverydb", "-t", "sendtargets", "-p", portal, "-I", l.Interface}
		err := discovery.ensure(ctx)
		if err == nil {
			err = discovery.authenticate(ctx, "discovery.sendtargets.auth.", chap.Secret)
		}
		if err == nil {
			err = discovery.do(ctx, "--discover", "-o", "nonpersistent")
		}
		if err != nil {
			return fmt.Errorf("discovery: %w", err)
		}
	}
	node := nodeRecord(portal, l.Target, l.Interface)
	if err := node.ensure(ctx); err != nil {
		return err
	}
	// Otherwise the node would get the target's other disks too, and get them again at each boot.
	_ = node.set(ctx, "node.session.scan", "manual") // older versions lack the setting
	if err := node.set(ctx, "node.startup", "manual"); err != nil {
		return err
	}
	if chap.Session {
		if err := node.authenticate(ctx, "node.session.auth.", chap.Secret); err != nil {
			return err
		}
	}
	return ignoring(node.do(ctx, "--login"), alreadyExists)
}

// logOut also removes the record, which holds the secrets.
func (r record) logOut(ctx context.Context) error {
	if err := ignoring(r.do(ctx, "--logout"), noSession, noRecord); err != nil {
		return err
	}
	return ignoring(r.do(ctx, "-o", "delete"), noSession, noRecord)
}
