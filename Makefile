# `make help` lists the targets. Each topic keeps its own in make/.

export CGO_ENABLED := 0
# Programs that are built or installed for tests and for the demo. Nothing else is kept outside the checkout.
export CLEAT_CACHE ?= /var/cache/cleat
export PATH := $(CLEAT_CACHE)/go/bin:$(PATH):/usr/local/go/bin:/usr/sbin:/sbin
# Under sudo, git refuses to describe a checkout that another user owns.
export GOFLAGS ?= -buildvcs=false
# So git is asked here, and told to trust the checkout whose Makefile already runs.
GIT := git --no-optional-locks -c safe.directory="$$(pwd -P)"
COMMIT := $(shell test -e .git && $(GIT) rev-parse --short=12 HEAD 2>/dev/null)
COMMIT := $(if $(COMMIT),$(COMMIT)$(if $(shell $(GIT) status --porcelain),-dirty))
PREFIX ?= /usr/local

MAKEFLAGS += --no-print-directory
# Most of the agent's resident memory is its code, which inlining makes a tenth larger. So only these packages inline:
# those that a pod's start or a scrape spends its time in, and OpenTelemetry, whose unused tables the linker can then drop.
INLINED := runtime internal/... bufio bytes compress/flate context encoding/binary errors math/bits reflect strings sync/... syscall time unicode/utf8 \
	cleat/internal/base/... cleat/internal/host/cgroup cleat/internal/pod/... cleat/internal/stats \
	github.com/prometheus/client_model/... github.com/prometheus/common/... golang.org/x/net/http2/hpack go.opentelemetry.io/...
RELEASE_FLAGS := -trimpath -tags grpcnotrace -gcflags=all=-l $(INLINED:%=-gcflags=%=) -ldflags '-s -w -funcalign=16 -X cleat/internal/base/version.commit=$(COMMIT)'

.PHONY: build install go help clean
build: go ## Build bin/cleat, static and stripped
	go build $(RELEASE_FLAGS) -o bin/cleat ./cmd/cleat

install: build ## Install cleat, cleat-swap, completions, docs and examples under PREFIX; swaps nothing
	packaging/lay-out bin/cleat "$(DESTDIR)$(PREFIX)"

go:
	@test/harness/setup go

help: ## List the targets
	@sed -nE 's/^([a-z0-9-]+):.*## (.*)/\1\t\2/p' $(MAKEFILE_LIST) | expand -t 22

clean: ## Remove what was built in the checkout
	rm -rf bin dist examples/images

include $(wildcard make/*.mk)
