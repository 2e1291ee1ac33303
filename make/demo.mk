.PHONY: demo
demo: build ## Run examples/hello.yaml, with no cluster and no registry; needs root
	@test/harness/setup demo
	examples/make-image examples/images/busybox.tar
	bin/cleat run examples/hello.yaml
