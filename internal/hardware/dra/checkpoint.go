package dra

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"cleat/internal/base/store"
)

// The claims are kept in the upstream kubelet's own file, so that either agent unprepares what the other prepared.
type checkpoint struct {
	Data     string // a claimList
	Checksum uint32
}

type claimList struct {
	Kind       string   `json:"kind"`
	APIVersion string   `json:"apiVersion"`
	Claims     []*claim `json:"ClaimInfoStateList"`
}

const checkpointVersion = "checkpoint.dra.kubelet.k8s.io/v1"

func (m *Manager) load(root string) error {
	m.file = filepath.Join(root, "dra_manager_state")
	content, err := os.ReadFile(m.file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	claims, err := decode(content)
	if err != nil {
		// The running pods' claims are prepared again, which drivers must bear.
		slog.Warn("Set a damaged record of resource claims aside", "file", m.file, "err", err)
		return store.SetAside(m.file)
	}
	for _, c := range claims {
		if c != nil && len(c.PodUIDs) > 0 {
			m.claims[c.ClaimUID] = c
		}
	}
	return nil
}

func decode(content []byte) ([]*claim, error) {
	var outer checkpoint
	if err := json.Unmarshal(content, &outer); err != nil {
		return nil, err
	}
	if outer.Checksum != crc32.ChecksumIEEE([]byte(outer.Data)) {
		return nil, errors.New("its checksum does not match")
	}
	var list claimList
	err := json.Unmarshal([]byte(outer.Data), &list)
	return list.Claims, err
}

// change edits the claims, and returns once they are on disk.
func (m *Manager) change(edit func()) error {
	m.saving.Lock()
	defer m.saving.Unlock()
	data, err := m.encodeAfter(edit)
	if err != nil {
		return err
	}
	content, err := json.Marshal(checkpoint{string(data), crc32.ChecksumIEEE(data)})
	if err == nil {
		err = store.WriteFile(m.file, content, 0o600)
	}
	if err != nil {
		return fmt.Errorf("recording the claim: %w", err)
	}
	return nil
}

func (m *Manager) encodeAfter(edit func()) ([]byte, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	edit()
	list := claimList{Kind: "DRACheckpoint", APIVersion: checkpointVersion}
	for _, c := range m.claims {
		if len(c.PodUIDs) > 0 {
			list.Claims = append(list.Claims, c)
		}
	}
	slices.SortFunc(list.Claims, func(a, b *claim) int { return cmp.Compare(a.ClaimUID, b.ClaimUID) })
	return json.Marshal(list)
}
