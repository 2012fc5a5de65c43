package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"runtime/cgo"
	"time"
	"unsafe"
)

// A Comm is a communicator: this process's membership in a set of ranks. Any goroutine may use it,
// but collectives pair up between the ranks in the order in which they are submitted.
//
// If the context of a blocking call ends before or during the call, the communicator fails on all
// ranks, since they would otherwise wait for this one. To wait without that, see [Work.Wait].
type Comm struct {
	gate       gate
	handle     *C.ddp_comm
	rank, size int
}

// A Store is a key-value store that all ranks can reach. Only [Join] uses it.
type Store interface {
	Set(key string, value []byte) error
	// Get does not wait for a key that is absent.
	Get(key string) (value []byte, found bool, err error)
}

// Options says how to join a job. What is zero comes from the launcher or the settings.
type Options struct {
	Rank, Size int
	Address    string // "host:port", where rank 0 listens
	Store      Store  // in place of an address
	Timeout    time.Duration
	Token      string
}

// Join connects to the other ranks. It is collective. Options may be nil; with no launcher either,
// the communicator has one rank.
func Join(ctx context.Context, options *Options) (*Comm, error) {
	if err := checkContext(ctx); err != nil {
		return nil, err
	}
	if options == nil {
		options = new(Options)
	}
	var lent loan
	defer lent.end()
	chosen := C.ddp_comm_options{
		struct_size:     C.sizeof_ddp_comm_options,
		rank:            narrow(options.Rank),
		size:            narrow(options.Size),
		address:         lent.text(options.Address),
		timeout_seconds: C.double(options.Timeout.Seconds()),
		token:           lent.text(options.Token),
	}
	if options.Size != 0 {
		chosen.set = C.DDP_COMM_SET_RANK
	}
	store := &storeInUse{Store: options.Store}
	var storeHandle cgo.Handle
	if options.Store != nil {
		storeHandle = cgo.NewHandle(store)
		defer storeHandle.Delete()
	}
	var handle *C.ddp_comm
	err := block(ctx, nil, func() C.ddp_status {
		return C.bridge_comm_create(chosen, C.uintptr_t(storeHandle), &handle)
	})
	return adopt(handle), because(err, store.err)
}

func adopt(handle *C.ddp_comm) *Comm {
	if handle == nil {
		return nil
	}
	return &Comm{handle: handle,
		rank: int(C.ddp_comm_rank(handle)), size: int(C.ddp_comm_size(handle))}
}

// Close leaves without waiting for other ranks. Pending work fails, and calls that block in other
// goroutines return ErrClosed. Closing twice does nothing.
func (c *Comm) Close() error {
	if c == nil || c.handle == nil || !c.gate.close() {
		return nil
	}
	return try(func() C.ddp_status { return C.ddp_comm_destroy(c.handle) })
}

func (c *Comm) enter() error {
	if c == nil || c.handle == nil || !c.gate.enter() {
		return closedError("communicator")
	}
	return nil
}

// admit aborts if the context has ended, as the library does if it ends during a wait.
func (c *Comm) admit(ctx context.Context) error {
	err := checkContext(ctx)
	if err != nil {
		_ = c.Abort(err.Error()) // fails only if it is closed
	}
	return err
}

func (c *Comm) try(call func() C.ddp_status) error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.gate.leave()
	return try(call)
}

func (c *Comm) block(ctx context.Context, call func() C.ddp_status) error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.gate.leave()
	if err := c.admit(ctx); err != nil {
		return err
	}
	return block(ctx, &c.gate, call)
}

// Rank returns this process's number from 0, or -1 for nil.
func (c *Comm) Rank() int {
	if c == nil {
		return -1
	}
	return c.rank
}

// Size returns the number of ranks, or -1 for nil.
func (c *Comm) Size() int {
	if c == nil {
		return -1
	}
	return c.size
}

// Host returns the number of a rank's host, or -1 if there is no such rank or c is closed.
func (c *Comm) Host(rank int) int {
	if c.enter() != nil {
		return -1
	}
	defer c.gate.leave()
	return int(C.ddp_comm_host(c.handle, narrow(rank)))
}

// JobRank returns what a rank was numbered when the job began, or -1 as Host does.
func (c *Comm) JobRank(rank int) int {
	if c.enter() != nil {
		return -1
	}
	defer c.gate.leave()
	return int(C.ddp_comm_job_rank(c.handle, narrow(rank)))
}

// NoColour leaves a rank out of a split.
const NoColour = C.DDP_NO_COLOUR

// Split is collective. Ranks of one colour get one new communicator, in which they are ordered by
// key. NoColour gives nil.
func (c *Comm) Split(ctx context.Context, colour, key int) (*Comm, error) {
	if int(narrow(colour)) != colour || int(narrow(key)) != key {
		return nil, c.refuse(failf(ErrArgument,
			"Split: colour is %d and key is %d. Give values that fit in 32 bits.", colour, key))
	}
	var derived *C.ddp_comm
	err := c.block(ctx, func() C.ddp_status {
		return C.ddp_comm_split(c.handle, narrow(colour), narrow(key), &derived)
	})
	return adopt(derived), err
}

// Subset derives a communicator whose rank i is ranks[i] here. Only those ranks call it.
func (c *Comm) Subset(ctx context.Context, ranks []int) (*Comm, error) {
	list := make([]C.int32_t, len(ranks))
	for i, rank := range ranks {
		list[i] = narrow(rank)
	}
	var derived *C.ddp_comm
	err := c.block(ctx, func() C.ddp_status {
		return C.ddp_comm_subset(c.handle, unsafe.SliceData(list), narrow(len(list)), &derived)
	})
	return adopt(derived), err
}

// Abort fails pending and later work on every rank.
func (c *Comm) Abort(reason string) error {
	var lent loan
	defer lent.end()
	return c.try(func() C.ddp_status { return C.ddp_comm_abort(c.handle, lent.text(reason)) })
}

// Refuse stands in for a collective whose arguments the caller has rejected, so that the other
// ranks get the reason and do not pair with this rank's next call.
func (c *Comm) Refuse(reason string) error {
	var lent loan
	defer lent.end()
	return c.try(func() C.ddp_status { return C.ddp_comm_refuse(c.handle, lent.text(reason)) })
}

func (c *Comm) refuse(reason error) error {
	_ = c.Refuse(reason.Error()) // fails only if it is closed
	return reason
}

// Shrink derives a communicator from the survivors of a failure, each of which calls it. It also
// returns their first new rank with the most progress, from which to take the training state. A
// timeout of 0 means the communicator's. c must still be closed.
func (c *Comm) Shrink(ctx context.Context, progress int64,
	timeout time.Duration) (shrunk *Comm, furthest int, err error) {
	var handle *C.ddp_comm
	first := C.int32_t(-1)
	err = c.block(ctx, func() C.ddp_status {
		return C.ddp_comm_shrink(c.handle, C.int64_t(progress), C.double(timeout.Seconds()),
			&handle, &first)
	})
	return adopt(handle), int(first), err
}

// RequestStop asks all ranks to stop. They learn of it together, from ShouldStop or from the result
// of the next step.
func (c *Comm) RequestStop() {
	if c.enter() == nil {
		defer c.gate.leave()
		C.ddp_comm_request_stop(c.handle)
	}
}

// ShouldStop is collective, and returns the first rank that has asked to stop, or -1.
func (c *Comm) ShouldStop(ctx context.Context) (requester int, err error) {
	first := C.int32_t(-1)
	err = c.block(ctx, func() C.ddp_status { return C.ddp_comm_should_stop(c.handle, &first) })
	return int(first), err
}
