# Cleat beside the upstream kubelet, on generated scenarios. docs/testing.md describes it. `make test` plays a sample.

.PHONY: twins
twins: build ## Play SEEDS=100 scenarios from FIRST=1 under both agents, and compare; ONLY=7,file.yaml picks some
	@test/harness/setup
	CLEAT_AGENT=$(AGENT) go -C test test -count 1 -vet off -timeout 0 -v -run TestTwins ./twins -args \
		-seeds $(or $(SEEDS),100) -first $(or $(FIRST),1) -only '$(ONLY)' -for $(or $(FOR),0) -shrink=$(or $(SHRINK),true)
