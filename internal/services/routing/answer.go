package routing

import (
	"strings"

	"golang.org/x/net/dns/dnsmessage"
)

const (
	// timeToLive is short, so that no cache keeps an answer long after the cluster's own DNS is back.
	timeToLive = 5
	// plainLimit is the longest datagram that every resolver takes.
	plainLimit = 512
)

// Query is a DNS request.
type Query struct {
	header   dnsmessage.Header
	question dnsmessage.Question
}

// ParseQuery refuses all but a plain question. What it refuses gets no answer.
func ParseQuery(message []byte) (q Query, ok bool) {
	var parser dnsmessage.Parser
	var err error
	if q.header, err = parser.Start(message); err == nil {
		q.question, err = parser.Question()
	}
	return q, err == nil && !q.header.Response && q.header.OpCode == 0
}

// Question asks for the addresses of a name that ends in a dot.
func Question(id uint16, name string) ([]byte, error) {
	parsed, err := dnsmessage.NewName(name)
	if err != nil {
		return nil, err
	}
	return (&dnsmessage.Message{
		Header:    dnsmessage.Header{ID: id, RecursionDesired: true},
		Questions: []dnsmessage.Question{{Name: parsed, Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}},
	}).Pack()
}

// Outcome is what a reply says of its question.
type Outcome uint8

// The outcomes.
const (
	Unanswered Outcome = iota // the server has failed or refused, or that is no reply
	NoSuchName
	NameExists
)

// Outcome reads another server's reply to the query.
func (q Query) Outcome(reply []byte) Outcome {
	switch header, err := new(dnsmessage.Parser).Start(reply); {
	case err != nil || !header.Response || header.ID != q.header.ID:
	case header.RCode == dnsmessage.RCodeSuccess:
		return NameExists
	case header.RCode == dnsmessage.RCodeNameError:
		return NoSuchName
	}
	return Unanswered
}

func (q Query) name() string { return strings.ToLower(q.question.Name.String()) }

// Source is who may answer a query.
type Source uint8

// The sources.
const (
	OwnTable Source = iota
	ClusterDNS
	NodeResolvers
)

// Sources lists whom to ask, in order. The table comes last, and always has an answer.
func (t Table) Sources(q Query, clusterDNSWorks bool) (sources []Source) {
	known := t.Names[q.name()]
	if clusterDNSWorks && (known == nil || known.Partial) {
		sources = append(sources, ClusterDNS)
	}
	if !t.covers(q) {
		sources = append(sources, NodeResolvers)
	}
	return append(sources, OwnTable)
}

func (t Table) covers(q Query) bool { return strings.HasSuffix("."+q.name(), "."+t.Domain) }

// Answer is the table's own reply. A name of the cluster's that it lacks does not exist, so that a search goes on to the
// next domain. A datagram that would be too long only says to ask again over a stream.
func (t Table) Answer(q Query, stream bool) ([]byte, error) {
	reply := dnsmessage.Message{Questions: []dnsmessage.Question{q.question}, Header: dnsmessage.Header{
		ID: q.header.ID, Response: true, Authoritative: t.covers(q), RecursionDesired: q.header.RecursionDesired, RecursionAvailable: true,
	}}
	switch known := t.Names[q.name()]; {
	case !t.covers(q):
		reply.RCode = dnsmessage.RCodeServerFailure
	case known == nil:
		reply.RCode = dnsmessage.RCodeNameError
	default:
		for _, body := range known.records(q.question.Type) {
			header := dnsmessage.ResourceHeader{Name: q.question.Name, Class: dnsmessage.ClassINET, TTL: timeToLive}
			reply.Answers = append(reply.Answers, dnsmessage.Resource{Header: header, Body: body})
		}
	}
	packed, err := reply.Pack()
	if len(packed) > plainLimit && !stream {
		reply.Truncated, reply.Answers = true, nil
		return reply.Pack()
	}
	return packed, err
}

func (n *Name) records(kind dnsmessage.Type) (records []dnsmessage.ResourceBody) {
	for _, address := range n.Addresses {
		if kind == dnsmessage.TypeA && address.Is4() {
			records = append(records, &dnsmessage.AResource{A: address.As4()})
		} else if kind == dnsmessage.TypeAAAA && address.Is6() {
			records = append(records, &dnsmessage.AAAAResource{AAAA: address.As16()})
		}
	}
	for _, target := range n.Targets {
		if host, err := dnsmessage.NewName(target.Host); kind == dnsmessage.TypeSRV && err == nil {
			records = append(records, &dnsmessage.SRVResource{Weight: 1, Port: target.Port, Target: host})
		}
	}
	return records
}
