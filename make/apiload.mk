.PHONY: api-load
api-load: build ## Count API requests and watches beside the upstream kubelet
	@test/harness/setup
	CLEAT_AGENT=$(AGENT) CLEAT_API_LOAD=1 go -C test test -count 1 -vet off -v ./apiload
