package run

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
)

const (
	outboundProgram = "slirp4netns"
	// outboundSubnet is for documentation, so it hides no real network. The relay answers DNS at its third address.
	outboundSubnet, outboundDNS = "198.51.100.0/24", "198.51.100.3"
	resolverFile                = "resolv.conf"
)

// openOutbound gives the node a default route. A program turns its packets into ordinary sockets of the machine's, so
// the machine forwards nothing and needs no rule. It runs until the node ends; if it ends first, failed hears why.
func openOutbound(ctx context.Context, w workspace, machine network, failed func(error)) error {
	if err := os.WriteFile(w.path(resolverFile), []byte("nameserver "+outboundDNS+"\n"), 0o644); err != nil {
		return err
	}
	ready, tellReady, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ready.Close()
	var said bytes.Buffer
	relay := exec.Command(outboundProgram, "--configure", "--cidr", outboundSubnet, "--mtu", "1500", "--disable-host-loopback",
		"--enable-seccomp", "--ready-fd", "3", "--netns-type", "path", "/proc/1/ns/net", "out")
	relay.Stderr, relay.ExtraFiles = &said, []*os.File{tellReady}
	err = machine.do(relay.Start)
	if _ = tellReady.Close(); err != nil {
		return err
	}
	ended := func() error {
		_ = relay.Wait()
		return fmt.Errorf("%s ended (%s): %s", outboundProgram, relay.ProcessState, bytes.TrimSpace(said.Bytes()))
	}
	defer context.AfterFunc(ctx, func() { _ = ready.Close() })()
	switch _, err := ready.Read(make([]byte, 1)); {
	case err == io.EOF:
		return ended()
	case err != nil:
		return err
	}
	go func() { failed(ended()) }()
	return nil
}
