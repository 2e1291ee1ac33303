package sched

import "sync"

// Mailbox carries messages to a state machine. A message is a function that runs inside the machine's next step,
// so it may touch the machine's state.
type Mailbox struct {
	wake func()

	mu       sync.Mutex
	messages []func()
}

// NewMailbox starts to drive a machine. Its step must call Deliver.
func NewMailbox(scheduler Scheduler, step Step) *Mailbox {
	return &Mailbox{wake: scheduler.Drive(step)}
}

// Send never blocks.
func (m *Mailbox) Send(message func()) {
	m.mu.Lock()
	m.messages = append(m.messages, message)
	m.mu.Unlock()
	m.wake()
}

// Wake has the machine take a step.
func (m *Mailbox) Wake() { m.wake() }

// Deliver runs the waiting messages in order. If one panics, the others stay for the next call.
func (m *Mailbox) Deliver() {
	for message := m.next(); message != nil; message = m.next() {
		message()
	}
}

func (m *Mailbox) next() func() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.messages) == 0 {
		m.messages = nil
		return nil
	}
	message := m.messages[0]
	m.messages[0], m.messages = nil, m.messages[1:]
	return message
}
