package plugin

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/wait"
)

func TestASocketIsMadeAgainWhenItsFolderGoes(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "d", "s")
	var running sync.WaitGroup
	running.Go(func() { Serve(t.Context(), socket, func(grpc.ServiceRegistrar) {}) })
	t.Cleanup(running.Wait)
	for range 3 {
		err := wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) {
			conn, err := net.Dial("unix", socket)
			return err == nil && conn.Close() == nil, nil
		})
		if err = errors.Join(err, os.Rename(filepath.Dir(socket), filepath.Join(t.TempDir(), "away"))); err != nil {
			t.Fatal(err)
		}
	}
}
