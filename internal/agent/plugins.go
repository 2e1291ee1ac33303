package agent

import (
	"cleat/internal/hardware/deviceplugin"
	"cleat/internal/hardware/dra"
	"cleat/internal/plugin"
)

// watchPlugins gives each plugin that announces itself to the part that speaks its protocol.
func (a *agent) watchPlugins() error {
	handlers := map[string]plugin.Handler{
		plugin.CSI: a.drivers, plugin.Device: deviceplugin.Handler{Manager: a.hardware}, plugin.DRA: dra.Handler{Manager: a.hardware},
	}
	a.background(plugin.NewWatcher(a.cfg.Layout.Root, handlers).Run)
	return nil
}
