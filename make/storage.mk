.PHONY: conformance-storage
conformance-storage: build ## Run Kubernetes' own tests of local volumes and subPath; FOCUS=pattern picks some
	@test/harness/setup runtime cluster suite
	LIST=test/storage.txt test/harness/conform $(AGENT) '$(value FOCUS)'
