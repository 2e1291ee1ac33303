package iscsi

import (
	"encoding/json"
	"reflect"
	"testing"

	v1 "k8s.io/api/core/v1"
)

type source = v1.ISCSIPersistentVolumeSource

const target = "iqn.2001-04.test.example:disks"

func TestAFolderNamesItsDisk(t *testing.T) {
	for want, given := range map[string]source{
		"iface-default/10.0.0.1:3260-" + target + "-lun-0":          {TargetPortal: "10.0.0.1", IQN: target},
		"iface-eth1/san-1.test:860-" + target + "-lun-7-lun-12":     {TargetPortal: "san-1.test:860", IQN: target + "-lun-7", Lun: 12, ISCSIInterface: "eth1"},
		"iface-default/[fd00::1]:3260-eui.02004567A425678D-lun-1":   {TargetPortal: "[fd00::1]", IQN: "eui.02004567A425678D", Lun: 1},
		"iface-10.0.0.1:3260:pv/10.0.0.1:3260-" + target + "-lun-0": {TargetPortal: "10.0.0.1", IQN: target, InitiatorName: new("iqn.2001-04.test.example:me")},
	} {
		lun, err := Of("pv", &given)
		if err != nil || lun.Folder() != want {
			t.Errorf("%+v has the folder %q, want %q (%v)", given, lun.Folder(), want, err)
			continue
		}
		read, ok := InFolder("/plugins/" + want)
		if !ok || read.Folder() != want || read.Target != given.IQN || read.Number != given.Lun {
			t.Errorf("%s is read as %+v", want, read)
		}
	}
}

func TestNamesStayText(t *testing.T) {
	for _, given := range []source{
		{TargetPortal: "a", IQN: target + "/../../../../etc"},
		{TargetPortal: "../a", IQN: target},
		{TargetPortal: "--login", IQN: target},
		{TargetPortal: "a", Portals: []string{"-o"}, IQN: target},
		{TargetPortal: "a", IQN: target, ISCSIInterface: "../x"},
		{TargetPortal: "a", IQN: target, InitiatorName: new("iqn.x\niface.hwaddress=1")},
		{TargetPortal: "a:port", IQN: target},
		{TargetPortal: "a", IQN: "disk"},
		{TargetPortal: "a", IQN: target, Lun: -1},
	} {
		if lun, err := Of("pv", &given); err == nil {
			t.Errorf("%+v passed, with the folder %s", given, lun.Folder())
		}
	}
}

func TestUpstreamsRecordIsRead(t *testing.T) {
	const written = `{"VolName":"pv","Portals":["a:3260","b:3260"],"Iqn":"` + target + `","Lun":"3","InitIface":"default","Iface":"default","InitiatorName":"","MetricsProvider":{}}`
	want, _ := Of("pv", &source{TargetPortal: "a", Portals: []string{"b", "a:3260"}, IQN: target, Lun: 3})
	var read LUN
	if err := json.Unmarshal([]byte(written), &read); err != nil || !reflect.DeepEqual(read, want) {
		t.Errorf("read %+v, want %+v (%v)", read, want, err)
	}
}
