# Tests of the node's protection and measurement that are too long for every change. Both need root.

.PHONY: test-monitoring test-vm
test-monitoring: build ## Have the real metrics-server and Prometheus scrape cleat
	@test/harness/setup
	@test/monitoring/setup
	CLEAT_AGENT=$(AGENT) CLEAT_MONITORING=1 go -C test test -count 1 -vet off -v ./monitoring

test-vm: ## Test systemd, cgroup v2, the package, NFS, iSCSI and reboots in a Debian virtual machine; RUN=pattern picks some
	@$(MAKE) dist PLUGIN_SYSTEMS= ARCHES=amd64
	@test/harness/setup
	@test/vm/rootfs.sh $(CLEAT_CACHE)/vm
	CLEAT_PATIENCE=6m CLEAT_AGENT=$(AGENT) CLEAT_VM=$(CLEAT_CACHE)/vm go -C test test -count 1 -vet off -v -parallel $(or $(MACHINES),2) -timeout 90m -run '$(RUN)' ./vm
