package server

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/explain"
	"cleat/internal/pod/podview"
	"cleat/internal/pod/vitals"
)

// Explainer serves explanations. It is apart from Server because it has to answer before the agent has finished starting.
type Explainer struct {
	NodeName string
	Pods     podview.Lister
	Refusals func() []explain.Refusal
	Vitals   func(*podview.Pod) map[string]vitals.Chart
	Recorded func(names ...string) []explain.Past
	Node     func(context.Context) explain.NodeFacts
	// Awaiting is explain.Awaiting, with the agent's facts.
	Awaiting func(now time.Time) string
}

// Routes is for Parts.Routes.
func (e *Explainer) Routes() map[string]http.Handler { return e.routes(false) }

// routes lets only a local caller, who could read the Secrets anyway, ask for what is withheld.
func (e *Explainer) routes(local bool) map[string]http.Handler {
	return map[string]http.Handler{
		"GET /explain": handler(func(w http.ResponseWriter, r *http.Request) error {
			facts, options := e.Node(r.Context()), e.options()
			facts.Refusals = options.Refusals
			var rows []explain.Row
			for _, view := range e.Pods.All() {
				rows = append(rows, explain.RowOf(view, options))
			}
			return writeExplanation(w, r, explain.OfNode(facts, rows, options.Now))
		}),
		"GET /explain/{namespace}/{pod}": handler(func(w http.ResponseWriter, r *http.Request) error {
			options := e.options()
			options.ShowOutput, options.Afar = local && r.URL.Query().Has("showOutput"), !local
			pod, err := explain.Find(e.Pods.All(), e.Pods.Ended(), e.NodeName, r.PathValue("namespace"), r.PathValue("pod"), options)
			if err != nil {
				return refuse(http.StatusNotFound, "%s", strings.TrimSpace(err.Error()+"\n"+e.Awaiting(options.Now)))
			}
			return writeExplanation(w, r, pod)
		}),
	}
}

func (e *Explainer) options() explain.Options {
	return explain.Options{Now: time.Now(), Refusals: e.Refusals(), Vitals: e.Vitals, Recorded: e.Recorded}
}

func writeExplanation(w http.ResponseWriter, r *http.Request, explanation interface{ Text(colour bool) string }) error {
	switch r.URL.Query().Get("output") {
	case "":
		return writeText(w, explanation.Text(false))
	case "json":
		return writeJSON(w, explanation)
	}
	return refuse(http.StatusBadRequest, "output must be json, or left out for text")
}

// Listing is what the local socket sends about pods: first all, and to a watcher then those that have changed.
type Listing struct {
	Pods     []ListedPod       `json:"pods"`
	Refusals []explain.Refusal `json:"refusals"`
	// Awaiting says why pods may be missing.
	Awaiting string `json:"awaiting,omitempty"`
}

// ListedPod is a pod with its line in the table.
type ListedPod struct {
	Row explain.Row `json:"row"`
	Pod *v1.Pod     `json:"pod"`
}

// watchPause bounds how often a watcher makes the agent look at every pod.
const watchPause = 100 * time.Millisecond

func (e *Explainer) list(w http.ResponseWriter, r *http.Request) error {
	w.Header().Set("Content-Type", "application/json")
	out := json.NewEncoder(&flushWriter{w: w})
	var sent map[types.UID]*podview.Pod
	for {
		changed := e.Pods.Changed()
		options, present := e.options(), map[types.UID]*podview.Pod{}
		listing := Listing{Refusals: options.Refusals, Awaiting: e.Awaiting(options.Now)}
		add := func(view *podview.Pod) {
			listing.Pods = append(listing.Pods, ListedPod{explain.RowOf(view, options), view.Pod})
		}
		for _, view := range e.Pods.All() {
			if present[view.Pod.UID] = view; sent[view.Pod.UID] != view {
				add(view)
			}
		}
		for _, view := range e.Pods.Ended() {
			if sent[view.Pod.UID] != nil && present[view.Pod.UID] == nil {
				add(view)
				delete(sent, view.Pod.UID)
			}
		}
		if err := out.Encode(listing); err != nil || !r.URL.Query().Has("watch") {
			return nil
		}
		sent = present
		select {
		case <-changed:
			time.Sleep(watchPause)
		case <-r.Context().Done():
			return nil
		}
	}
}
