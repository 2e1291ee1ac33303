package core

import (
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	. "cleat/test/cluster"
)

// template leaves the choice of node to the scheduler.
func template(app, script string, edits ...func(*v1.Pod)) v1.PodTemplateSpec {
	pod := Pod("", script, edits...)
	pod.Spec.NodeName = ""
	return v1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"app": app}}, Spec: pod.Spec}
}

func deploymentRollsOut(t *testing.T, c *Cluster) {
	deployments := Follow[*appsv1.Deployment](t, c.Client.AppsV1().RESTClient(), "deployments")
	pods := template("site", "echo $VERSION >>/m/site; "+Idle)
	pods.Spec.Containers[0].Env = []v1.EnvVar{{Name: "VERSION", Value: "v1"}}
	_, err := c.Client.AppsV1().Deployments("default").Create(t.Context(), &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: "site"},
		Spec:       appsv1.DeploymentSpec{Replicas: new(int32(2)), Selector: &metav1.LabelSelector{MatchLabels: pods.Labels}, Template: pods},
	}, metav1.CreateOptions{})
	Must(t, err)
	c.WaitMarks(t, "site", "v1 v1")
	c.Kubectl(t, "set", "env", "deployment/site", "VERSION=v2")
	deployments.Wait(t, "site", "has rolled out", func(d *appsv1.Deployment) bool {
		s := d.Status
		return s.ObservedGeneration == 2 && s.Replicas == 2 && s.UpdatedReplicas == 2 && s.AvailableReplicas == 2
	})
	c.WaitMarks(t, "site", "v1 v1 v2 v2")
}

func jobCompletes(t *testing.T, c *Cluster) {
	jobs := Follow[*batchv1.Job](t, c.Client.BatchV1().RESTClient(), "jobs")
	_, err := c.Client.BatchV1().Jobs("default").Create(t.Context(), &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: "batch"},
		Spec:       batchv1.JobSpec{Completions: new(int32(3)), Parallelism: new(int32(2)), Template: template("batch", "echo ran >>/m/batch", Never)},
	}, metav1.CreateOptions{})
	Must(t, err)
	job := jobs.Wait(t, "batch", "is complete", func(j *batchv1.Job) bool { return j.Status.CompletionTime != nil })
	if job.Status.Succeeded != 3 || job.Status.Failed != 0 {
		t.Errorf("it ended as %v", job.Status)
	}
	wantMarks(t, c, "batch", "ran ran ran")
}
