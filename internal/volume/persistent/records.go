package persistent

import (
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"syscall"

	storagev1 "k8s.io/api/storage/v1"

	"cleat/internal/volume/csi"
	"cleat/internal/volume/staging"
)

// record is upstream's vol_data.json.
type record struct {
	Name         string                        `json:"specVolID,omitempty"`
	Handle       string                        `json:"volumeHandle"`
	Driver       string                        `json:"driverName"`
	Node         string                        `json:"nodeName,omitempty"`
	Attachment   string                        `json:"attachmentID,omitempty"`
	Lifecycle    storagev1.VolumeLifecycleMode `json:"volumeLifecycleMode,omitempty"`
	SELinuxLabel string                        `json:"seLinuxMountContext,omitempty"`
}

func (m *Manager) podRecord(volume staging.Volume, name, label string) record {
	r := record{
		Name: name, Handle: volume.Handle, Driver: volume.Driver, Node: m.NodeName,
		Attachment: volume.AttachmentName(m.NodeName), SELinuxLabel: label,
	}
	if !volume.Block {
		r.Lifecycle = volume.Lifecycle()
	}
	return r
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

func (m *Manager) readRecord(path string) (record, error) {
	content, err := m.Disk.ReadFile(path)
	if err != nil {
		return record{}, err
	}
	r, err := parseRecord(content)
	if err != nil {
		return r, fmt.Errorf("%s: %w", path, err)
	}
	return r, nil
}

func (m *Manager) writeRecord(path string, r record) error {
	if old, err := m.readRecord(path); err == nil && old == r {
		return nil
	}
	return m.writeJSON(path, r)
}

func (m *Manager) writeJSON(path string, record any) error {
	content, err := json.Marshal(record)
	if err := errors.Join(err, m.Disk.MkdirAll(filepath.Dir(path))); err != nil {
		return err
	}
	return m.Disk.WriteFile(path, content)
}

// removeRecord removes the file and its folder, which must hold nothing else but writes that a crash cut short.
func (m *Manager) removeRecord(path string) error {
	dir := filepath.Dir(path)
	names, err := m.Disk.List(dir)
	for _, name := range names {
		if unfinished, _ := filepath.Match(".*.tmp", name); unfinished {
			err = errors.Join(err, m.Disk.Remove(filepath.Join(dir, name)))
		}
	}
	if err != nil {
		return err
	}
	return m.removeEmpty(path, dir)
}

// removeEmpty removes files and empty folders, in order. It stops at a mount, or a folder with something in it.
func (m *Manager) removeEmpty(paths ...string) error {
	for _, path := range paths {
		there, err := m.presenceAt(path)
		switch there {
		case mountPoint:
			err = fmt.Errorf("%s is still mounted", path)
		case plain:
			err = m.Disk.Remove(path)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func isNotEmpty(err error) bool { return errors.Is(err, syscall.ENOTEMPTY) }

func (m *Manager) link(target, path string) error {
	if err := m.Disk.MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	return m.Disk.Link(target, path)
}

// makeMountPoint does not look into what is mounted there already, which may be broken.
func (m *Manager) makeMountPoint(path string) error {
	if isMount, err := m.Disk.IsMount(path); isMount || err != nil {
		return err
	}
	return m.Disk.MkdirAll(path)
}

// presence is what is at a path.
type presence uint8

const (
	absent presence = iota
	plain           // a file, link or folder that is no mount
	mountPoint
)

func (m *Manager) presenceAt(path string) (presence, error) {
	if isMount, err := m.Disk.IsMount(path); err != nil {
		return absent, err
	} else if isMount {
		return mountPoint, nil
	}
	if exists, err := m.Disk.Exists(path); !exists {
		return absent, err
	}
	return plain, nil
}
