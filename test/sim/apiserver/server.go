// Package apiserver models what the API server does with the pods of one node, in one namespace.
// Stored pods are never changed, so they are handed out without a copy.
package apiserver

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/podspec"
)

var resource = v1.Resource("pods")

// Event is one step of a watch.
type Event struct {
	Pod     *v1.Pod
	Deleted bool
}

// Server is the model.
type Server struct {
	now     func() time.Time
	watch   func(Event)
	pods    map[string]*v1.Pod
	version int
}

// New returns an empty server that tells watch of every change.
func New(now func() time.Time, watch func(Event)) *Server {
	return &Server{now: now, watch: watch, pods: map[string]*v1.Pod{}}
}

// Pod returns the pod of that name, or nil.
func (s *Server) Pod(name string) *v1.Pod { return s.pods[name] }

// List is ordered by name.
func (s *Server) List() []*v1.Pod {
	var pods []*v1.Pod
	for _, name := range slices.Sorted(maps.Keys(s.pods)) {
		pods = append(pods, s.pods[name])
	}
	return pods
}

// Get fails as the real server does.
func (s *Server) Get(name string) (*v1.Pod, error) {
	if pod := s.pods[name]; pod != nil {
		return pod, nil
	}
	return nil, apierrors.NewNotFound(resource, name)
}

// Create gives the pod a UID that begins with its name.
func (s *Server) Create(template *v1.Pod) (*v1.Pod, error) {
	if s.pods[template.Name] != nil {
		return nil, apierrors.NewAlreadyExists(resource, template.Name)
	}
	pod := *template
	pod.UID, pod.Generation = types.UID(fmt.Sprint(pod.Name, "-", s.version+1)), 1
	pod.CreationTimestamp = metav1.Unix(s.now().Unix(), 0)
	pod.Status = v1.PodStatus{Phase: v1.PodPending, QOSClass: podspec.QOS(template)}
	return s.store(&pod), nil
}

// Update changes a copy of the pod, if there is one, and stores that.
func (s *Server) Update(name string, change func(*v1.Pod)) {
	if pod := s.pods[name]; pod != nil {
		pod = pod.DeepCopy()
		change(pod)
		s.store(pod)
	}
}

// Delete asks for a deletion. A grace period can only get shorter, and a pod that has finished gets none.
func (s *Server) Delete(name string, uid types.UID, grace int64) error {
	pod, err := s.Get(name)
	if err != nil {
		return err
	}
	if pod.UID != uid {
		return apierrors.NewConflict(resource, name, errors.New("the UID in the precondition does not match"))
	}
	if podspec.IsTerminal(pod.Status.Phase) && pod.DeletionTimestamp == nil {
		grace = 0
	}
	if pod.DeletionTimestamp != nil && *pod.DeletionGracePeriodSeconds <= grace {
		return nil
	}
	marked := *pod
	if marked.DeletionTimestamp == nil {
		marked.Generation++
	}
	marked.DeletionTimestamp, marked.DeletionGracePeriodSeconds = new(metav1.Unix(s.now().Unix()+grace, 0)), &grace
	s.store(&marked)
	return nil
}

func (s *Server) store(pod *v1.Pod) *v1.Pod {
	s.version++
	pod.ResourceVersion = strconv.Itoa(s.version)
	gone := pod.DeletionTimestamp != nil && *pod.DeletionGracePeriodSeconds == 0 && len(pod.Finalizers) == 0
	if s.pods[pod.Name] = pod; gone {
		delete(s.pods, pod.Name)
	}
	s.watch(Event{pod, gone})
	return pod
}
