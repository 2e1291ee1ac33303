package probe

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"cleat/internal/pod/podspec"
)

const (
	maxRedirects = 10
	maxHeaders   = 256 << 10
)

func newClient(protocols *http.Protocols) *http.Client {
	return &http.Client{
		Transport: &http.Transport{ // with no Proxy, whatever the environment says
			DialContext:            dial,
			TLSClientConfig:        unverifiedTLS(),
			Protocols:              protocols,
			ForceAttemptHTTP2:      true,
			DisableKeepAlives:      true,
			DisableCompression:     true,
			MaxResponseHeaderBytes: maxHeaders,
			ReadBufferSize:         1 << 10,
			WriteBufferSize:        1 << 10,
		},
		CheckRedirect: func(next *http.Request, via []*http.Request) error {
			if next.URL.Hostname() != via[0].URL.Hostname() {
				return http.ErrUseLastResponse
			}
			if len(via) >= maxRedirects {
				return fmt.Errorf("stopped after %d redirects", maxRedirects)
			}
			return nil
		},
	}
}

func newRequest(ctx context.Context, target podspec.Target, action *v1.HTTPGetAction, agent string) (*http.Request, error) {
	host, err := address(target, action.Host, action.Port)
	if err != nil {
		return nil, err
	}
	// The path may bring a query, but never a host or a user.
	location := url.URL{Scheme: cmp.Or(strings.ToLower(string(action.Scheme)), "http"), Host: host, Path: action.Path}
	if given, err := url.Parse(action.Path); err == nil && given.Opaque == "" {
		location.Path, location.RawPath = given.Path, given.RawPath
		location.RawQuery, location.ForceQuery = given.RawQuery, given.ForceQuery
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, location.String(), nil)
	if err != nil {
		return nil, err
	}
	header := request.Header
	for _, field := range action.HTTPHeaders {
		header.Add(field.Name, field.Value)
	}
	// An empty value leaves the header out.
	if header.Values("User-Agent") == nil {
		header.Set("User-Agent", agent)
	}
	if header.Values("Accept") == nil {
		header.Set("Accept", "*/*")
	} else if header.Get("Accept") == "" {
		header.Del("Accept")
	}
	request.Host = header.Get("Host")
	return request, nil
}

func (p *Prober) get(request *http.Request, action *v1.HTTPGetAction) (status int, body []byte, err error) {
	client := p.http
	if action.Protocol != nil && *action.Protocol == v1.HTTPProtocolHTTP2 && request.URL.Scheme == "http" {
		client = p.h2c
	}
	response, err := client.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusSwitchingProtocols {
		return response.StatusCode, nil, nil // Such a body is the bare connection, which has no deadline.
	}
	body, err = io.ReadAll(io.LimitReader(response.Body, maxOutput))
	return response.StatusCode, body, err
}

func (p *Prober) httpProbe(ctx context.Context, target podspec.Target, action *v1.HTTPGetAction) Result {
	request, err := newRequest(ctx, target, action, probeAgent)
	if err != nil {
		return said(Impossible, err.Error())
	}
	switch status, body, err := p.get(request, action); {
	case status == 0:
		return Result{Outcome: Failed, Complaint: complaintOf(request, err)}
	case err != nil: // whatever the status: upstream kills no container for a response that it could not read
		return Result{Outcome: Impossible, Complaint: complaintOf(request, err).After("reading the response")}
	case status < http.StatusOK || status >= http.StatusBadRequest:
		// The body stays out of the event: the host may be one that only the node can reach.
		return said(Failed, fmt.Sprintf("HTTP probe failed with statuscode: %d", status))
	case status >= http.StatusMultipleChoices:
		return Result{Outcome: Warned, Complaint: podspec.Complaint{Words: "Probe terminated redirects, Response body", Output: text(body)}}
	}
	return Result{Outcome: Passed}
}

// complaintOf takes an error for the pod's own words, unless it is of a kind that cannot quote a response.
func complaintOf(request *http.Request, err error) podspec.Complaint {
	whole := text([]byte(err.Error()))
	if failed, ok := errors.AsType[*url.Error](err); ok && failed.URL != request.URL.String() {
		return podspec.Complaint{Output: whole} // the pod chose where to redirect to
	}
	_, ofConnection := errors.AsType[*net.OpError](err)
	_, ofHandshake := errors.AsType[tls.RecordHeaderError](err)
	if ofConnection || ofHandshake || slices.ContainsFunc(quoteNothing, func(known error) bool { return errors.Is(err, known) }) {
		return podspec.Complaint{Words: whole}
	}
	return podspec.Complaint{Output: whole}
}

var quoteNothing = []error{context.DeadlineExceeded, io.EOF, io.ErrUnexpectedEOF, http.ErrSchemeMismatch}
