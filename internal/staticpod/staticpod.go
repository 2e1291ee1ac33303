// Package staticpod finds the node's static pods, in a folder, a file or at a URL, and gives each an identity that lasts
// for as long as its manifest means the same. Only a manifest that was read and understood ever stops a pod.
package staticpod

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/paths"
	"cleat/internal/pod/admit"
	"cleat/internal/pod/podspec"
)

// A file's pod wins over a URL's of the same name, by this order.
var sources = []string{podspec.SourceFile, podspec.SourceHTTP}

// Refusal is a manifest, or a field of one, that is not in effect.
type Refusal struct {
	Origin  string // the file or folder, or the URL without its credentials and query
	Message string // begins with the origin
	// Pods names, as "namespace/name", the pods that run on from an earlier version or another file.
	Pods  []string
	Scope Scope
	Since time.Time
}

// Scope is what a refusal is about.
type Scope uint8

// The scopes.
const (
	OfManifest Scope = iota
	OfBackup         // a copy, which needs no fixing
	OfField          // the rest of the manifest is in effect
)

// Options say where manifests come from. An empty path or URL is no source.
type Options struct {
	NodeName string
	Layout   paths.Layout

	StaticPodPath      string
	FileCheckFrequency time.Duration

	StaticPodURL       string
	StaticPodURLHeader map[string][]string
	HTTPCheckFrequency time.Duration
}

// Static follows the static pod sources that its options name.
type Static struct {
	folder     *folder   // nil if not configured
	endpoint   *endpoint // likewise
	checkpoint *checkpoint
	previous   Previous

	// Only Run's goroutine touches these.
	listings       map[string]listing // by source
	foundSandboxes foundSandboxes
	delivered      map[string][]*record // by source
	shelved        map[string]*record   // by full name: stored, but not delivered

	published atomic.Pointer[published]
}

type published struct {
	refusals []Refusal
	spared   map[types.UID]bool
}

// New loads what an earlier run stored.
func New(options Options, previous Previous) (*Static, error) {
	static, err := configure(options, previous)
	if err != nil {
		return nil, err
	}
	static.checkpoint.open(options.Layout.State())
	return static, nil
}

func configure(options Options, previous Previous) (*Static, error) {
	s := &Static{previous: previous, checkpoint: &checkpoint{}, listings: map[string]listing{}, delivered: map[string][]*record{}}
	s.published.Store(&published{})
	for _, source := range sources {
		s.listings[source] = listing{absent: true}
	}
	if options.StaticPodPath != "" {
		s.folder, s.listings[podspec.SourceFile] = newFolder(options), listing{err: errNotAsked}
	}
	if options.StaticPodURL != "" {
		var err error
		if s.endpoint, err = newEndpoint(options); err != nil {
			return nil, err
		}
		s.listings[podspec.SourceHTTP] = listing{err: errNotAsked}
	}
	return s, nil
}

// Run delivers the whole set of pods of "file" and of "http", once it is known and on each change. A source that
// cannot be read stands at its last good set or, without one, is not delivered. The pods are the receiver's.
func (s *Static) Run(ctx context.Context, deliver func(source string, pods []*v1.Pod)) {
	var followers sync.WaitGroup
	defer followers.Wait()
	files, answers := make(chan listing), make(chan listing)
	followers.Go(func() { s.checkpoint.keep(ctx) })
	if s.foundSandboxes = s.previous.await(ctx); ctx.Err() != nil {
		return
	}
	if s.folder != nil {
		followers.Go(func() { s.folder.follow(ctx, files) })
		s.receive(ctx, files, nil) // what was stored is no reason to act while the files are a moment away
	}
	if s.endpoint != nil {
		followers.Go(func() { s.endpoint.follow(ctx, answers) })
	}
	for ctx.Err() == nil {
		if s.update(ctx); ctx.Err() != nil {
			return // an adoption may have been cut short
		}
		s.checkpoint.save()
		s.withdrawRemade(deliver)
		s.deliverChanges(deliver)
		s.receive(ctx, files, answers)
	}
}

func (s *Static) receive(ctx context.Context, files, answers <-chan listing) {
	select {
	case s.listings[podspec.SourceFile] = <-files:
	case s.listings[podspec.SourceHTTP] = <-answers:
	case <-ctx.Done():
	}
}

// update brings the memory in line with the listings.
func (s *Static) update(ctx context.Context) {
	choice := choose(s.listings, memory{s.checkpoint.pods, s.checkpoint.backups, s.foundSandboxes.sandboxes})
	ctx, cancel := context.WithTimeout(ctx, mirrorPatience)
	defer cancel()
	records := map[string]*record{}
	spoilt := map[string]bool{}
	for name, pick := range choice.picks {
		stored, sandbox := s.checkpoint.pods[name], s.foundSandboxes.sandboxes[name]
		next := s.identify(ctx, pick, stored)
		if err := spoilsUnrecordedPod(next, stored, sandbox); err != nil {
			choice.refuse(next.Origin, err, name)
			s.foundSandboxes.sandboxes[name], spoilt[name] = sandbox, true
		} else {
			records[name] = next
		}
	}
	s.shelved = map[string]*record{}
	for name, r := range s.checkpoint.pods {
		if records[name] == nil && s.isShelved(name, r) {
			records[name], s.shelved[name] = r, r
		}
	}
	s.foundSandboxes.narrowSuspects(s.listings, s.checkpoint.strays)
	s.publish(choice.refusals, s.spare(spoilt))
	s.checkpoint.pods, s.checkpoint.backups = records, choice.backups
	s.checkpoint.strays = s.findStrays()
}

