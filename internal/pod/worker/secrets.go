package worker

import (
	"cleat/internal/pod/podspec"
	"cleat/internal/pod/redact"
)

// learnSecrets brings the mask up to date, and reports whether it has all of the pod's Secrets.
func (w *Worker) learnSecrets() (complete bool) {
	complete = true
	for _, name := range podspec.GivenSecrets(w.pod) {
		secret, answered := w.env.Objects.KnownSecret(w.pod.Namespace, name)
		w.mask, complete = w.mask.With(secret), complete && answered
	}
	return complete
}

// conceal is the way out for text that others wrote, to events and the log. Snapshots take the mask along instead.
func (w *Worker) conceal(text string) string {
	w.learnSecrets()
	return w.mask.Apply(w.pod, text)
}

// vet drops what the pod wrote while there is no telling what to look for, as when a probe fails just after the
// agent has started.
func (w *Worker) vet(complaint podspec.Complaint) podspec.Complaint {
	if complaint.Output != "" && !w.learnSecrets() {
		complaint.Output = redact.Hidden
	}
	return complaint
}
