// Package handover lets cleat and the upstream kubelet take turns on one node. Nearly all that they share is in the
// runtime and in pods' folders; what is left is to never run at once, and upstream's record of pods' resources.
package handover

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"syscall"
)

// Options say where another agent's kubelet API would be.
type Options struct {
	EnableServer bool
	Address      string
	Port         int32
}

// Take fails if another agent runs here.
func Take(ctx context.Context, options Options) error {
	if !options.EnableServer {
		return nil
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(options.Address, strconv.Itoa(int(options.Port))))
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("port %d is taken, so a kubelet or another cleat probably runs here: stop it first", options.Port)
	} else if err == nil {
		_ = listener.Close()
	}
	return nil
}
