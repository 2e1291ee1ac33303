package hardware

import (
	"context"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/hardware/inventory"
	"cleat/internal/hardware/placement"
	"cleat/internal/pod/podspec"
)

// The interfaces here are all that a Manager touches. Every call ends in its own time, and soon after its context.

// DevicePlugin is a connected device plugin. An error that the plugin itself gave is an inventory.RefusedError.
type DevicePlugin interface {
	// Prefer returns the devices that the plugin would give.
	Prefer(ctx context.Context, question placement.Question) ([]string, error)
	// Allocate returns what a container needs in order to use the devices: a ContainerAllocateResponse, encoded.
	Allocate(ctx context.Context, ids []string) ([]byte, error)
	PreStart(ctx context.Context, ids []string) error
}

// Driver is one instance of a DRA driver. A call is for one claim, so that a claim that hangs holds up no other.
type Driver interface {
	Prepare(ctx context.Context, claim inventory.Claim) ([]inventory.ClaimDevice, error)
	Unprepare(ctx context.Context, claim inventory.Claim) error
}

// ClaimServer is the API server.
type ClaimServer interface {
	Claim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error)
	// DeleteSlices removes a driver's ResourceSlices for this node.
	DeleteSlices(ctx context.Context, driver string) error
}

// Store keeps the checkpoint.
type Store interface {
	// Save returns once the checkpoint is on disk. Calls never overlap.
	Save(checkpoint inventory.Checkpoint) error
}

// Workers reaches pods' workers. No method blocks.
type Workers interface {
	Wake(uid types.UID)
	WakeAll()
	DependencyChanged(uid types.UID, dependency podspec.Dependency)
}
