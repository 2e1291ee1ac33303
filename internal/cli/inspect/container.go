package inspect

import (
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"cleat/internal/cli/cmdline"
	"cleat/internal/pod/explain"
)

func seeWhy(pod explain.Pod) string {
	return fmt.Sprintf("See why: cleat explain %s/%s", pod.Namespace, pod.Name)
}

func containerNames(pod explain.Pod) (names []string) {
	for _, each := range pod.Containers {
		names = append(names, each.Name)
	}
	return names
}

// findPresent is findPod for a pod that is on the node, and has the container if one is named. wanted is what of it the
// command needs.
func (c *call) findPresent(ctx context.Context, argument, container, wanted string) (explain.Pod, error) {
	pod, err := c.findPod(ctx, argument, url.Values{})
	switch {
	case err != nil:
		return pod, err
	case !isPresent(pod):
		return pod, absent(pod, wanted)
	}
	return pod, checkContainer(pod, container)
}

func isPresent(pod explain.Pod) bool {
	return pod.Status != explain.StatusGone && !pod.Recorded && len(pod.Containers) > 0
}

func absent(pod explain.Pod, wanted string) error {
	return cmdline.Exitf(cmdline.NotFound, "pod %q is not on the node, so it has no %s\n%s", pod.Name, wanted, seeWhy(pod))
}

func checkContainer(pod explain.Pod, container string) error {
	if names := containerNames(pod); container != "" && !slices.Contains(names, container) {
		return cmdline.Exitf(cmdline.NotFound, "pod %q has no container %q; it has: %s", pod.Name, container, strings.Join(names, ", "))
	}
	return nil
}

// orDefault picks the container as kubectl does, if none is named.
func (c *call) orDefault(pod explain.Pod, container string) string {
	if container != "" {
		return container
	}
	names := containerNames(pod)
	container = names[max(0, slices.IndexFunc(pod.Containers, func(each explain.Container) bool { return each.Default }))]
	if len(names) > 1 {
		fmt.Fprintf(c.Err, "Defaulted container %q out of: %s\n", container, explain.Escape(strings.Join(names, ", ")))
	}
	return container
}

// pathOf is the end of the path of a route about a pod, or one of its containers.
func pathOf(pod explain.Pod, container ...string) (path string) {
	for _, part := range append([]string{pod.Namespace, pod.Name}, container...) {
		path += "/" + url.PathEscape(part)
	}
	return path
}
