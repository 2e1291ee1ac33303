package checkpoint

import (
	"encoding/json"
	"errors"
	"hash/crc32"
	"slices"

	"cleat/internal/hardware/inventory"
)

type claimFile struct {
	Data     string // a claimList
	Checksum uint32
}

type claimList struct {
	Kind       string            `json:"kind"`
	APIVersion string            `json:"apiVersion"`
	Claims     []inventory.Claim `json:"ClaimInfoStateList"`
}

// readClaims loses little with a damaged file: the running pods' claims are prepared again, which drivers must bear.
func (f *Files) readClaims(state *inventory.Checkpoint) {
	stored := read[claimFile](&f.claims)
	if f.claims.content == nil {
		return
	}
	var list claimList
	err := json.Unmarshal([]byte(stored.Data), &list)
	if stored.Checksum != crc32.ChecksumIEEE([]byte(stored.Data)) {
		err = errors.New("its checksum does not match")
	}
	if err != nil {
		f.claims.setAside(err)
		return
	}
	state.Claims = slices.DeleteFunc(list.Claims, func(claim inventory.Claim) bool { return len(claim.PodUIDs) == 0 })
}

func (f *Files) writeClaims(state inventory.Checkpoint) error {
	if f.claims.content == nil && len(state.Claims) == 0 {
		return nil
	}
	data, err := json.Marshal(claimList{Kind: "DRACheckpoint", APIVersion: "checkpoint.dra.kubelet.k8s.io/v1", Claims: state.Claims})
	if err != nil {
		return err
	}
	return write(&f.claims, claimFile{string(data), crc32.ChecksumIEEE(data)})
}
