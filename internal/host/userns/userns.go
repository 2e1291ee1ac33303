// Package userns keeps what the node's files say about pods' user namespaces: which host IDs may be handed out,
// and which range a pod has, in the file that the upstream kubelet reads too.
package userns

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/paths"
	"cleat/internal/base/store"
	"cleat/internal/pod/podspec"
)

// hostIDs are the node's own, and never handed out.
const hostIDs = 1 << 16

// Pool returns the IDs that the file, in the format of /etc/subuid, gives the user "kubelet".
// Without such a line, it is all but the host's own.
func Pool(subuidFile string) (podspec.IDRange, error) {
	text, err := os.ReadFile(subuidFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return podspec.IDRange{}, err
	}
	for line := range strings.Lines(string(text)) {
		numbers, ours := strings.CutPrefix(strings.TrimSpace(line), "kubelet:")
		if !ours {
			continue
		}
		from, count, _ := strings.Cut(numbers, ":")
		first, firstErr := strconv.ParseUint(from, 10, 32)
		length, lengthErr := strconv.ParseUint(count, 10, 32)
		if firstErr != nil || lengthErr != nil || first < hostIDs || first+length > math.MaxUint32 {
			return podspec.IDRange{}, fmt.Errorf("%s: %q must be kubelet:FIRST:COUNT, from %d up and within 32 bits",
				subuidFile, strings.TrimSpace(line), hostIDs)
		}
		return podspec.IDRange{First: uint32(first), Length: uint32(length)}, nil
	}
	return podspec.IDRange{First: hostIDs, Length: math.MaxUint32 - hostIDs}, nil
}

type mapping struct {
	HostID      uint32 `json:"hostId"`
	ContainerID uint32 `json:"containerId"`
	Length      uint32 `json:"length"`
}

type mappings struct {
	UIDs []mapping `json:"uidMappings"`
	GIDs []mapping `json:"gidMappings"`
}

func path(paths paths.Layout, uid types.UID) string { return filepath.Join(paths.Pod(uid), "userns") }

// Read returns the pod's range, or nil if it has none.
func Read(paths paths.Layout, uid types.UID) *podspec.IDRange {
	var stored mappings
	if text, err := store.ReadFile(path(paths, uid)); err != nil || json.Unmarshal(text, &stored) != nil || len(stored.UIDs) != 1 {
		return nil
	}
	return &podspec.IDRange{First: stored.UIDs[0].HostID, Length: stored.UIDs[0].Length}
}

// Write notes the pod's range.
func Write(paths paths.Layout, uid types.UID, ids podspec.IDRange) error {
	if known := Read(paths, uid); known != nil && *known == ids {
		return nil
	}
	one := []mapping{{HostID: ids.First, Length: ids.Length}}
	text, err := json.Marshal(mappings{UIDs: one, GIDs: one})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(paths.Pod(uid), 0o750); err != nil {
		return err
	}
	return store.WriteFile(path(paths, uid), text, 0o600)
}
