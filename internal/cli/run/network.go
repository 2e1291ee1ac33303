package run

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"os"
	"runtime"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Addresses in the node's own network.
const (
	proxyAddress = "127.0.0.1:61080" // above the ports that the kernel hands out
	podSubnet    = "10.88.0.0/16"
)

var (
	nodeIP        = netip.AddrFrom4([4]byte{192, 0, 2, 1})
	serviceSubnet = netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 96, 0, 0}), 16)
	clusterDNS    = netip.AddrFrom4([4]byte{10, 96, 0, 10}) // Services get the addresses after it
)

const ownNetwork = "/proc/thread-self/ns/net"

// network is a network namespace.
type network struct{ *os.File }

// inheritNetwork takes the machine's network from the parent process, and keeps it from all children.
func inheritNetwork() network {
	const firstExtraFile = 3
	unix.CloseOnExec(firstExtraFile)
	return network{os.NewFile(firstExtraFile, "the machine's network")}
}

// do calls the function in that network. The sockets and processes that it makes stay there.
func (n network) do(work func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // a thread that cannot come back ends with the goroutine
		own, err := os.Open(ownNetwork)
		if err == nil {
			defer own.Close()
			err = unix.Setns(int(n.Fd()), unix.CLONE_NEWNET)
		}
		if err == nil {
			if err = work(); unix.Setns(int(own.Fd()), unix.CLONE_NEWNET) == nil {
				runtime.UnlockOSThread()
			}
		}
		done <- err
	}()
	return <-done
}

// enterNewNetwork moves the calling thread to a new network namespace. The only way out of that is a proxy for
// containerd's pulls, which other threads serve from the machine's network until the context ends.
func enterNewNetwork(ctx context.Context) error {
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return err
	}
	if err := errors.Join(raiseLoopback(), routeServices()); err != nil {
		return err
	}
	listener, err := net.Listen("tcp4", proxyAddress)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: pullProxy{upstream: http.ProxyFromEnvironment}, ReadHeaderTimeout: time.Minute}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	go func() { _ = server.Serve(listener) }() // if it fails, so do pulls, and they say so
	return nil
}

// raiseLoopback brings lo up, with the node's address as an alias.
func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket) //nolint:errcheck // nothing was sent on it
	up, _ := unix.NewIfreq("lo")
	up.SetUint16(unix.IFF_UP)
	alias, _ := unix.NewIfreq("lo:node")
	return errors.Join(
		unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, up),
		alias.SetInet4Addr(nodeIP.AsSlice()),
		unix.IoctlIfreq(socket, unix.SIOCSIFADDR, alias),
		alias.SetInet4Addr(net.CIDRMask(32, 32)), // or its neighbours would be the node's too
		unix.IoctlIfreq(socket, unix.SIOCSIFNETMASK, alias),
	)
}

// routeServices is for pods on the node's own network. The kernel wants a route before any rule can translate an address.
func routeServices() error {
	const loopbackIndex = 1
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	header, headerErr := binary.Append(nil, binary.NativeEndian, unix.RtMsg{
		Family: unix.AF_INET, Dst_len: uint8(serviceSubnet.Bits()), Table: unix.RT_TABLE_MAIN, Protocol: unix.RTPROT_STATIC,
		Scope: unix.RT_SCOPE_LINK, Type: unix.RTN_UNICAST,
	})
	encoder := netlink.NewAttributeEncoder()
	encoder.Bytes(unix.RTA_DST, serviceSubnet.Addr().AsSlice())
	encoder.Bytes(unix.RTA_PREFSRC, nodeIP.AsSlice())
	encoder.Uint32(unix.RTA_OIF, loopbackIndex)
	attributes, err := encoder.Encode()
	if err = errors.Join(headerErr, err); err == nil {
		_, err = conn.Execute(netlink.Message{
			Header: netlink.Header{Type: unix.RTM_NEWROUTE, Flags: netlink.Request | netlink.Acknowledge | netlink.Create},
			Data:   append(header, attributes...),
		})
	}
	return err
}

// pullProxy is an HTTP proxy. TLS passes through it unopened.
type pullProxy struct {
	// upstream names the proxy, if any, that the machine itself has to use.
	upstream func(*http.Request) (*url.URL, error)
}

func (p pullProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodConnect {
		transport := &http.Transport{Proxy: p.upstream, DisableKeepAlives: true, DisableCompression: true}
		(&httputil.ReverseProxy{Rewrite: func(*httputil.ProxyRequest) {}, Transport: transport}).ServeHTTP(w, r)
		return
	}
	client, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer client.Close()
	far, err := p.tunnel(r, client)
	if err != nil {
		// Go's client shows the status line of a refused tunnel, and not its body.
		_ = (&http.Response{ProtoMajor: 1, ProtoMinor: 1, StatusCode: http.StatusBadGateway, Status: err.Error()}).Write(client)
		return
	}
	go func() {
		_, _ = io.Copy(far, client)
		_ = far.Close()
	}()
	_, _ = io.Copy(client, far)
}

// tunnel connects to the requested host and tells the client so, or has the machine's proxy do both.
func (p pullProxy) tunnel(r *http.Request, client io.Writer) (net.Conn, error) {
	upstream, err := p.upstream(&http.Request{URL: &url.URL{Scheme: "https", Host: r.Host}})
	if err != nil {
		return nil, err
	}
	address := r.Host
	if upstream != nil {
		if upstream.Scheme != "http" || upstream.Port() == "" {
			return nil, errors.New("HTTPS_PROXY must have the form http://[user:password@]host:port")
		}
		address = upstream.Host
	}
	far, err := (&net.Dialer{Timeout: 30 * time.Second}).DialContext(r.Context(), "tcp", address)
	if err != nil {
		return nil, err
	}
	// A failed write shows as a closed tunnel.
	if upstream == nil {
		_, _ = io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
		return far, nil
	}
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: r.Host}, Host: r.Host, Header: http.Header{}}
	if user := upstream.User; user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	_ = request.Write(far)
	return far, nil
}
