package pki

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"cleat/internal/base/retry"
	"cleat/internal/base/sched"
	"cleat/internal/kube"
	"cleat/internal/pod/podspec"
)

const (
	firstRetry, lastRetry = 100 * time.Millisecond, 2 * time.Minute
	// quietFailures are not reported: the server's caches learn of a pod a moment after the node does.
	quietFailures = 4
	// refusalRetry is the wait after a signer said no, which asking again at once would not change.
	refusalRetry = 10 * time.Minute
	// renewalSpread keeps pods that started together from renewing together.
	renewalSpread = time.Minute
	// overdue is how late a renewal has to be for the metrics to say so.
	overdue = 10 * time.Minute
)

// Certificates keeps a key and a current certificate for each podCertificate source. Keys exist only in memory
// and in the pod's tmpfs, so a restarted agent asks for new ones.
type Certificates struct {
	client   *kube.Client
	nodeName string
	recorder podspec.Recorder
	changed  func(types.UID)

	mu   sync.Mutex
	pods map[types.UID]map[sourceKey]*renewal
}

type sourceKey struct {
	volume string
	index  int
}

type renewal struct {
	signer   string
	stop     context.CancelFunc
	answered chan struct{} // closed once there is a credential or a failure

	// Guarded by Certificates.mu.
	current *credential
	failure error
}

// NewCertificates does no I/O. It calls changed when a pod has a new certificate.
func NewCertificates(client *kube.Client, nodeName string, recorder podspec.Recorder, changed func(types.UID)) *Certificates {
	return &Certificates{
		client: client, nodeName: nodeName, recorder: recorder, changed: changed,
		pods: map[types.UID]map[sourceKey]*renewal{},
	}
}

// Credential returns the source's latest key and chain, and has them renewed until Release.
func (c *Certificates) Credential(ctx context.Context, pod *v1.Pod, volume string, index int, source *v1.PodCertificateProjection) (key, chain []byte, err error) {
	r := c.use(pod, sourceKey{volume, index}, source)
	await(ctx, r.answered)
	c.mu.Lock()
	defer c.mu.Unlock()
	if r.current == nil {
		return nil, nil, r.failure
	}
	return r.current.key, r.current.chain, nil
}

// Release forgets the pod's keys.
func (c *Certificates) Release(uid types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range c.pods[uid] {
		r.stop()
	}
	delete(c.pods, uid)
}

// States counts the sources by their signer and their state.
func (c *Certificates) States() map[[2]string]int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	counts := map[[2]string]int64{}
	for _, renewals := range c.pods {
		for _, r := range renewals {
			counts[[2]string{r.signer, r.state(time.Now())}]++
		}
	}
	return counts
}

func (r *renewal) state(now time.Time) string {
	switch no, refused := errors.AsType[*refusal](r.failure); {
	case refused:
		return strings.ToLower(no.Type)
	case r.current == nil:
		return "not_yet_issued"
	case now.After(r.current.expires):
		return "expired"
	case now.After(r.current.renewAt.Add(overdue)):
		return "overdue_for_refresh"
	}
	return "fresh"
}

// Close forgets all keys.
func (c *Certificates) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, renewals := range c.pods {
		for _, r := range renewals {
			r.stop()
		}
	}
	clear(c.pods)
}

func (c *Certificates) use(pod *v1.Pod, key sourceKey, source *v1.PodCertificateProjection) *renewal {
	defer sched.Unrecoverable()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pods[pod.UID] == nil {
		c.pods[pod.UID] = map[sourceKey]*renewal{}
	}
	r := c.pods[pod.UID][key]
	if r == nil {
		ctx, stop := context.WithCancel(context.Background())
		r = &renewal{signer: source.SignerName, stop: stop, answered: make(chan struct{}), failure: errors.New("it has not issued one yet")}
		c.pods[pod.UID][key] = r
		go c.renew(ctx, r, pod, source)
	}
	return r
}

func (c *Certificates) renew(ctx context.Context, r *renewal, pod *v1.Pod, source *v1.PodCertificateProjection) {
	answer := sync.OnceFunc(func() { close(r.answered) })
	failures, issued := 0, false
	for wait := time.Duration(0); sched.Sleep(ctx, wait); {
		var fresh *credential
		err := sched.Isolate(slog.With("pod", podspec.FullName(pod)), func() (err error) {
			fresh, err = c.request(ctx, pod, source)
			return err
		})
		if ctx.Err() != nil {
			return
		}
		c.mu.Lock()
		if r.failure = err; err == nil {
			r.current = fresh
		}
		c.mu.Unlock()
		if err == nil {
			failures, issued = 0, true
			wait = max(time.Until(fresh.renewAt), 0) + sched.Jitter(renewalSpread)
			answer()
			c.changed(pod.UID)
			continue
		}
		failures++
		wait = sched.Jitter(retry.Delay(failures, firstRetry, lastRetry))
		if errors.As(err, new(*refusal)) {
			wait = sched.Jitter(refusalRetry)
		} else if failures <= quietFailures {
			continue
		}
		answer()
		if issued { // before that, the failure is the mount's
			c.recorder.Pod(pod, "", v1.EventTypeWarning, "CertificateRenewalFailed",
				fmt.Sprintf("Cannot renew the certificate from signer %q: %v", source.SignerName, err))
		}
	}
}
