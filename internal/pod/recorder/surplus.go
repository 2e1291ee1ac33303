package recorder

import "slices"

type file struct {
	name
	size int64
	open bool // it is still being written
}

// shareOfOne is how many pods the ring holds at the least. Otherwise one crash loop would push out every other failure.
const shareOfOne = 32

// surplus picks what has to go from files, which are oldest first, so that the rest fits in the size.
func surplus(files []file, size int64) (going []file) {
	var used int64
	failed, usedBy := map[string]bool{}, map[string]int64{} // by UID, which is empty for the node
	for _, f := range files {
		used, usedBy[f.uid], failed[f.uid] = used+f.size, usedBy[f.uid]+f.size, failed[f.uid] || f.kind != ofPod
	}
	files = slices.Clone(files)
	drop := func(goes func(file) bool) {
		files = slices.DeleteFunc(files, func(f file) bool {
			if used <= size || !goes(f) {
				return false
			}
			going, used, usedBy[f.uid] = append(going, f), used-f.size, usedBy[f.uid]-f.size
			return true
		})
	}
	// A pod's newest chapter says how it ended, and its first failure how the trouble began.
	newest, firstFailure := map[string]name{}, map[string]name{}
	var successes int64
	for _, f := range files {
		if f.kind != ofLog {
			newest[f.uid] = f.name
		}
		if _, has := firstFailure[f.uid]; !has && f.kind == ofFailedPod {
			firstFailure[f.uid] = f.name
		}
		if !failed[f.uid] {
			successes += f.size
		}
	}
	isGreedy := func(f file) bool {
		return failed[f.uid] && usedBy[f.uid] > size/shareOfOne && f.name != newest[f.uid] && f.name != firstFailure[f.uid]
	}
	drop(func(f file) bool { return isGreedy(f) && f.kind == ofPod })
	drop(isGreedy)
	// Successes go first, but keep a quarter, or a ring full of old failures could tell nothing of today's pods.
	drop(func(f file) bool {
		goes := !failed[f.uid] && !f.open && successes > size/4
		if goes {
			successes -= f.size
		}
		return goes
	})
	drop(func(f file) bool { return !f.open })
	drop(func(file) bool { return true })
	return going
}
