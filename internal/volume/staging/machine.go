package staging

import (
	"maps"
	"reflect"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/pod/plan"
)

// Machine owns what pods share of their volumes. It is not safe for concurrent use.
type Machine struct {
	node  string
	began time.Time

	volumes  []*volume // oldest first, so that the same story gives the same decisions
	drivers  map[string]Driver
	requests []*request // in the order of asking
	// busy has the volumes that a call or a turn is acting on. A driver gets one call at a time for each.
	busy  map[v1.UniqueVolumeName]bool
	shown map[types.UID]map[string]plan.VolumeState
	inUse list
	// noController is what the latest Node said.
	noController bool
}

type volume struct {
	Volume
	uses []*use

	listed   bool // it is kept in volumesInUse
	listedAs v1.UniqueVolumeName
	// reported and attached are what the Node says. Neither counts before the one above it.
	reported, attached bool
	// attachmentRead means that publishContext is of the present attachment.
	attachmentRead bool
	publishContext map[string]string

	staged Progress
	// recorded means that the disk may have a record of the staging, which only Unstage removes.
	recorded bool
	label    string // that it is staged with
	size     int64
	calls    [callKinds]attempts
}

type use struct {
	Use
	want  *Want // nil if only the disk knows of it
	names []string
	// admitted means that it may share the volume with the others that are. It keeps the volume staged.
	admitted  bool
	label     string
	published Progress
}

// New starts from what the disk shows. Whether a use stays is for its pod to say.
func New(node string, found Found, now time.Time) *Machine {
	m := &Machine{
		node: node, began: now,
		busy: map[v1.UniqueVolumeName]bool{}, shown: map[types.UID]map[string]plan.VolumeState{},
		inUse: list{strays: slices.Clone(found.Strays)},
	}
	for _, one := range found.Uses {
		m.addFound(one)
	}
	return m
}

func (m *Machine) addFound(found FoundUse) *use {
	v := m.volume(found.Volume)
	if v.Path != "" && !v.recorded {
		v.staged, v.recorded, v.label = Maybe, true, found.Label
	}
	if found.Pod == "" {
		return nil
	}
	u := &use{Use: found.Use, admitted: true, label: found.Label, published: Maybe}
	v.uses = append(v.uses, u)
	return u
}

// volume finds or adds one.
func (m *Machine) volume(id Volume) *volume {
	if i := slices.IndexFunc(m.volumes, func(v *volume) bool { return v.Volume == id }); i >= 0 {
		return m.volumes[i]
	}
	m.volumes = append(m.volumes, &volume{Volume: id, listedAs: id.Name})
	return m.volumes[len(m.volumes)-1]
}

func (m *Machine) find(matches func(*use) bool) *use {
	for _, v := range m.volumes {
		if i := slices.IndexFunc(v.uses, matches); i >= 0 {
			return v.uses[i]
		}
	}
	return nil
}

func (m *Machine) drop(matches func(*use) bool) {
	for _, v := range m.volumes {
		v.uses = slices.DeleteFunc(v.uses, matches)
	}
}

func (id Use) is(u *use) bool { return u.Use == id }

// samePlace also matches a use whose record named another volume, or none.
func (id Use) samePlace(u *use) bool { return u.Pod == id.Pod && u.Entry == id.Entry }

// Want notes that a pod needs a volume, until it has unpublished it or is released.
func (m *Machine) Want(want Want) {
	u := m.find(want.is)
	damaged := Use{Pod: want.Pod, Entry: want.Entry}
	switch {
	case u != nil:
	case want.Adopted || m.find(damaged.is) != nil:
		m.drop(damaged.is)
		u = m.addFound(FoundUse{Use: want.Use})
	default:
		u = &use{Use: want.Use}
		v := m.volume(want.Volume)
		v.uses = append(v.uses, u)
	}
	u.want = &want
	// The controller attaches no other name than a pod's, but one that is attached serves all spellings.
	if v := m.volume(want.Volume); want.ListedAs != "" && !v.attached {
		v.listedAs = want.ListedAs
	}
	if !slices.Contains(u.names, want.Name) {
		u.names = append(u.names, want.Name)
	}
}

// Vanished notes that a pod's mount is gone. Whatever took it may have taken the staging too, so that is repeated.
func (m *Machine) Vanished(id Use) {
	if u := m.find(id.is); u != nil {
		u.published = min(u.published, Maybe)
		v := m.volume(id.Volume)
		v.staged = min(v.staged, Maybe)
	}
}

// Release notes that a pod has no mounts left, and wants none.
func (m *Machine) Release(pod types.UID) {
	m.drop(func(u *use) bool { return u.Pod == pod })
	m.inUse.strays = slices.DeleteFunc(m.inUse.strays, func(stray Stray) bool { return stray.Pod == pod && pod != "" })
}

// SetDrivers notes how the drivers are now, and keeps the map. A driver that is new or has changed ends the
// back-offs that await it.
func (m *Machine) SetDrivers(drivers map[string]Driver) (news []DriverNews) {
	before := m.drivers
	m.drivers = drivers
	changed := map[string]bool{}
	for name, driver := range drivers {
		changed[name] = driver.Described && !reflect.DeepEqual(before[name], driver)
	}
	for _, v := range m.volumes {
		if !changed[v.Driver] {
			continue
		}
		for kind := range v.calls {
			v.calls[kind].driverChanged(v.Driver)
		}
		for _, u := range v.uses {
			if one := (DriverNews{u.Pod, v.Driver}); !slices.Contains(news, one) {
				news = append(news, one)
			}
		}
	}
	return news
}

// Next decides what to do now.
func (m *Machine) Next(node Node, now time.Time) Decisions {
	var d Decisions
	m.noController = node.NoController
	m.takeOverList(node)
	for _, v := range m.volumes {
		m.admit(v)
		m.followAttachment(v, node, now)
		m.beginCall(v, now, &d)
	}
	m.answerRequests(now, &d)
	m.volumes = slices.DeleteFunc(m.volumes, m.isSpent)
	m.relist(&d)
	m.show(now, &d)
	return d
}

func (m *Machine) isSpent(v *volume) bool {
	acting := m.busy[v.Name] || v.calls[ReadAttachment].running
	return len(v.uses) == 0 && !v.recorded && !acting
}

// show gives the states of the pods for which one has changed.
func (m *Machine) show(now time.Time, d *Decisions) {
	states := map[types.UID]map[string]plan.VolumeState{}
	for _, v := range m.volumes {
		for _, u := range v.uses {
			if u.want == nil {
				continue
			}
			if states[u.Pod] == nil {
				states[u.Pod] = map[string]plan.VolumeState{}
			}
			state := ready
			if u.published != Done {
				state = m.readiness(v, u, now, d)
			}
			for _, name := range u.names {
				state.Since = now
				if old, shown := m.shown[u.Pod][name]; shown && sameState(old, state) {
					state.Since = old.Since
				}
				states[u.Pod][name] = state
			}
		}
	}
	pods := slices.AppendSeq(slices.Collect(maps.Keys(states)), maps.Keys(m.shown))
	slices.Sort(pods)
	for _, pod := range slices.Compact(pods) {
		unchanged := func(a, b plan.VolumeState) bool { return sameState(a, b) && a.RetryAt.Equal(b.RetryAt) }
		if !maps.EqualFunc(m.shown[pod], states[pod], unchanged) {
			d.Pods = append(d.Pods, PodStates{pod, states[pod]})
		}
	}
	m.shown = states
}

func sameState(a, b plan.VolumeState) bool {
	return a.Phase == b.Phase && a.Problem.Message == b.Problem.Message
}
