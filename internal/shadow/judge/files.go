package judge

import (
	"fmt"
	"time"
)

// FileState is a file as it is, or would be.
type FileState struct {
	Content []byte
	// Secret content is never shown. That of an Issued file is not known.
	Secret, Issued bool
	Permissions    uint32
	User, Group    int64
}

// Files compares the files of one folder, by their paths in it. Upstream may take the allowance to bring them up to date.
func Files(folder string, upstream, ours map[string]FileState, allowance time.Duration) []Mismatch {
	sides := [2]fields{{}, {}}
	for side, files := range []map[string]FileState{upstream, ours} {
		for path, file := range files {
			name := folder + "[" + path + "]"
			sides[side][field{path: name}] = "a file"
			sides[side][field{path: name + ".mode"}] = fmt.Sprintf("%04o, of %d:%d", file.Permissions, file.User, file.Group)
			switch content := (field{path: name + ".content"}); {
			case ours[path].Issued:
			case file.Secret || len(file.Content) > longestValue:
				sides[side][content] = Sealed(file.Content)
			default:
				sides[side][content] = fmt.Sprintf("%q", file.Content)
			}
		}
	}
	found := mismatches(File, sides[0], sides[1])
	for i := range found {
		found[i].Allowance = allowance
	}
	return found
}
