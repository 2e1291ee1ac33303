package services

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"cleat/internal/services/routing"
)

const (
	// ownMark is on the agent's own connections. Service proxies and network plugins use none of its bits.
	ownMark = 0x63
	// The first rule to translate a connection wins, so these come before those of any service proxy.
	beforeProxy, beforeMasquerade = -120, 80
	// batchRoom has space for the largest table, which is sent in one piece.
	batchRoom = 16 << 20
	// translatedBit is conntrack's status for a connection whose destination was changed.
	translatedBit = 1 << 5
)

var table = &nftables.Table{Family: nftables.TableFamilyINet, Name: "cleat"}

// redirect sends the queries for one address of the cluster's DNS to the node's own server.
type redirect struct {
	from               netip.Addr
	datagrams, streams netip.AddrPort
}

func connect() (*nftables.Conn, error) {
	return nftables.New(nftables.WithSockOptions(func(conn *netlink.Conn) error {
		return errors.Join(conn.SetReadBuffer(batchRoom), conn.SetWriteBuffer(batchRoom))
	}))
}

// HasTable reports whether an agent has left its rules in the kernel.
func HasTable() bool {
	conn, err := connect()
	if err == nil {
		_, err = conn.ListTableOfFamily(table.Name, table.Family)
	}
	return err == nil
}

// RemoveTable takes all of the node's own rules out of the kernel, if it has any.
func RemoveTable() error { return replaceTable(func(*nftables.Conn) error { return nil }) }

// replaceTable is one transaction, so no packet meets half of the rules.
func replaceTable(fill func(*nftables.Conn) error) error {
	conn, err := connect()
	if err == nil {
		conn.DelTable(conn.AddTable(table)) // only what exists can be deleted
		err = fill(conn)
	}
	if err == nil {
		err = conn.Flush()
	}
	if err != nil {
		return fmt.Errorf("nftables table inet %s: %w", table.Name, err)
	}
	return nil
}

func writeTable(routed routing.Table, redirects []redirect) error {
	return replaceTable(func(conn *nftables.Conn) error {
		conn.AddTable(table)
		// The rules count only while this set has its elements. Left by a rollback, they would override the cluster's for good.
		lease := &nftables.Set{Table: table, Name: "lease", KeyType: nftables.TypeNFProto, HasTimeout: true}
		if err := conn.AddSet(lease, []nftables.SetElement{
			{Key: []byte{unix.NFPROTO_IPV4}, Timeout: Lease}, {Key: []byte{unix.NFPROTO_IPV6}, Timeout: Lease},
		}); err != nil {
			return err
		}
		leased := rule{&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, &expr.Lookup{SourceRegister: 1, SetName: lease.Name, SetID: lease.ID}}
		chain := func(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority *nftables.ChainPriority) func(...rule) {
			made := conn.AddChain(&nftables.Chain{Table: table, Name: name, Type: kind, Hooknum: hook, Priority: priority})
			return func(parts ...rule) {
				conn.AddRule(&nftables.Rule{Table: table, Chain: made, Exprs: slices.Concat(parts...)})
			}
		}
		services, unrouted := chain("services", "", nil, nil), chain("unrouted", "", nil, nil)
		toServices := rule{&expr.Verdict{Kind: expr.VerdictJump, Chain: "services"}}
		toUnrouted := rule{&expr.Verdict{Kind: expr.VerdictJump, Chain: "unrouted"}}
		notOwn := rule{&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, &expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: native(ownMark)}}
		chain("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityRef(beforeProxy))(leased, toServices)
		chain("output", nftables.ChainTypeNAT, nftables.ChainHookOutput, nftables.ChainPriorityRef(beforeProxy))(leased, notOwn, toServices)
		chain("forward", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)(leased, toUnrouted)
		chain("sent", nftables.ChainTypeFilter, nftables.ChainHookOutput, nftables.ChainPriorityFilter)(leased, notOwn, toUnrouted)
		hairpin := chain("postrouting", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityRef(beforeMasquerade))
		guard := chain("input", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter)

		for _, r := range redirects {
			for protocol, server := range map[v1.Protocol]netip.AddrPort{v1.ProtocolUDP: r.datagrams, v1.ProtocolTCP: r.streams} {
				services(goesTo(netip.AddrPortFrom(r.from, dnsPort), protocol), translate(server))
				// The server is for those who ask the cluster's DNS, not for whoever finds its port.
				guard(leased, goesTo(server, protocol), translated(false), rule{&expr.Verdict{Kind: expr.VerdictDrop}})
			}
		}
		for _, address := range routed.Addresses { // a translation, by whoever, has changed the destination by now
			unrouted(hasAddress(address, false), speaks(v1.ProtocolTCP), rule{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
			unrouted(hasAddress(address, false), rule{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}})
		}
		pods := map[netip.Addr]bool{}
		for _, route := range routed.Routes {
			for i, to := range route.To {
				services(goesTo(route.From, route.Protocol), oneIn(len(route.To)-i), translate(to))
				pods[to.Addr()] = true
			}
		}
		for pod := range pods { // one that reaches itself would otherwise answer past the translation
			hairpin(leased, hasAddress(pod, true), hasAddress(pod, false), translated(true), rule{&expr.Masq{}})
		}
		return nil
	})
}

// rule is a part of one. Each loads what it needs, and ends the rule unless it matches.
type rule = []expr.Any

func native(value uint32) []byte { return binary.NativeEndian.AppendUint32(nil, value) }

func equals(data ...byte) *expr.Cmp { return &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: data} }

func family(address netip.Addr) byte {
	if address.Is4() {
		return unix.NFPROTO_IPV4
	}
	return unix.NFPROTO_IPV6
}

func hasAddress(address netip.Addr, asSource bool) rule {
	offset, length := uint32(8), uint32(address.BitLen()/8)
	if address.Is4() {
		offset = 12
	}
	if !asSource {
		offset += length
	}
	return rule{
		&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, equals(family(address)),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: length}, equals(address.AsSlice()...),
	}
}

var protocolNumbers = map[v1.Protocol]byte{v1.ProtocolTCP: unix.IPPROTO_TCP, v1.ProtocolUDP: unix.IPPROTO_UDP, v1.ProtocolSCTP: unix.IPPROTO_SCTP}

func portOf(address netip.AddrPort) []byte { return binary.BigEndian.AppendUint16(nil, address.Port()) }

func speaks(protocol v1.Protocol) rule {
	return rule{&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, equals(protocolNumbers[protocol])}
}

func goesTo(address netip.AddrPort, protocol v1.Protocol) rule {
	return slices.Concat(hasAddress(address.Addr(), false), speaks(protocol),
		rule{&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}, equals(portOf(address)...)})
}

func oneIn(n int) rule {
	if n == 1 {
		return nil
	}
	return rule{&expr.Numgen{Register: 1, Modulus: uint32(n), Type: unix.NFT_NG_RANDOM}, equals(native(0)...)}
}

func translate(to netip.AddrPort) rule {
	return rule{
		&expr.Immediate{Register: 1, Data: to.Addr().AsSlice()}, &expr.Immediate{Register: 2, Data: portOf(to)},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(family(to.Addr())), RegAddrMin: 1, RegProtoMin: 2},
	}
}

func translated(was bool) rule {
	compare := equals(native(0)...)
	if was {
		compare.Op = expr.CmpOpNeq
	}
	return rule{
		&expr.Ct{Register: 1, Key: expr.CtKeySTATUS},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: native(translatedBit), Xor: native(0)}, compare,
	}
}
