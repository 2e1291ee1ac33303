package host

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestTune(t *testing.T) {
	for _, protect := range []bool{false, true} {
		dir := t.TempDir()
		right, wrong := filepath.Join(dir, "vm/panic_on_oom"), filepath.Join(dir, "vm/overcommit_memory")
		if err := errors.Join(os.Mkdir(filepath.Dir(right), 0o700), os.WriteFile(right, []byte("0\n"), 0o600), os.WriteFile(wrong, []byte("2\n"), 0o600)); err != nil {
			t.Fatal(err)
		}
		err := tune(dir, protect)
		if protect != (err != nil) || (protect && !strings.Contains(err.Error(), `vm.overcommit_memory is "2"`)) {
			t.Errorf("protect %v: %v", protect, err)
		}
		kept, _ := os.ReadFile(right)
		changed, _ := os.ReadFile(wrong)
		if string(kept) != "0\n" || (string(changed) == "1") == protect {
			t.Errorf("protect %v: left %q and %q", protect, kept, changed)
		}
	}
}

func TestSystemOOM(t *testing.T) {
	const global = "oom-kill:constraint=CONSTRAINT_NONE,nodemask=(null),cpuset=/,mems_allowed=0,global_oom,task_memcg=/a,task="
	for record, want := range map[string]string{
		"6,1,2,-;" + global + "hog,pid=42,uid=0\n":                                     "System OOM encountered, victim process: hog, pid: 42",
		"6,1,2,-;" + global + "a,pid=1,pid=42,uid=0\n":                                 "System OOM encountered, victim process: a,pid=1, pid: 42",
		"12,1,2,-;" + global + "written by a process,pid=42,uid=0\n":                   "",
		"6,1,2,-;oom-kill:constraint=CONSTRAINT_MEMCG,oom_memcg=/a,task=hog,pid=42,\n": "",
		"6,1,2,-;eth0: renamed from veth1\n":                                           "",
	} {
		if got, ok := systemOOM(record); got != want || ok != (want != "") {
			t.Errorf("%q gives %q", record, got)
		}
	}
}

func FuzzSystemOOM(f *testing.F) {
	f.Add("6,1,2,-;oom-kill:constraint=CONSTRAINT_NONE,task=a,pid=1,uid=0\n KEY=value\n")
	f.Fuzz(func(t *testing.T, record string) {
		if message, _ := systemOOM(record); strings.Contains(message, "\n") {
			t.Errorf("%q has two lines", message)
		}
	})
}

func TestTheWatchdogIsAnsweredOnlyWhenHealthy(t *testing.T) {
	address := fmt.Sprintf("@cleat-test-%d", os.Getpid())
	socket, err := net.ListenPacket("unixgram", address)
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	t.Setenv("NOTIFY_SOCKET", address)
	t.Setenv("WATCHDOG_USEC", "3000")
	ctx, cancel := context.WithCancel(t.Context())
	checks := []error{nil, errors.New("stuck"), errors.New("stuck"), nil}
	var task sync.WaitGroup
	task.Go(func() {
		Ready()
		AnswerWatchdog(ctx, func() (err error) {
			if len(checks) == 0 {
				cancel()
				return ctx.Err()
			}
			err, checks = checks[0], checks[1:]
			return err
		})
		_, _ = socket.WriteTo([]byte("end"), socket.LocalAddr())
	})
	var heard []string
	for buffer := make([]byte, 64); len(heard) == 0 || heard[len(heard)-1] != "end"; {
		n, _, err := socket.ReadFrom(buffer)
		if err != nil {
			t.Fatal(err)
		}
		heard = append(heard, string(buffer[:n]))
	}
	task.Wait()
	if got := strings.Join(heard, " "); got != "READY=1 WATCHDOG=1 WATCHDOG=1 end" {
		t.Errorf("systemd heard %s", got)
	}
}
