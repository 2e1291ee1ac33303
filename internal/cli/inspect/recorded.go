package inspect

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"slices"
	"time"

	"github.com/prometheus/procfs"

	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/recorder"
	"cleat/internal/server"
)

func (c *call) recording() recorder.Folder { return recorder.FolderOf(c.layout()) }

// checkRecording is for what nothing else can answer.
func (c *call) checkRecording() error {
	switch err := c.recording().Check(); {
	case errors.Is(err, fs.ErrPermission):
		return cmdline.Exitf(cmdline.NoAnswer, "only root may read the recording; try again with sudo")
	case errors.Is(err, fs.ErrNotExist):
		return cmdline.Exitf(cmdline.NoAnswer, "there is no recording in %s\nIs cleat.recordingSize 0? If the agent has another --root-dir, give that here too.", c.recording())
	default:
		return err
	}
}

func (c *call) warnOf(problems error) {
	if problems != nil {
		fmt.Fprintln(c.Err, "Warning: some of the recording cannot be read:\n"+explain.Escape(problems.Error()))
	}
}

func isUnanswered(err error) bool {
	exit, ok := errors.AsType[*cmdline.ExitError](err)
	return ok && exit.Code == cmdline.NoAnswer
}

// recallPod is findPod, with the recording in place of an agent that does not answer. unanswered then says why it does not.
func (c *call) recallPod(ctx context.Context, argument string, query url.Values) (pod explain.Pod, unanswered, err error) {
	if pod, err = c.findPod(ctx, argument, query); !isUnanswered(err) || c.recording().Check() != nil {
		return pod, nil, err
	}
	unanswered = err
	namespace, name, _ := c.podNamed(argument)
	node, _ := c.recording().Node()
	if pod, err = explain.Find(nil, nil, node.Name, namespace, name, explain.Options{Now: time.Now(), Recorded: c.recording().Named}); err != nil {
		return pod, nil, cmdline.Exitf(cmdline.NoAnswer, "%v\nBy the recording, %v", unanswered, err)
	}
	return pod, unanswered, nil
}

// withRecorded adds, oldest first, the pods that only the recording has. Without an answer, that is all of them.
func (c *call) withRecorded(listing server.Listing, answered bool) server.Listing {
	pasts, problems := c.recording().Pods()
	c.warnOf(problems)
	var bootedAt time.Time
	if system, err := procfs.NewDefaultFS(); err == nil {
		stat, _ := system.Stat()
		bootedAt = time.Unix(int64(stat.BootTime), 0)
	}
	now, present := time.Now(), listing.Pods
	for _, past := range slices.Backward(pasts) {
		if !slices.ContainsFunc(present, func(pod server.ListedPod) bool { return pod.Pod.UID == past.Last.Pod.UID }) {
			listing.Pods = append(listing.Pods, server.ListedPod{Row: past.Row(now, !answered && past.At.After(bootedAt)), Pod: past.Last.Pod})
		}
	}
	return listing
}
