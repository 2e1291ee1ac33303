package explain

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
)

// NodeFacts is what the agent's parts know of the node.
type NodeFacts struct {
	Name          string             `json:"name"`
	Unschedulable bool               `json:"unschedulable,omitempty"`
	Conditions    []v1.NodeCondition `json:"conditions"`
	Requested     v1.ResourceList    `json:"requested"`
	Allocatable   v1.ResourceList    `json:"allocatable"`
	Thresholds    []Threshold        `json:"thresholds,omitempty"`
	API           *API               `json:"api,omitempty"` // nil without a kubeconfig
	Certificates  []Certificate      `json:"certificates,omitempty"`
	Refusals      []Refusal          `json:"refusedManifests,omitempty"`
	// Starting means that the agent does not know its pods yet.
	Starting bool `json:"starting,omitempty"`
}

// Threshold is one eviction threshold, and where its signal stands.
type Threshold struct {
	Signal string `json:"signal"`
	Hard   bool   `json:"hard"`
	Bytes  bool   `json:"bytes"` // otherwise the numbers count inodes or processes
	// Condition is the pressure that the signal raises.
	Condition v1.NodeConditionType `json:"-"`
	// Known is false if the signal could not be read.
	Known     bool      `json:"known"`
	Available int64     `json:"available"`
	Limit     int64     `json:"limit"`
	CrossedAt time.Time `json:"crossedAt,omitzero"`
	// Victims lists who would be evicted first. Ranked is false if that was not worked out.
	Victims []Victim `json:"victims,omitempty"`
	Ranked  bool     `json:"ranked"`
}

// Victim is a pod that could be evicted.
type Victim struct {
	Pod      string `json:"pod"`
	Priority int32  `json:"priority"`
	Use      int64  `json:"use"`
	Request  int64  `json:"request"`
}

// API is the connection to the API server.
type API struct {
	Server     string    `json:"server"`
	Reachable  bool      `json:"reachable"`
	Since      time.Time `json:"since"`
	Failure    string    `json:"failure,omitempty"`
	Registered bool      `json:"registered"`
	Watches    int       `json:"watches"`
}

// Certificate is one of the node's own.
type Certificate struct {
	Use       string    `json:"use"` // client or serving
	NotBefore time.Time `json:"notBefore,omitzero"`
	NotAfter  time.Time `json:"notAfter,omitzero"`
	// Problem is set if there is no usable one, and says what to do.
	Problem string `json:"problem,omitempty"`
}

// NodeReport is the explanation of the node.
type NodeReport struct {
	NodeFacts
	At      time.Time `json:"at"`
	Healthy bool      `json:"healthy"`
	// Findings is never empty. The first is the answer.
	Findings  []Finding `json:"findings"`
	Pods      int       `json:"pods"`
	Unsettled []Row     `json:"unsettledPods,omitempty"`
	// Secondhand says why the answer is not the node's own, if it is not.
	Secondhand string `json:"secondhand,omitempty"`
}

// OfNode explains the node. Its findings put causes before what follows from them.
func OfNode(facts NodeFacts, pods []Row, now time.Time) NodeReport {
	node := NodeReport{NodeFacts: facts, At: now, Pods: len(pods)}
	node.Unsettled = slices.DeleteFunc(slices.Clone(pods), func(row Row) bool { return row.Why == "" })
	nodes, owners := node.aboutSharedCauses()
	node.Findings = slices.Concat(node.aboutConditions(), node.aboutCertificates(), node.aboutAPI(), nodes)
	for _, refusal := range facts.Refusals {
		node.Findings = append(node.Findings, refusal.finding())
	}
	if facts.Starting {
		node.Findings = append(node.Findings, Finding{
			Summary: "cleat is still starting", Cause: "It does not know its pods until the container runtime has answered.",
		})
	}
	switch node.Healthy = len(node.Findings) == 0; {
	case node.Healthy && len(owners) > 0:
		owners[0].Summary = "it is Ready, but " + owners[0].Summary
	case node.Healthy:
		node.Findings = []Finding{{
			Summary: "it is Ready, and under no pressure",
			Cause:   fmt.Sprintf("Pods: %d, of which %d not settled.", node.Pods, len(node.Unsettled)),
		}}
	}
	node.Findings = append(node.Findings, owners...)
	return node
}

// IsPressure reports whether the condition is one of those that eviction raises.
func IsPressure(kind v1.NodeConditionType) bool {
	return kind == v1.NodeMemoryPressure || kind == v1.NodeDiskPressure || kind == v1.NodePIDPressure
}

func (n *NodeReport) aboutConditions() (found []Finding) {
	for _, condition := range n.Conditions {
		finding := Finding{Cause: condition.Message, Since: condition.LastTransitionTime.Time}
		switch {
		case condition.Type == v1.NodeReady && condition.Status != v1.ConditionTrue:
			finding.Summary, finding.Advice = "it is not Ready", "Check the runtime (systemctl status containerd) and the network add-on."
			found = slices.Insert(found, 0, finding)
		case IsPressure(condition.Type) && condition.Status == v1.ConditionTrue:
			finding.Summary = "it is under " + string(condition.Type)
			finding.Cause, finding.Next = "No threshold is crossed any more.", "cleat clears the condition after evictionPressureTransitionPeriod"
			if i := slices.IndexFunc(n.Thresholds, func(t Threshold) bool { return !t.CrossedAt.IsZero() && t.Condition == condition.Type }); i >= 0 {
				t := n.Thresholds[i]
				finding.Cause = fmt.Sprintf("%s is %s, against a threshold of %s.", t.Signal, t.amount(t.Available), t.amount(t.Limit))
				finding.Next = "cleat frees what it can, and then evicts pods until there is enough"
				if len(t.Victims) > 0 {
					finding.Next += ", beginning with " + t.Victims[0].Pod
				}
			}
			found = append(found, finding)
		}
	}
	return found
}

func (n *NodeReport) aboutCertificates() (found []Finding) {
	for _, c := range n.Certificates {
		// Renewal is due by nine tenths of a certificate's life.
		switch left := c.NotAfter.Sub(n.At); {
		case c.Problem != "":
			found = append(found, Finding{Summary: "it has no usable " + c.Use + " certificate", Cause: c.Problem})
		case left < c.NotAfter.Sub(c.NotBefore)/10:
			found = append(found, Finding{
				Summary: "its " + c.Use + " certificate " + c.expiry(n.At), Cause: "It should have been renewed by now.",
				Advice: "If cleat rotates it, look for a request to approve with kubectl get csr. If not, replace it.",
			})
		}
	}
	return found
}

func (c Certificate) expiry(now time.Time) string {
	if c.NotAfter.Before(now) {
		return "expired " + age(now.Sub(c.NotAfter)) + " ago"
	}
	return "expires in " + age(c.NotAfter.Sub(now))
}

func (n *NodeReport) aboutAPI() []Finding {
	switch api := n.API; {
	case api != nil && !api.Reachable:
		return []Finding{{
			Summary: "it cannot reach the API server at " + api.Server, Cause: api.Failure, Since: api.Since,
			Next: "cleat keeps its pods running, and catches up when the server answers",
		}}
	case api != nil && !api.Registered:
		return []Finding{{
			Summary: "it is not registered", Cause: "The API server answers, but has not accepted or shown this Node.",
			Advice: "The agent's log has the server's reason: journalctl -u kubelet",
		}}
	}
	return nil
}
