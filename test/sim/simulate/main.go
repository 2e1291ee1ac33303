// Command simulate plays a range of seeds, or tells the history of one.
package main

import (
	"bufio"
	"flag"
	"fmt"
	"os"
	"runtime/debug"
	"time"

	"cleat/test/sim"
)

func main() {
	first := flag.Uint64("first", 1, "the first seed")
	seeds := flag.Uint64("seeds", 1000, "how many seeds to play")
	failures := flag.Int("failures", 20, "stop after so many failures")
	replay := flag.Uint64("replay", 0, "tell the history of this seed instead")
	flag.Parse()
	debug.SetGCPercent(sim.GCPercent)

	var failed bool
	if *replay > 0 {
		out := bufio.NewWriter(os.Stdout)
		failed = sim.Run(*replay, sim.Options{History: out}).Violation != nil
		_ = out.Flush()
	} else {
		failed = sweep(*first, *seeds, *failures)
	}
	if failed {
		os.Exit(1)
	}
}

func sweep(first, seeds uint64, maxFailures int) (failed bool) {
	var tally sim.Tally
	began := time.Now()
	for seed := first; seed < first+seeds && tally.Failures < maxFailures; seed++ {
		result := sim.Run(seed, sim.Options{})
		if tally.Add(result); result.Violation != nil {
			fmt.Printf("seed %d: %v\n", seed, result.Violation)
		}
	}
	fmt.Printf("%v%d seeds from %d in %s, %d failed\n", &tally, tally.Runs, first, time.Since(began).Round(time.Second), tally.Failures)
	if tally.Failures > 0 {
		fmt.Println("`make simulate SEED=<seed>` tells a seed's history")
	}
	return tally.Failures > 0
}
