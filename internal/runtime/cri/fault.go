package cri

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Fault is how a call to the runtime went wrong.
type Fault uint8

// The faults.
const (
	NoFault     Fault = iota
	Failed            // for a reason that only the error's text gives
	NotFound          // the runtime has no such sandbox, container or image
	Invalid           // it objects to the request
	Unsupported       // it does not have that call
	Overloaded        // it has too many such requests
	TimedOut          // the runtime hangs, or a command that it ran took too long: both give the same error
	Unreachable       // the runtime is down, or went away before it answered
)

// FaultOf takes any error, and nil.
func FaultOf(err error) Fault {
	switch status.Code(err) {
	case codes.OK:
		return NoFault
	case codes.NotFound:
		return NotFound
	case codes.InvalidArgument:
		return Invalid
	case codes.ResourceExhausted:
		return Overloaded
	case codes.DeadlineExceeded:
		return TimedOut
	case codes.Unavailable, codes.Canceled: // a runtime that is stopping cancels its calls
		return Unreachable
	case codes.Unimplemented:
		return Unsupported
	default:
		if strings.Contains(status.Convert(err).Message(), "not implemented yet") { // containerd 2.2 gives that no code
			return Unsupported
		}
		return Failed
	}
}
