package remote

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"

	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
	"cleat/internal/pod/podspec"
)

const (
	mostPods   = 500
	sideBySide = 16
)

func (c *cluster) explainNode(ctx context.Context, name string) (explain.NodeReport, error) {
	if _, err := named(c.api.Get(), name); err != nil {
		return explain.NodeReport{}, err
	}
	report, unanswered := askNode[explain.NodeReport](ctx, c, name)
	if unanswered == nil {
		return report, nil
	}
	node, err := fetch[v1.Node](ctx, c.api.Get().Resource("nodes"), name)
	return explain.OfNodeStatus(&node, whyNotTheNode(unanswered), time.Now()), err
}

func (c *cluster) explainNamed(ctx context.Context, name string) (explain.Pod, error) {
	pod, err := fetch[v1.Pod](ctx, c.api.Get().Namespace(c.namespace).Resource("pods"), name)
	if err == nil {
		return c.explainPod(ctx, &pod), nil
	}
	if exit, ok := errors.AsType[*cmdline.ExitError](err); !ok || exit.Code != cmdline.NotFound {
		return explain.Pod{}, err
	}
	// A node remembers its pods for a while after they are deleted, and their events name it.
	events, _ := c.events(ctx, name)
	for _, event := range slices.Backward(events) {
		if node := event.Source.Host; node != "" {
			answer, unanswered := askNode[explain.Pod](ctx, c, node, c.namespace, name)
			if unanswered != nil {
				return answer, cmdline.Exitf(cmdline.NotFound, "%v. It was on node %s, but %s", err, node, whyNotTheNode(unanswered))
			}
			return answer, nil
		}
	}
	return explain.Pod{}, err
}

func (c *cluster) explainSelected(ctx context.Context, selector string) ([]explain.Pod, error) {
	list, err := read[v1.PodList](ctx, c.api.Get().Namespace(c.namespace).Resource("pods").Param("labelSelector", selector).Param("limit", strconv.Itoa(mostPods+1)))
	switch {
	case err != nil:
		return nil, refusal(err)
	case len(list.Items) == 0:
		return nil, cmdline.Exitf(cmdline.NotFound, "no pod in namespace %s has the labels %s", c.namespace, selector)
	case len(list.Items) > mostPods || list.Continue != "":
		return nil, cmdline.Exitf(cmdline.Usage, "more than %d pods have the labels %s; choose fewer with -l", mostPods, selector)
	}
	answers := make([]explain.Pod, len(list.Items))
	var asking errgroup.Group
	asking.SetLimit(sideBySide)
	for i := range list.Items {
		asking.Go(func() error {
			answers[i] = c.explainPod(ctx, &list.Items[i])
			return nil
		})
	}
	return answers, asking.Wait()
}

func (c *cluster) explainPod(ctx context.Context, pod *v1.Pod) explain.Pod {
	why := "the pod has no node yet"
	if pod.Spec.NodeName != "" {
		switch answer, err := askNode[explain.Pod](ctx, c, pod.Spec.NodeName, pod.Namespace, pod.Name); {
		case err != nil:
			why = whyNotTheNode(err)
		case answer.UID == pod.UID || podspec.IsMirror(pod):
			return answer
		default:
			why = "the node knows only another pod of that name"
		}
	}
	events, err := c.events(ctx, pod.Name)
	if err != nil {
		why += ", and its events cannot be read: " + err.Error()
	}
	return explain.OfStatus(pod, events, why, time.Now())
}
