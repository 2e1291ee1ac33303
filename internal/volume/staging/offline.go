package staging

import (
	"path"
	"slices"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"
)

// WhyNotOffline says why a volume must not be mounted on what the API server said before an outage, or is empty.
// The cluster may have given the node up since, and its pods' volumes to another. driver counts only for a CSI volume.
func WhyNotOffline(pv *v1.PersistentVolume, claimed bool, driver storagev1.CSIDriverSpec) string {
	has := func(mode v1.PersistentVolumeAccessMode) bool { return slices.Contains(pv.Spec.AccessModes, mode) }
	switch spec := &pv.Spec; {
	case spec.ISCSI != nil:
		return "it is an iSCSI disk, which another node may have by now"
	case !claimed, spec.Local != nil, spec.HostPath != nil:
		return ""
	case spec.CSI != nil && ptr.Deref(driver.AttachRequired, true):
		return "its CSI driver attaches it, perhaps to another node by now"
	case isOfOneNode(pv):
		return ""
	case has(v1.ReadWriteOncePod), spec.NFS != nil && !has(v1.ReadWriteMany) && !has(v1.ReadOnlyMany):
		return "it is for one writer, which may be on another node by now"
	}
	return ""
}

// isOfOneNode reports whether the volume's affinity asks for one value of a label that tells nodes apart.
func isOfOneNode(pv *v1.PersistentVolume) bool {
	affinity := ptr.Deref(pv.Spec.NodeAffinity, v1.VolumeNodeAffinity{}).Required
	if affinity == nil || len(affinity.NodeSelectorTerms) != 1 {
		return false
	}
	return slices.ContainsFunc(affinity.NodeSelectorTerms[0].MatchExpressions, func(r v1.NodeSelectorRequirement) bool {
		// Drivers of local disks have labels of their own, such as topology.topolvm.io/node.
		namesNode := r.Key == v1.LabelHostname || slices.Contains([]string{"node", "nodename"}, path.Base(r.Key))
		return namesNode && r.Operator == v1.NodeSelectorOpIn && len(r.Values) == 1
	})
}
