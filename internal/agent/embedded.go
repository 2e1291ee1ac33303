package agent

import (
	"context"

	"cleat/internal/config"
	"cleat/internal/pod/podview"
	"cleat/internal/runtime/logs"
)

// RunEmbedded is Run for a caller that shows the pods itself. It calls watch once the agent has started,
// and stops the agent when watch returns. watch must return when its context ends.
func RunEmbedded(ctx context.Context, cfg *config.Config, watch func(context.Context, podview.Lister, *logs.Manager)) error {
	a := newAgent(ctx, cfg)
	return a.run(append(a.stages(), func() error {
		watch(a.ctx, a.pods, a.logs)
		return context.Canceled
	}))
}
