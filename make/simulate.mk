# The simulator and the fuzzers. docs/reliability.md describes them. `make test` plays their first seeds.

.PHONY: simulate simulate-coverage simulate-scale fuzz
simulate: go ## Play SEEDS=10000 seeds from FIRST=1 against the modelled node; SEED=n tells the history of one
	go -C test run ./sim/simulate $(if $(SEED),-replay $(SEED),-first $(or $(FIRST),1) -seeds $(or $(SEEDS),10000))

simulate-coverage: go ## Show the share of the product's statements that SEEDS=1500 seeds reach, by package
	@test/sim/coverage $(or $(SEEDS),1500)

simulate-scale: go ## Measure memory and the cost of one event with up to 1,100 modelled pods
	go -C test test -run '^$$' -bench . -benchtime 300x ./sim

fuzz: go ## Fuzz each of cleat's parsers for FUZZ=20s; a finding is saved as a test in its package's testdata
	@grep -rHo --include='*_test.go' '^func Fuzz\w*' internal | while IFS=': ' read -r file _ name; do \
		go test -run '^$$' -fuzz "^$$name\$$" -fuzztime $(or $(FUZZ),20s) -fuzzminimizetime 1s "./$${file%/*}" </dev/null || exit; \
	done
