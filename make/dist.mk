# Packages, and the tests of cleat as a drop-in. docs/migrating.md describes both.

ARCHES ?= amd64 arm64

.PHONY: dist test-dropin
dist: build ## Build a tarball and a .deb for each of ARCHES in dist/, with checksums
	rm -rf dist
	for arch in $(ARCHES); do \
		GOOS=linux GOARCH=$$arch go build $(RELEASE_FLAGS) -o bin/cleat-$$arch ./cmd/cleat && \
		packaging/build $$arch bin/cleat-$$arch || exit; \
	done
	cd dist && sha256sum cleat* >SHA256SUMS

test-dropin: ## Test kubeadm, certificates, swaps with the upstream kubelet, and the .deb
	@$(MAKE) dist ARCHES=$$(dpkg --print-architecture)
	@test/harness/setup
	CLEAT_DROPIN=1 CLEAT_AGENT=$(AGENT) go -C test test -count 1 -vet off -timeout 30m -run '$(RUN)' ./dropin
