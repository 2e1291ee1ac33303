package explain

import (
	"fmt"
	"strings"
	"time"

	"cleat/internal/pod/podview"
)

// namesShown bounds the pods that a notice names.
const namesShown = 10

// Awaiting says what a list of the node's pods lacks because the API server has not answered, or is empty.
// recallAt is when the pods that were kept on disk take the place of its answer. It is zero without offline recovery.
func Awaiting(awaited podview.Awaited, api *API, recallAt, now time.Time) string {
	if awaited.Answered || api == nil {
		return ""
	}
	var text strings.Builder
	fmt.Fprintf(&text, "Waiting for the API server at %s to list this node's pods", api.Server)
	if !api.Reachable {
		fmt.Fprintf(&text, " (%s)", Line(api.Failure, maxSentence))
	}
	switch text.WriteString("."); {
	case awaited.Recalled:
		text.WriteString(" Until then, those that were kept on disk run.")
	case !recallAt.IsZero():
		fmt.Fprintf(&text, " If it has not in %s, those that were kept on disk run.", age(max(recallAt.Sub(now), time.Second)))
	}
	if names := awaited.Pods; len(names) > 0 {
		fmt.Fprintf(&text, "\nFound on the node, and left alone meanwhile: %s", Escape(strings.Join(names[:min(len(names), namesShown)], ", ")))
		if len(names) > namesShown {
			fmt.Fprintf(&text, " and %d more", len(names)-namesShown)
		}
		text.WriteString(".")
	}
	return text.String()
}
