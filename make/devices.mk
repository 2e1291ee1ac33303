.PHONY: test-dra
test-dra: build ## Run all the DRA tests of Kubernetes that test/devices/dra.txt lists; `make test` runs three
	@test/harness/setup
	CLEAT_AGENT=$(AGENT) CLEAT_DRA=. go -C test test -count 1 -vet off -timeout 30m -run PluginsInACluster ./devices
