.PHONY: test-dra
test-dra: build ## Run the DRA tests of Kubernetes that test/devices/dra.txt lists
	@test/harness/setup
	CLEAT_AGENT=$(AGENT) CLEAT_DRA=. go -C test test -count 1 -vet off -timeout 30m -run PluginsInACluster ./devices
