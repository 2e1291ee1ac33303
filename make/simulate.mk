# The simulator. docs/reliability.md describes it. `make test` plays its first seeds.

.PHONY: simulate simulate-scale
simulate: go ## Play SEEDS=10000 seeds from FIRST=1 against the modelled node; SEED=n tells the history of one
	go -C test run ./sim/simulate $(if $(SEED),-replay $(SEED),-first $(or $(FIRST),1) -seeds $(or $(SEEDS),10000))

simulate-scale: go ## Measure memory and the cost of one event with up to 1,100 modelled pods
	go -C test test -run '^$$' -bench . -benchtime 300x ./sim
