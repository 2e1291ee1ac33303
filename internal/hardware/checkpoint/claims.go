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
func (f *Files) readClaims(state *inventory.Checkpoint) error {
	stored, err := read[claimFile](&f.claims)
	if err != nil || f.claims.content == nil {
		return err
	}
	if stored.Checksum != crc32.ChecksumIEEE([]byte(stored.Data)) {
		return f.claims.setAside(errors.New("its checksum does not match"))
	}
	var list claimList
	if err := json.Unmarshal([]byte(stored.Data), &list); err != nil {
		return f.claims.setAside(err)
	}
	state.Claims = slices.DeleteFunc(list.Claims, func(claim inventory.Claim) bool { return len(claim.PodUIDs) == 0 })
	return nil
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
