# Tests. All but unit-test and lint need root. docs/testing.md describes them.

AGENT ?= $(CURDIR)/bin/cleat

.PHONY: test unit-test cluster-test checks conformance conformance-sample test-matrix test-node test-node-sample bench soak lint
test: build ## Run the unit tests, the cluster tests and a sample of the node suite
	@test/harness/setup
	@$(MAKE) unit-test
	@$(MAKE) cluster-test
	@$(MAKE) test-node-sample

unit-test: go ## Run the unit tests
	go test ./...

# One package at a time: each starts a control plane.
cluster-test: build ## Run the cluster tests; RUN=pattern picks some
	@test/harness/setup
	CLEAT_AGENT=$(AGENT) go -C test test -p 1 -parallel 8 -count 1 -vet off -run '$(RUN)' ./...

checks: build ## Run the black-box checks; CHECKS='static-*' picks some
	@test/harness/setup
	test/harness/check $(AGENT) test/checks/$(or $(CHECKS),*).sh

conformance: build ## Run Kubernetes' own tests; FOCUS=pattern picks some
	@test/harness/setup runtime cluster suite
	test/harness/conform $(AGENT) '$(value FOCUS)'

conformance-sample: build ## Run a minute's worth of them
	@test/harness/setup runtime cluster suite
	LIST=test/conformance-sample.txt test/harness/conform $(AGENT)

test-matrix: build ## Test on each runtime and control plane, and print one table; ONLY='crun kubernetes-1.34' picks some
	@test/harness/setup runtime cluster suite
	@test/harness/matrix $(AGENT) $(ONLY)

test-node: build ## Run the kubelet's own test suite; FOCUS=pattern picks some, ON=box,cell or ON=vm the kinds of node
	@test/harness/setup runtime cluster node
	@[ '$(findstring vm,$(or $(ON),vm))' = '' ] || test/vm/rootfs.sh $(CLEAT_CACHE)/vm
	test/harness/nodesuite $(AGENT) '$(value FOCUS)'

test-node-sample: build ## Run a minute's worth of it
	@test/harness/setup runtime cluster node
	LIST=test/node-suite-sample.txt PROCS=16 BOXES=2 test/harness/nodesuite $(AGENT)

bench: build ## Measure speed and footprint beside the upstream kubelet; BENCH='idle start' picks steps
	@test/harness/setup
	go -C test build -o $(CLEAT_CACHE)/bin/ ./measure
	test/harness/compare $(AGENT) $(BENCH)

soak: build ## Churn pods and look for leaks; SOAK=30m sets how long
	@test/harness/setup
	CLEAT_AGENT=$(AGENT) CLEAT_SOAK=$(or $(SOAK),30m) go -C test test -count 1 -vet off -timeout 0 -v -run TestSoak ./faults

# A shared cache replays findings under the paths of another checkout, and fails once that one is gone.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/lint-cache
lint: ## Run the linters on both modules
	@test/harness/setup lint
	$(CLEAT_CACHE)/bin/golangci-lint run ./...
	cd test && $(CLEAT_CACHE)/bin/golangci-lint run ./...