func (s *Static) publish(refusals []Refusal, spared map[types.UID]bool) {
	before := map[string]time.Time{}
	for _, refusal := range s.Refused() {
		before[refusal.Message] = refusal.Since
	}
	for i := range refusals {
		refusal := &refusals[i]
		if refusal.Since = before[refusal.Message]; refusal.Since.IsZero() {
			refusal.Since = time.Now()
			switch {
			case !s.checkpoint.isOpen(): // a preview reports in its own way
			case refusal.Scope == OfField:
				slog.Warn("A field of a static pod manifest is ignored", "why", refusal.Message)
			default:
				slog.Warn("A static pod manifest is not in effect", "why", refusal.Message, "stillRunning", refusal.Pods)
			}
		}
	}
	s.published.Store(&published{refusals, spared})
}

func (s *Static) recordsOf(source string) (records []*record) {
	for _, name := range slices.Sorted(maps.Keys(s.checkpoint.pods)) {
		if r := s.checkpoint.pods[name]; r.Source == source && s.shelved[name] == nil {
			records = append(records, r)
		}
	}
	return records
}

// withdrawRemade restarts the pods of a manifest that was deleted and written again, which is how scripts ask for that,
// however quick they are. An editor that saves by renaming deletes nothing, and a file that came back broken stops nothing.
func (s *Static) withdrawRemade(deliver func(string, []*v1.Pod)) {
	l, last := s.listings[podspec.SourceFile], s.delivered[podspec.SourceFile]
	if len(l.deleted) == 0 {
		return
	}
	current := s.recordsOf(podspec.SourceFile)
	kept := slices.DeleteFunc(slices.Clone(last), func(r *record) bool {
		isBack := slices.ContainsFunc(l.files, func(f *file) bool { return f.origin == r.Origin })
		remade := isBack && slices.Contains(l.deleted, r.Origin)
		unchanged := slices.ContainsFunc(current, r.samePod)
		refused := slices.ContainsFunc(s.Refused(), func(refusal Refusal) bool { return refusal.Origin == r.Origin && refusal.Scope != OfField })
		return remade && unchanged && !refused
	})
	l.deleted = nil
	if s.listings[podspec.SourceFile] = l; len(kept) < len(last) {
		s.delivered[podspec.SourceFile] = kept
		deliver(podspec.SourceFile, podsOf(kept))
	}
}

func (s *Static) deliverChanges(deliver func(string, []*v1.Pod)) {
	for _, source := range sources {
		records := s.recordsOf(source)
		last, deliveredBefore := s.delivered[source]
		if deliveredBefore && slices.EqualFunc(last, records, (*record).samePod) {
			continue
		}
		if s.listings[source].err != nil && len(records) == 0 && !deliveredBefore {
			continue
		}
		s.delivered[source] = records
		deliver(source, podsOf(records))
	}
}

// Refused lists the manifests that are not in effect. The result must not be changed.
func (s *Static) Refused() []Refusal { return s.published.Load().refusals }

// SetRefused is for a node whose manifests are read by others, and that therefore does not call Run.
func (s *Static) SetRefused(refusals ...Refusal) { s.published.Store(&published{refusals: refusals}) }

// Spared reports whether a pod in the runtime must be left alone although no source delivers it: a manifest that
// is refused, or that this agent was not told to read, may be its own.
func (s *Static) Spared(uid types.UID) bool { return s.published.Load().spared[uid] }

// Preview reads the sources once and changes nothing. A pod that would be adopted has its sandbox's UID.
func Preview(ctx context.Context, options Options, previous Previous) ([]*v1.Pod, []Refusal, error) {
	s, err := configure(options, previous)
	if err != nil {
		return nil, nil, err
	}
	if s.foundSandboxes, err = previous.list(ctx); err != nil {
		return nil, nil, err
	}
	if s.folder != nil {
		s.listings[podspec.SourceFile] = s.folder.list()
	}
	if s.endpoint != nil {
		s.listings[podspec.SourceHTTP] = s.endpoint.fetch(ctx)
	}
	s.update(ctx)
	return podsOf(slices.Concat(s.recordsOf(podspec.SourceFile), s.recordsOf(podspec.SourceHTTP))), s.Refused(), nil
}

// ReadFile returns a file's pods as an agent on the node would run them. It also fails for a field that
// admission would refuse on any node and, like kubectl, for one that is unknown or repeated.
func ReadFile(path, nodeName string) ([]*v1.Pod, error) {
	file := readFile(path, nodeName)
	if file.err != nil {
		return nil, file.err
	}
	if warnings := file.warnings(); len(warnings) > 0 {
		return nil, errors.New(warnings[0])
	}
	var records []*record
	for _, defined := range file.pods {
		if err := refusedField(path, defined.pod); err != nil {
			return nil, err
		}
		records = append(records, newRecord(pick{podspec.SourceFile, file, defined}))
	}
	return podsOf(records), nil
}

func refusedField(origin string, pod *v1.Pod) error {
	if path, why := admit.RefusedField(&pod.Spec); path != "" {
		return fmt.Errorf("%s: %s is not supported: %s", origin, path, why)
	}
	return nil
}

var errNotAsked = errors.New("not read yet")
