package csi

import (
	"context"

	storagev1 "k8s.io/api/storage/v1"

	"cleat/internal/kube"
)

// FollowObject tells what a driver's CSIDriver object says, with nil for none, until the context ends.
type FollowObject func(ctx context.Context, driver string, set func(*storagev1.CSIDriverSpec))

// NoObject is the FollowObject of a node without an API server.
func NoObject(_ context.Context, _ string, set func(*storagev1.CSIDriverSpec)) { set(nil) }

// WatchObject follows the API server's objects.
func WatchObject(client *kube.Client) FollowObject {
	return func(ctx context.Context, driver string, set func(*storagev1.CSIDriverSpec)) {
		what := kube.Selection{Group: client.Storage(), Resource: "csidrivers", Name: driver, Fresh: true}
		kube.Follow(ctx, client, what, kube.Handler[*storagev1.CSIDriver]{
			Changed: func(object *storagev1.CSIDriver) { set(&object.Spec) },
			Deleted: func(*storagev1.CSIDriver) { set(nil) },
			Listed: func(all []*storagev1.CSIDriver) {
				if len(all) == 0 {
					set(nil)
				} else {
					set(&all[0].Spec)
				}
			},
		})
	}
}
