package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"runtime"
	"runtime/cgo"
	"sync"
	"sync/atomic"
	"time"
)

// A gate counts the calls that use a handle, so that none meets it after its release.
type gate struct{ state atomic.Int64 }

const gateClosed = 1 << 62

func (g *gate) enter() bool {
	if g.state.Add(1) < gateClosed {
		return true
	}
	g.leave()
	return false
}

func (g *gate) leave()         { g.state.Add(-1) }
func (g *gate) isClosed() bool { return g.state.Load() >= gateClosed }

// close waits for the calls inside, and reports whether it was the first. Those that block see the
// closed gate through their waiter.
func (g *gate) close() bool {
	if g.state.Or(gateClosed) >= gateClosed {
		return false
	}
	for g.state.Load() != gateClosed {
		time.Sleep(time.Millisecond)
	}
	return true
}

// A waiter answers when the library, on a blocked thread, asks whether to give up. A call that does
// not block for long thus never looks at its context again, and needs no goroutine.
type waiter struct {
	ctx    context.Context
	gate   *gate // may be nil
	reason error
}

func (w *waiter) isInterrupted() bool {
	if w.reason == nil {
		w.reason = w.ctx.Err()
	}
	if w.reason == nil && w.gate != nil && w.gate.isClosed() {
		w.reason = ErrClosed
	}
	return w.reason != nil
}

// A ticket is a waiter with its handle, which costs too much to make for each call.
type ticket struct {
	*waiter
	handle cgo.Handle
}

var tickets = sync.Pool{New: func() any {
	t := &ticket{waiter: new(waiter)}
	t.handle = cgo.NewHandle(t.waiter)
	runtime.AddCleanup(t, cgo.Handle.Delete, t.handle)
	return t
}}

func takeTicket(ctx context.Context, g *gate) *ticket {
	t := tickets.Get().(*ticket)
	t.ctx, t.gate = ctx, g
	return t
}

// giveBack returns the call's error, with the reason if it was interrupted.
func (t *ticket) giveBack(err error) error {
	reason := t.reason
	*t.waiter = waiter{}
	tickets.Put(t)
	if err == errPending && reason != nil {
		return reason
	}
	return because(err, reason)
}

// block is try for a call that may wait, until the context ends or the gate closes.
func block(ctx context.Context, g *gate, call func() C.ddp_status) error {
	t := takeTicket(ctx, g)
	return t.giveBack(try(func() C.ddp_status {
		before := C.bridge_swap_waiter(C.uintptr_t(t.handle))
		status := call()
		C.bridge_swap_waiter(before)
		return status
	}))
}

// checkContext returns an error if a call must not begin.
func checkContext(ctx context.Context) error {
	if ctx == nil {
		return failf(ErrArgument, "The context is nil. Pass context.Background().")
	}
	if err := ctx.Err(); err != nil {
		return &Error{ErrInterrupted, "The context had ended before the call.", err}
	}
	return nil
}
