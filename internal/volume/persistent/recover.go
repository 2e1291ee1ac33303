package persistent

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/store"
	"cleat/internal/volume/csi"
	"cleat/internal/volume/safefs"
)

// record is upstream's vol_data.json.
type record struct {
	Name         string `json:"specVolID,omitempty"`
	Handle       string `json:"volumeHandle"`
	Driver       string `json:"driverName"`
	Node         string `json:"nodeName,omitempty"`
	Attachment   string `json:"attachmentID,omitempty"`
	Lifecycle    string `json:"volumeLifecycleMode,omitempty"`
	SELinuxLabel string `json:"seLinuxMountContext,omitempty"`
}

func parseRecord(content []byte) (r record, err error) {
	if err := json.Unmarshal(content, &r); err != nil {
		return record{}, err
	}
	if r.Handle == "" {
		return record{}, errors.New("it names no volume")
	}
	if err := csi.CheckName(r.Driver); err != nil {
		return record{}, err
	}
	return r, nil
}

func readRecord(path string) (record, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return record{}, err
	}
	r, err := parseRecord(content)
	if err != nil {
		return r, fmt.Errorf("%s: %w", path, err)
	}
	return r, nil
}

func writeRecord(path string, r record) error {
	if old, err := readRecord(path); err == nil && old == r {
		return nil
	}
	content, err := json.Marshal(r)
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(path), folderMode)); err != nil {
		return err
	}
	return store.WriteFile(path, content, 0o644)
}

// removeRecord removes the file and its folder, which must hold nothing else but writes that a crash cut short.
func removeRecord(path string) error {
	dir := filepath.Dir(path)
	names, err := safefs.List(dir)
	for _, name := range names {
		if unfinished, _ := filepath.Match(".*.tmp", name); unfinished {
			err = errors.Join(err, os.Remove(filepath.Join(dir, name)))
		}
	}
	if err != nil {
		return err
	}
	return removeEmpty(path, dir)
}

// removeEmpty removes files and empty folders, in order. It stops at a mount, or a folder with something in it.
func removeEmpty(paths ...string) error {
	for _, path := range paths {
		if mounted, err := safefs.IsMount(path); mounted || err != nil {
			return errors.Join(fmt.Errorf("%s is still mounted", path), err)
		}
		if err := safefs.IgnoreMissing(os.Remove(path)); err != nil {
			return err
		}
	}
	return nil
}

// recover counts every use that the disk shows as one that may be mounted. Whether it stays is for its pod to say.
func (m *Manager) recover() error {
	uids, err := safefs.List(m.Layout.Pods())
	if err != nil {
		return err
	}
	allKnown := true
	for _, uid := range uids {
		for _, at := range []place{
			{kind: kindCSI}, {kind: kindCSI, block: true}, {kind: kindLocal}, {kind: kindLocal, block: true}, {kind: kindNFS},
		} {
			at.uid = types.UID(uid)
			names, err := safefs.List(m.trace(at)) // without a name, the folder of its kind
			if err != nil {
				return err
			}
			for _, at.name = range names {
				allKnown = m.recoverUse(at) && allKnown
			}
		}
	}
	return m.recoverStaged(allKnown)
}

// recoverUse reports whether it can tell what is mounted at the place.
func (m *Manager) recoverUse(at place) bool {
	if at.kind != kindCSI {
		m.hold(at, at.builtInIdentity(), "")
		return true
	}
	r, err := readRecord(m.recordPath(at))
	if err == nil {
		m.hold(at, csiIdentity(r.Driver, r.Handle), r.SELinuxLabel)
		return true
	}
	m.hold(at, identity{}, "")
	if !m.isMounted(at) {
		return true // a crash came before the record was written, or after it was removed
	}
	slog.Warn("The record of a mounted CSI volume is damaged", "pod", at.uid, "volume", at.name, "error", err)
	return false
}

func (m *Manager) hold(at place, who identity, label string) {
	u := m.add(at, who)
	u.published, u.label = maybe, label
	u.shared.holders[at] = label
	u.shared.staged[m.staging(at, who)] = maybe
}

// recoverStaged finds volumes that are staged for no pod, as the upstream kubelet leaves them if it is stopped
// between two steps. They stay listed as in use, and are unstaged unless some pod's damaged record may be of them.
func (m *Manager) recoverStaged(allKnown bool) error {
	drivers, err := safefs.List(m.plugin(kindCSI))
	for _, driver := range drivers {
		hashes, listErr := safefs.List(m.plugin(kindCSI, driver))
		err = errors.Join(err, listErr)
		for _, hash := range hashes {
			r, err := readRecord(m.plugin(kindCSI, driver, hash, recordFile))
			at, who := place{kind: kindCSI, name: driver + "/" + hash}, csiIdentity(r.Driver, r.Handle)
			if mounted, _ := safefs.IsMount(m.staging(at, who)); err == nil && mounted && m.volumes[who.id] == nil {
				m.hold(at, who, r.SELinuxLabel)
			}
		}
	}
	m.sweep = allKnown
	return err
}
