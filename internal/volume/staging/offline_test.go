package staging

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/yaml"
)

func TestWhatIsMountedOnAnOldRecord(t *testing.T) {
	on := func(key, values string) string {
		return ", nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: " + key + ", operator: In, values: [" + values + "]}]}]}}"
	}
	const onePod = "csi: {}, accessModes: [ReadWriteOncePod]"
	for _, c := range []struct {
		spec     string
		attaches *bool
		mounted  bool
	}{
		{"local: {}", nil, true},
		{"hostPath: {}", nil, true},
		{"iscsi: {}" + on(v1.LabelHostname, "a"), nil, false},
		{"nfs: {}, accessModes: [ReadWriteMany]", nil, true},
		{"nfs: {}, accessModes: [ReadWriteOnce]", nil, false},
		{"csi: {}, accessModes: [ReadWriteOnce]", new(false), true},
		{"csi: {}, accessModes: [ReadWriteMany]", new(true), false},
		{"csi: {}" + on(v1.LabelHostname, "a"), nil, false},
		{onePod, new(false), false},
		{onePod + on("topology.topolvm.io/node", "a"), new(false), true},
		{onePod + on(v1.LabelHostname, "a, b"), new(false), false},
		{onePod + on(v1.LabelTopologyZone, "a"), new(false), false},
	} {
		pv := &v1.PersistentVolume{}
		if err := yaml.UnmarshalStrict([]byte("{"+c.spec+"}"), &pv.Spec); err != nil {
			t.Fatal(err)
		}
		if why := WhyNotOffline(pv, true, storagev1.CSIDriverSpec{AttachRequired: c.attaches}); (why == "") != c.mounted {
			t.Errorf("%s: %q", c.spec, why)
		}
	}
}
