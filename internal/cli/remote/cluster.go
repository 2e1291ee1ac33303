package remote

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"cleat/internal/cli/cmdline"
)

// patience is the most that one request takes. A node that is down may never answer.
const patience = 15 * time.Second

// cluster is one namespace of one API server.
type cluster struct {
	api       *rest.RESTClient
	namespace string
}

func connect(kubeconfig clientcmd.ClientConfig) (*cluster, error) {
	config, err := kubeconfig.ClientConfig()
	if err != nil {
		return nil, err
	}
	scheme := runtime.NewScheme()
	if err := v1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config.GroupVersion, config.APIPath, config.NegotiatedSerializer = &v1.SchemeGroupVersion, "/api", serializer.NewCodecFactory(scheme).WithoutConversion()
	config.UserAgent, config.Timeout, config.QPS = "kubectl-cleat", patience, -1 // sideBySide bounds the load
	c := &cluster{}
	if c.namespace, _, err = kubeconfig.Namespace(); err != nil {
		return nil, err
	}
	c.api, err = rest.RESTClientFor(config)
	return c, err
}

// read decodes an answer as plain JSON, since it may be a node's, or of a kind that is not linked.
func read[T any](ctx context.Context, request *rest.Request) (answer T, err error) {
	result := request.Do(ctx)
	body, _ := result.Raw()
	if err := result.Error(); err != nil {
		return answer, err
	}
	return answer, json.Unmarshal(body, &answer)
}

// refusal gives the API server's error its exit code.
func refusal(err error) error {
	switch {
	case apierrors.IsNotFound(err):
		return cmdline.Exitf(cmdline.NotFound, "%v", err)
	case apierrors.IsBadRequest(err):
		return cmdline.Exitf(cmdline.Usage, "%v", err)
	}
	return cmdline.Exitf(cmdline.NoAnswer, "%v", err)
}

// named refuses a name that would change the request's path.
func named(request *rest.Request, name string) (*rest.Request, error) {
	if err := request.Name(name).Error(); err != nil {
		return nil, cmdline.Exitf(cmdline.Usage, "%v", err)
	}
	return request, nil
}

func fetch[T any](ctx context.Context, request *rest.Request, name string) (object T, err error) {
	if request, err = named(request, name); err != nil {
		return object, err
	}
	if object, err = read[T](ctx, request); err != nil {
		return object, refusal(err)
	}
	return object, nil
}

type workload struct{ group, kind, short string }

var workloads = []workload{
	{"apps", "deployment", "deploy"}, {"apps", "statefulset", "sts"}, {"apps", "daemonset", "ds"}, {"apps", "replicaset", "rs"}, {"batch", "job", "job"},
}

func (c *cluster) selectorOf(ctx context.Context, kind, name string) (string, error) {
	i := slices.IndexFunc(workloads, func(w workload) bool {
		return slices.Contains([]string{w.short, w.kind, w.kind + "s"}, strings.TrimSuffix(kind, "."+w.group))
	})
	if i < 0 {
		return "", cmdline.Exitf(cmdline.Usage, "%q is none of pod, deployment, statefulset, daemonset, replicaset and job; give a namespace with -n", kind)
	}
	owner, err := fetch[struct {
		Spec struct{ Selector *metav1.LabelSelector }
	}](ctx, c.api.Get().AbsPath("apis", workloads[i].group, "v1").Namespace(c.namespace).Resource(workloads[i].kind+"s"), name)
	if err != nil {
		return "", err
	}
	selector, err := metav1.LabelSelectorAsSelector(owner.Spec.Selector)
	if err != nil {
		return "", err
	}
	return selector.String(), nil
}

// events lists those about the pods that have had a name, oldest first.
func (c *cluster) events(ctx context.Context, pod string) ([]v1.Event, error) {
	about := fields.AndSelectors(fields.OneTermEqualSelector("involvedObject.kind", "Pod"), fields.OneTermEqualSelector("involvedObject.name", pod))
	list, err := read[v1.EventList](ctx, c.api.Get().Namespace(c.namespace).Resource("events").Param("fieldSelector", about.String()))
	for i := range list.Items {
		event := &list.Items[i]
		if event.Series != nil {
			event.LastTimestamp.Time = event.Series.LastObservedTime.Time
		}
		event.LastTimestamp.Time = cmp.Or(event.LastTimestamp.Time, event.EventTime.Time)
	}
	slices.SortStableFunc(list.Items, func(a, b v1.Event) int { return a.LastTimestamp.Compare(b.LastTimestamp.Time) })
	return list.Items, err
}

// askNode gets an explanation from a node's agent.
func askNode[T any](ctx context.Context, c *cluster, node string, path ...string) (T, error) {
	return read[T](ctx, c.api.Get().Resource("nodes").Name(node).SubResource("proxy", "explain").Suffix(path...).Param("output", "json").MaxRetries(0))
}

// whyNotTheNode says why an answer is not the node's own.
func whyNotTheNode(err error) string {
	switch {
	case apierrors.IsForbidden(err):
		return "you may not get nodes/proxy"
	case apierrors.IsNotFound(err):
		return "the node has no explanation; it may not run cleat"
	}
	return "the node does not answer: " + err.Error()
}
