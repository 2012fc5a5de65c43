package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"runtime/cgo"
	"sync"
	"sync/atomic"
)

// Work is an operation in the background. Its slices stay pinned until it completes, even if the
// Work is dropped, and nothing needs to be released. Any goroutine may use it.
type Work struct {
	handle  **C.ddp_work // apart from the rest, since C writes it and must see no Go pointer
	users   atomic.Int32 // of the handle: the completion callback, and those who wait
	held    holdings
	buckets *Buckets // whose step this is, if any
	once    sync.Once
	done    chan struct{}
	err     error
}

func newWork() *Work { return &Work{handle: new(*C.ddp_work), done: make(chan struct{})} }

// follow takes the outcome of the submission.
func (w *Work) follow(err error) (*Work, error) {
	if err != nil {
		return nil, w.held.release(err)
	}
	w.users.Store(2)
	defer w.leave()
	// This fails only for a handle that is null, has a callback, or was inherited through fork.
	C.bridge_work_on_complete(*w.handle, C.uintptr_t(cgo.NewHandle(w)))
	return w, nil
}

// enter reports false once the work has completed and its handle is gone.
func (w *Work) enter() bool {
	for {
		users := w.users.Load()
		if users == 0 || w.users.CompareAndSwap(users, users+1) {
			return users != 0
		}
	}
}

func (w *Work) leave() {
	if w.users.Add(-1) == 0 {
		C.ddp_work_release(*w.handle)
	}
}

// complete is called by the callback and by those who wait, since a hook that waits holds up the
// thread of the callbacks.
func (w *Work) complete(err error) {
	w.once.Do(func() {
		w.err = w.held.release(w.buckets.explain(err))
		close(w.done)
	})
}

func (w *Work) check() error {
	if w == nil || w.done == nil {
		return closedError("work")
	}
	return nil
}

// Test reports whether the work has completed, and if so its error. It does not wait.
func (w *Work) Test() (completed bool, err error) {
	if err := w.check(); err != nil {
		return true, err
	}
	if w.enter() {
		defer w.leave()
		err := try(func() C.ddp_status { return C.ddp_work_test(*w.handle) })
		if err == errPending {
			return false, nil
		}
		w.complete(err)
	}
	return true, w.err
}

// Wait helps the work along until it completes, and returns its error. If the context ends first,
// Wait returns ctx.Err(); the work goes on unharmed, and still owns its slices.
func (w *Work) Wait(ctx context.Context) error {
	if completed, err := w.Test(); completed {
		return err
	}
	if ctx == nil {
		return checkContext(ctx)
	}
	if w.enter() {
		defer w.leave()
		if ctx.Err() == nil {
			// Test tells the work's own failure from an interrupted wait.
			_ = block(ctx, nil, func() C.ddp_status { return C.ddp_work_wait(*w.handle, -1) })
		}
	}
	if completed, err := w.Test(); completed {
		return err
	}
	return ctx.Err()
}

// Done returns a channel that is closed when the work has completed, for select.
func (w *Work) Done() <-chan struct{} {
	if w.check() != nil {
		closed := make(chan struct{})
		close(closed)
		return closed
	}
	return w.done
}

// WaitOnStream makes a stream wait for work on a device, and lets the host go on. For other work it
// is Wait.
func (w *Work) WaitOnStream(ctx context.Context, stream uintptr) error {
	if err := w.check(); err != nil {
		return err
	}
	if !w.enter() {
		return w.err
	}
	defer w.leave()
	if err := checkContext(ctx); err != nil {
		return err
	}
	err := block(ctx, nil, func() C.ddp_status {
		return C.bridge_work_wait_on_stream(*w.handle, C.uintptr_t(stream))
	})
	_, _ = w.Test() // delivers the messages of work that has completed
	return err
}
