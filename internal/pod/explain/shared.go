package explain

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"cleat/internal/pod/podspec"
)

// many is how many pods make their cause the node's news.
const many = 3

// ofTheNode lists the causes that the node's operator has to mend. The rest are for the pods' owners.
var ofTheNode = []podspec.Cause{
	podspec.DiskFull, podspec.DiskReadOnly, podspec.FilesBusy, podspec.NetworkPluginFailed, podspec.RuntimeUnavailable,
	podspec.DriverNotRegistered, podspec.DriverFailed, podspec.DRADriverAbsent, podspec.DRADriverFailed,
	podspec.DevicePluginAbsent, podspec.DevicePluginSilent, podspec.DeviceRecordLost, podspec.RuntimeLacksCDI,
}

// aboutSharedCauses puts the cause with the most pods first.
func (n *NodeReport) aboutSharedCauses() (nodes, owners []Finding) {
	held := map[podspec.Cause][]Row{}
	for _, row := range n.Unsettled {
		held[row.cause] = append(held[row.cause], row)
	}
	for _, cause := range slices.SortedFunc(maps.Keys(held), func(a, b podspec.Cause) int {
		return cmp.Or(cmp.Compare(len(held[b]), len(held[a])), cmp.Compare(a, b))
	}) {
		rows := held[cause]
		if cause == "" || len(rows) < many {
			continue
		}
		finding := Finding{
			Summary: fmt.Sprintf("%d pods are held up by one cause", len(rows)),
			Cause:   fmt.Sprintf("For %s/%s: %s", rows[0].Namespace, rows[0].Name, rows[0].detail),
		}.diagnosed(cause)
		if slices.Contains(ofTheNode, cause) {
			nodes = append(nodes, finding)
		} else {
			owners = append(owners, finding)
		}
	}
	return nodes, owners
}
