package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"cleat/internal/volume/safefs"
)

func describeHostPath(volume *v1.Volume) ready {
	state := ready{folder: volume.Name, Info: Info{Name: volume.Name, Kind: KindHostPath, Path: volume.HostPath.Path}}
	source := volume.HostPath
	state.verify = func() error { return checkHostPath(source) }
	return state
}

func setUpHostPath(volume *v1.Volume) (ready, error) {
	state := describeHostPath(volume)
	return state, state.verify()
}

func checkHostPath(source *v1.HostPathVolumeSource) error {
	if err := safefs.CheckRelative(strings.TrimLeft(source.Path, "/")); err != nil {
		return fmt.Errorf("hostPath %w", err)
	}
	var want fs.FileMode
	var noun string
	pathType := ptr.Deref(source.Type, v1.HostPathUnset)
	switch pathType {
	case v1.HostPathUnset:
		return nil
	case v1.HostPathDirectory, v1.HostPathDirectoryOrCreate:
		want, noun = fs.ModeDir, "directory"
	case v1.HostPathFile, v1.HostPathFileOrCreate:
		noun = "file"
	case v1.HostPathSocket:
		want, noun = fs.ModeSocket, "socket file"
	case v1.HostPathCharDev:
		want, noun = fs.ModeDevice|fs.ModeCharDevice, "character device"
	case v1.HostPathBlockDev:
		want, noun = fs.ModeDevice, "block device"
	default:
		return fmt.Errorf("unknown hostPath type %q", pathType)
	}
	info, err := os.Stat(source.Path)
	switch missing := errors.Is(err, fs.ErrNotExist); {
	case missing && pathType == v1.HostPathDirectoryOrCreate:
		return os.MkdirAll(source.Path, 0o755)
	case missing && pathType == v1.HostPathFileOrCreate:
		file, err := os.OpenFile(source.Path, os.O_CREATE, 0o644)
		if err != nil {
			return err
		}
		return file.Close()
	case missing || err == nil && info.Mode().Type() != want:
		return fmt.Errorf("hostPath type check failed: %s is not a %s", source.Path, noun)
	}
	return err
}
