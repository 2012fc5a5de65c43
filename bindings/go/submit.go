package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"runtime"
	"slices"
)

// Run carries out a call, and blocks until it has completed. A collective with bad arguments still
// takes its place in the order, so the other ranks get an error too.
func (c *Comm) Run(ctx context.Context, call Call) error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.gate.leave()
	if err := c.admit(ctx); err != nil {
		return err
	}
	blocks, err := call.check(c.rank, c.size)
	if err != nil {
		return c.reject(err, call)
	}
	if call.rare != nil {
		var held holdings
		return held.release(block(ctx, &c.gate, func() C.ddp_status {
			return held.submit(c, &call, blocks, nil, nil)
		}))
	}
	// The usual call crosses into C once, and allocates nothing. cgo pins its arguments meanwhile.
	t := takeTicket(ctx, &c.gate)
	runtime.LockOSThread()
	err = errorOf(C.bridge_submit(call.numbers, C.uintptr_t(t.handle), c.handle, call.in, call.out,
		nil, nil, nil, nil, nil))
	runtime.UnlockOSThread()
	return t.giveBack(err)
}

// Start submits a call and returns. Leave its slices alone until the work has completed.
func (c *Comm) Start(call Call) (*Work, error) {
	if err := c.enter(); err != nil {
		return nil, err
	}
	defer c.gate.leave()
	blocks, err := call.check(c.rank, c.size)
	if err != nil {
		return nil, c.reject(err, call)
	}
	w := newWork()
	return w.follow(block(context.Background(), &c.gate, func() C.ddp_status {
		return w.held.submit(c, &call, blocks, nil, w.handle)
	}))
}

// RunGroup carries out calls as one piece of work. Its sends and receives all start at once, so
// their order cannot deadlock, and its small collectives travel together.
func (c *Comm) RunGroup(ctx context.Context, calls ...Call) error {
	var held holdings
	return held.release(c.submitGroup(ctx, calls, &held, nil))
}

// StartGroup is to RunGroup what Start is to Run.
func (c *Comm) StartGroup(calls ...Call) (*Work, error) {
	w := newWork()
	return w.follow(c.submitGroup(context.Background(), calls, &w.held, w.handle))
}

func (c *Comm) submitGroup(ctx context.Context, calls []Call, held *holdings,
	work **C.ddp_work) error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.gate.leave()
	if err := c.admit(ctx); err != nil {
		return err
	}
	var group *C.ddp_group
	if err := try(func() C.ddp_status { return C.ddp_group_create(c.handle, &group) }); err != nil {
		return c.reject(err, calls...)
	}
	defer C.ddp_group_destroy(group)
	for i := range calls {
		blocks, err := calls[i].check(c.rank, c.size)
		if err == nil {
			err = try(func() C.ddp_status { return held.submit(c, &calls[i], blocks, group, nil) })
		}
		if err != nil {
			return c.reject(err, calls...)
		}
	}
	return block(ctx, &c.gate, func() C.ddp_status { return C.ddp_group_submit(group, work) })
}

// reject tells the other ranks about calls that were not submitted, if they take part in any.
func (c *Comm) reject(reason error, calls ...Call) error {
	if slices.ContainsFunc(calls, func(call Call) bool { return call.isCollective() }) {
		return c.refuse(reason)
	}
	return reason
}

// holdings are what the library may use until some calls have completed.
type holdings struct {
	loan
	messages []awaitedMessage
}

type awaitedMessage struct {
	from *C.ddp_message
	to   *Message
}

func (h *holdings) submit(c *Comm, call *Call, blocks *C.size_t, group *C.ddp_group,
	work **C.ddp_work) C.ddp_status {
	var label *C.char
	var message *C.ddp_message
	if call.rare != nil {
		label = h.text(call.rare.label)
		if call.rare.message != nil {
			message = (*C.ddp_message)(h.allocate(C.sizeof_ddp_message))
			message.struct_size = C.sizeof_ddp_message
			h.messages = append(h.messages, awaitedMessage{message, call.rare.message})
		}
	}
	return C.bridge_submit(call.numbers, 0, c.handle, h.pin(call.in), h.pin(call.out), blocks,
		label, message, group, work)
}

// release takes the calls' outcome, and passes it on.
func (h *holdings) release(err error) error {
	if err == nil {
		for _, m := range h.messages {
			*m.to = Message{int(m.from.rank), int(m.from.tag), int(m.from.count)}
		}
	}
	h.messages = nil
	h.end()
	return err
}
