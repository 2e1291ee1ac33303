package dirwatch

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	folderLost = unix.IN_DELETE_SELF | unix.IN_MOVE_SELF
	fileLost   = unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_CLOSE_WRITE
)

// shared is the one inotify instance of all subscriptions. Root may have only 128, and shares them with every container.
var shared struct {
	sync.Mutex
	instance      *os.File // nil while nobody subscribes, or the kernel refuses
	subscriptions []*subscription
}

// subscription hears of what one folder loses.
type subscription struct {
	notice chan struct{}
	// These are watch descriptors, under shared's lock.
	folder int
	path   []int // the folder and those above it
}

func subscribe() *subscription {
	s := &subscription{notice: make(chan struct{}, 1)}
	shared.Lock()
	defer shared.Unlock()
	shared.subscriptions = append(shared.subscriptions, s)
	return s
}

func (s *subscription) cancel() {
	shared.Lock()
	shared.subscriptions = slices.DeleteFunc(shared.subscriptions, func(other *subscription) bool { return other == s })
	var unused *os.File
	if len(shared.subscriptions) == 0 {
		unused, shared.instance = shared.instance, nil
	}
	shared.Unlock()
	if unused != nil {
		_ = unused.Close() // nothing was written
	}
}

func sharedInstance() *os.File {
	shared.Lock()
	defer shared.Unlock()
	if shared.instance == nil {
		if fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err == nil {
			shared.instance = os.NewFile(uintptr(fd), "inotify")
			go dispatch(shared.instance)
		}
	}
	return shared.instance
}

// watch follows the folder that is at the path now, and reports whether there is one to follow.
func (s *subscription) watch(dir string) bool {
	instance, err := sharedInstance().SyscallConn()
	if err != nil {
		return false
	}
	var path []int
	err = instance.Control(func(fd uintptr) {
		for mask := uint32(folderLost | fileLost); ; mask, dir = folderLost, filepath.Dir(dir) {
			descriptor, _ := unix.InotifyAddWatch(int(fd), dir, mask|unix.IN_MASK_ADD|unix.IN_ONLYDIR) // -1 if it fails
			if path = append(path, descriptor); dir == filepath.Dir(dir) {
				return
			}
		}
	})
	if err != nil || path[0] < 0 {
		return false
	}
	shared.Lock()
	defer shared.Unlock()
	s.folder, s.path = path[0], path
	select {
	case <-s.notice: // the caller is about to look
	default:
	}
	return true
}

// dispatch passes on the kernel's events until the instance is closed.
func dispatch(instance *os.File) {
	buffer := make([]byte, 4096)
	for {
		n, err := instance.Read(buffer)
		if err != nil {
			return
		}
		for event := buffer[:n]; len(event) >= unix.SizeofInotifyEvent; {
			descriptor, mask := int32(binary.NativeEndian.Uint32(event)), binary.NativeEndian.Uint32(event[4:]) //nolint:gosec // the kernel's is signed
			name := event[unix.SizeofInotifyEvent:][:binary.NativeEndian.Uint32(event[12:])]
			if len(name) == 0 || name[0] != '.' {
				notify(int(descriptor), mask)
			}
			event = event[unix.SizeofInotifyEvent+len(name):]
		}
	}
}

func notify(descriptor int, mask uint32) {
	shared.Lock()
	defer shared.Unlock()
	for _, s := range shared.subscriptions {
		pathChanged := mask&folderLost != 0 && slices.Contains(s.path, descriptor)
		if pathChanged || descriptor == s.folder || mask&unix.IN_Q_OVERFLOW != 0 {
			select {
			case s.notice <- struct{}{}:
			default:
			}
		}
	}
}
