.PHONY: demo
# The demo ends by itself, so that it also serves as a check. DEMO_TIME=0 runs it until Ctrl-C.
DEMO_TIME ?= 30s
demo: build ## Run the shop in examples/ for 30 s, with no cluster and no registry; needs root
	@test/harness/setup demo
	@echo 'While it runs, fetch the published address, edit examples/shop.yaml, or try: sudo bin/cleat pods'
	bin/cleat run --timeout $(DEMO_TIME) -p 0:80 examples/shop.yaml
