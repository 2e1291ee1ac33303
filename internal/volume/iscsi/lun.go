// Package iscsi connects the node to iSCSI disks, through open-iscsi's iscsiadm and the kernel's files in /sys.
// Its names for interfaces, folders and records are the upstream kubelet's, so either agent can undo the other's work.
package iscsi

import (
	"cmp"
	"fmt"
	"net"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// DefaultPort is that of a portal which names none.
const DefaultPort = "3260"

// LUN is one disk of a target. As JSON it is upstream's iscsi.json.
type LUN struct {
	Volume  string `json:"VolName"`
	Portals []string
	Target  string `json:"Iqn"`
	Number  int32  `json:"Lun,string"`
	// Template is the interface that the volume names. With an InitiatorName, Interface is a copy of it.
	Template      string `json:"InitIface"`
	Interface     string `json:"Iface"`
	InitiatorName string
}

// Of reads a volume's source. It refuses a name that could be taken for a path or for one of iscsiadm's options.
func Of(volume string, source *v1.ISCSIPersistentVolumeSource) (LUN, error) {
	lun := LUN{
		Volume: volume, Target: source.IQN, Number: source.Lun,
		Template: cmp.Or(source.ISCSIInterface, "default"), InitiatorName: ptr.Deref(source.InitiatorName, ""),
	}
	for _, portal := range append([]string{source.TargetPortal}, source.Portals...) {
		if _, _, err := net.SplitHostPort(portal); err != nil {
			portal = net.JoinHostPort(strings.Trim(portal, "[]"), DefaultPort)
		}
		if !slices.Contains(lun.Portals, portal) {
			lun.Portals = append(lun.Portals, portal)
		}
	}
	if lun.Interface = lun.Template; lun.InitiatorName != "" {
		lun.Interface = lun.ownInterface()
	}
	for _, name := range append([]string{lun.Target, lun.Template, lun.InitiatorName}, lun.Portals...) {
		if strings.HasPrefix(name, "-") || strings.ContainsFunc(name, func(r rune) bool { return r == '/' || r == ' ' || unicode.IsControl(r) }) {
			return LUN{}, fmt.Errorf("%q cannot be a name in iSCSI", name)
		}
	}
	if read, ok := InFolder(lun.Folder()); !ok || read.Target != lun.Target {
		return LUN{}, fmt.Errorf("%q at %q with LUN %d is not an iSCSI disk", lun.Target, source.TargetPortal, lun.Number)
	}
	return lun, nil
}

func (l LUN) ownInterface() string { return l.Portals[0] + ":" + l.Volume }

// Folder is the two levels of folders that name the disk.
func (l LUN) Folder() string {
	return filepath.Join("iface-"+l.Interface, fmt.Sprintf("%s-%s-lun-%d", l.Portals[0], l.Target, l.Number))
}

var folderName = regexp.MustCompile(`(?:^|/)iface-([^/]+)/([^/]+?:\d+)-((?:iqn|eui|naa)[^/]*)-lun-(\d{1,5})$`)

// InFolder reads what the end of a path says of a disk: all but its further portals and its initiator's name.
func InFolder(path string) (LUN, bool) {
	parts := folderName.FindStringSubmatch(path)
	if parts == nil {
		return LUN{}, false
	}
	number, err := strconv.ParseInt(parts[4], 10, 32)
	return LUN{Interface: parts[1], Portals: []string{parts[2]}, Target: parts[3], Number: int32(number)}, err == nil
}
