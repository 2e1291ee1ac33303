package podspec

// Complaint is the text of a failure, with what the pod's own processes wrote kept apart: that can be anything, a
// Secret included. The zero value means no failure.
type Complaint struct {
	Words  string // cleat's, or the runtime's
	Output string
}

// IsZero reports whether there is nothing to complain of.
func (c Complaint) IsZero() bool { return c == Complaint{} }

func (c Complaint) String() string {
	if c.Words == "" || c.Output == "" {
		return c.Words + c.Output
	}
	return c.Words + ": " + c.Output
}

// After puts more of cleat's words in front.
func (c Complaint) After(words string) Complaint {
	return Complaint{Words: Complaint{words, c.Words}.String(), Output: c.Output}
}

// Problem makes an error of the complaint.
func (c Complaint) Problem() *Problem { return &Problem{Message: c.String(), Quote: c} }

// Complaint is the problem's message.
func (p *Problem) Complaint() Complaint {
	if p.Quote.IsZero() {
		return Complaint{Words: p.Message}
	}
	return p.Quote
}
