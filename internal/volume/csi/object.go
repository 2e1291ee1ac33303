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

// WatchObject follows the API server's objects. One that offline recovery has kept stands in until the server answers.
func WatchObject(client *kube.Client, kept func(driver string) *storagev1.CSIDriver) FollowObject {
	return func(ctx context.Context, driver string, set func(*storagev1.CSIDriverSpec)) {
		what := kube.Selection{Group: client.Storage(), Resource: "csidrivers", Name: driver, Fresh: true}
		told := false
		kube.Follow(ctx, client, what, kube.Handler[*storagev1.CSIDriver]{
			Failed: func(error) {
				if object := kept(driver); object != nil && !told {
					told = true
					set(&object.Spec)
				}
			},
			Changed: func(object *storagev1.CSIDriver) { set(&object.Spec) },
			Deleted: func(*storagev1.CSIDriver) { set(nil) },
			Listed: func(all []*storagev1.CSIDriver) {
				if told = true; len(all) == 0 {
					set(nil)
				} else {
					set(&all[0].Spec)
				}
			},
		})
	}
}
