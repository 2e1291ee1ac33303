# Packages, and the tests of cleat as a drop-in. docs/migrating.md describes both.

ARCHES ?= amd64 arm64
PLUGIN_SYSTEMS ?= linux darwin

.PHONY: dist test-dropin
dist: build ## Build a tarball, a .deb, an RPM, an image and the kubectl plugin for each of ARCHES in dist/, with checksums
	@test/harness/setup dist
	rm -rf dist
	for arch in $(ARCHES); do \
		GOOS=linux GOARCH=$$arch go build $(RELEASE_FLAGS) -o bin/cleat-$$arch ./cmd/cleat && \
		packaging/build $$arch bin/cleat-$$arch && packaging/image $$arch bin/cleat-$$arch dist || exit; \
		for system in $(PLUGIN_SYSTEMS); do \
			GOOS=$$system GOARCH=$$arch go build $(RELEASE_FLAGS) -o dist/kubectl-cleat_$${system}_$$arch ./cmd/kubectl-cleat || exit; \
		done; \
	done
	cd dist && sha256sum *cleat* >SHA256SUMS

test-dropin: ## Test kubeadm, certificates, swaps with the upstream kubelet, and the packages
	@$(MAKE) dist PLUGIN_SYSTEMS= ARCHES=$$(dpkg --print-architecture)
	@test/harness/setup
	CLEAT_DROPIN=1 CLEAT_AGENT=$(AGENT) go -C test test -count 1 -vet off -timeout 30m -run '$(RUN)' ./dropin
	CLEAT_DROPIN=1 go -C test test -count 1 -vet off -timeout 30m -run TestInstalled ./standalone
