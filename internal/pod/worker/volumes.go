package worker

import (
	"context"

	"cleat/internal/pod/plan"
	"cleat/internal/pod/podspec"
)

func (j *job) acquireVolume(ctx context.Context) error {
	usable, err := j.Volumes.Acquire(ctx, j.pod.Pod, podspec.Volume(j.pod.Pod, j.Volume))
	j.result = plan.Answer(usable)
	return err
}

func (j *job) mountVolume(ctx context.Context) error {
	refreshAt, err := j.Volumes.SetUp(ctx, j.pod.Pod, podspec.Volume(j.pod.Pod, j.Volume))
	j.result = plan.Mounted{RefreshAt: refreshAt}
	return err
}

func (j *job) listVolumes(context.Context) error {
	found, err := j.Volumes.OnDisk(j.pod.UID)
	j.result = plan.DiskVolumes(found)
	return err
}

func (j *job) unmountVolume(ctx context.Context, volume plan.DiskVolume) error {
	return j.Volumes.TearDown(ctx, j.pod.UID, volume)
}
