package agent

import "cleat/internal/plugin"

// watchPlugins gives each plugin that announces itself to the part that speaks its protocol.
func (a *agent) watchPlugins() error {
	handlers := a.hardware.Handlers()
	handlers[plugin.CSI] = a.drivers
	a.background(plugin.NewWatcher(a.cfg.Layout.Root, handlers).Run)
	return nil
}
