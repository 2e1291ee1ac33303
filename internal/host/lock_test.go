package host

import (
	"context"
	"errors"
	"path/filepath"
	"testing"
)

func TestAgentsTakeTurnsAtTheLock(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	first, err := TakeLock(t.Context(), path)
	if err != nil {
		t.Fatal(err)
	}
	contended, err := first.Contended(t.Context())
	if err != nil || contended.Err() != nil {
		t.Fatalf("with nobody else there: %v", err)
	}
	// This one gives up as soon as the first has noticed it.
	if _, err := TakeLock(contended, path); !errors.Is(err, context.Canceled) {
		t.Fatalf("while the lock is held: %v", err)
	}
	first.Release()
	next, err := TakeLock(t.Context(), path)
	if err != nil {
		t.Fatal(err)
	}
	next.Release()
}
