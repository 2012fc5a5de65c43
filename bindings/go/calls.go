package ddp

// #include "bridge.h"
import "C"

import (
	"fmt"
	"time"
)

// A Call describes a collective or a message, and does nothing until it is given to [Comm.Run],
// [Comm.Start] or a group. It refers to its slices, and may be used many times.
type Call struct {
	numbers C.bridge_call
	in, out *C.char
	rare    *rareArguments // keeps the usual Call small
}

type rareArguments struct {
	in, out Blocks
	label   string
	message *Message
}

// Blocks divides a slice among the ranks, in elements. With nil Offsets the blocks follow each
// other.
type Blocks struct{ Counts, Offsets []int }

// A Message says what [RecvUpTo] has received.
type Message struct{ Rank, Tag, Count int }

// What a receive may give in place of a rank or a tag.
const (
	AnyRank = C.DDP_ANY_RANK
	AnyTag  = C.DDP_ANY_TAG
)

func describe[T Element](kind C.int32_t, in, out []T, op Op, peer int) Call {
	return Call{in: addressOf(in), out: addressOf(out), numbers: C.bridge_call{
		kind: kind, dtype: C.ddp_dtype(DTypeOf[T]()), op: C.ddp_op(op), peer: narrow(peer),
		in_count: C.size_t(len(in)), out_count: C.size_t(len(out))}}
}

func (c Call) withBlocks(in, out Blocks) Call {
	c.rare = &rareArguments{in: in, out: out}
	return c
}

// Allreduce gives every rank the reduction of all ranks' in. The two slices may be the same.
func Allreduce[T Element](in, out []T, op Op) Call {
	return describe(C.BRIDGE_ALLREDUCE, in, out, op, 0)
}

// Broadcast gives every rank the root's values.
func Broadcast[T Element](values []T, root int) Call {
	return describe(C.BRIDGE_BROADCAST, values, values, 0, root)
}

// Allgather gives every rank all ranks' in, in rank order.
func Allgather[T Element](in, out []T) Call { return describe(C.BRIDGE_ALLGATHER, in, out, 0, 0) }

// Reduce gives the root the reduction. Other ranks need no out.
func Reduce[T Element](in, out []T, op Op, root int) Call {
	return describe(C.BRIDGE_REDUCE, in, out, op, root)
}

// ReduceScatter gives rank r the reduction of block r of in.
func ReduceScatter[T Element](in, out []T, op Op) Call {
	return describe(C.BRIDGE_REDUCE_SCATTER, in, out, op, 0)
}

// Gather gives the root all ranks' in. Other ranks need no out.
func Gather[T Element](in, out []T, root int) Call {
	return describe(C.BRIDGE_GATHER, in, out, 0, root)
}

// Scatter gives rank r block r of the root's in. Other ranks need no in.
func Scatter[T Element](in, out []T, root int) Call {
	return describe(C.BRIDGE_SCATTER, in, out, 0, root)
}

// Alltoall makes block r of rank s's in block s of rank r's out.
func Alltoall[T Element](in, out []T) Call { return describe(C.BRIDGE_ALLTOALL, in, out, 0, 0) }

// Barrier completes once every rank has submitted it.
func Barrier() Call { return Call{numbers: C.bridge_call{kind: C.BRIDGE_BARRIER}} }

// Allgatherv is Allgather with a count for each rank.
func Allgatherv[T Element](in, out []T, outBlocks Blocks) Call {
	return describe(C.BRIDGE_ALLGATHERV, in, out, 0, 0).withBlocks(Blocks{}, outBlocks)
}

// ReduceScatterv is ReduceScatter with a count for each rank.
func ReduceScatterv[T Element](in []T, inBlocks Blocks, out []T, op Op) Call {
	return describe(C.BRIDGE_REDUCE_SCATTERV, in, out, op, 0).withBlocks(inBlocks, Blocks{})
}

// Gatherv is Gather with a count for each rank.
func Gatherv[T Element](in, out []T, outBlocks Blocks, root int) Call {
	return describe(C.BRIDGE_GATHERV, in, out, 0, root).withBlocks(Blocks{}, outBlocks)
}

// Scatterv is Scatter with a count for each rank.
func Scatterv[T Element](in []T, inBlocks Blocks, out []T, root int) Call {
	return describe(C.BRIDGE_SCATTERV, in, out, 0, root).withBlocks(inBlocks, Blocks{})
}

// Alltoallv is Alltoall with counts for each rank.
func Alltoallv[T Element](in []T, inBlocks Blocks, out []T, outBlocks Blocks) Call {
	return describe(C.BRIDGE_ALLTOALLV, in, out, 0, 0).withBlocks(inBlocks, outBlocks)
}

// Send sends a message, and may wait for its receive. The tag is 0 or more.
func Send[T Element](in []T, to, tag int) Call {
	return describe(C.BRIDGE_SEND, in, nil, 0, to).withTag(tag)
}

// Recv receives a message of exactly len(out) elements.
func Recv[T Element](out []T, from, tag int) Call {
	return describe(C.BRIDGE_RECV, nil, out, 0, from).withTag(tag)
}

// RecvUpTo also accepts a shorter message, and on success says in *message what came.
func RecvUpTo[T Element](out []T, from, tag int, message *Message) Call {
	call := Recv(out, from, tag)
	call.rare = &rareArguments{message: message}
	return call
}

// tagTooWide stands for a tag that does not fit in 32 bits.
const tagTooWide = -1 << 31

func (c Call) withTag(tag int) Call {
	if c.numbers.tag = narrow(tag); int(c.numbers.tag) != tag {
		c.numbers.tag = tagTooWide
	}
	return c
}

// Label returns the call with a label, which must be equal on all ranks and shows in errors.
func (c Call) Label(label string) Call {
	var rare rareArguments
	if c.rare != nil {
		rare = *c.rare
	}
	rare.label = label
	c.rare = &rare
	return c
}

// Timeout returns the call with its own limit on the time without progress. Unlike a context's
// deadline, it gives an error that names the ranks that are missing.
func (c Call) Timeout(timeout time.Duration) Call {
	c.numbers.timeout_seconds = C.double(timeout.Seconds())
	return c
}

func (c *Call) isCollective() bool {
	return c.numbers.kind != C.BRIDGE_SEND && c.numbers.kind != C.BRIDGE_RECV
}

// check holds the slices' lengths to what the library will read and write, which it cannot do
// itself. It returns the blocks in the form of bridge_submit, if the call has any.
func (c *Call) check(rank, size int) (*C.size_t, error) {
	in, out := int(c.numbers.in_count), int(c.numbers.out_count)
	isRoot := int(c.numbers.peer) == rank
	switch c.numbers.kind {
	case 0:
		return nil, failf(ErrArgument, "The Call is empty. Make one with a function like Allreduce.")
	case C.BRIDGE_ALLREDUCE:
		return nil, checkLength("Allreduce", "out", out, in)
	case C.BRIDGE_ALLGATHER:
		return nil, checkLength("Allgather", "out", out, in*size)
	case C.BRIDGE_REDUCE_SCATTER:
		return nil, checkLength("ReduceScatter", "in", in, out*size)
	case C.BRIDGE_ALLTOALL:
		if in%size != 0 {
			return nil, failf(ErrArgument,
				"Alltoall: in has %d elements. Give a multiple of the %d ranks.", in, size)
		}
		return nil, checkLength("Alltoall", "out", out, in)
	case C.BRIDGE_REDUCE:
		if isRoot {
			return nil, checkLength("Reduce", "out", out, in)
		}
	case C.BRIDGE_GATHER:
		if isRoot {
			return nil, checkLength("Gather", "out", out, in*size)
		}
	case C.BRIDGE_SCATTER:
		if isRoot {
			return nil, checkLength("Scatter", "in", in, out*size)
		}
	case C.BRIDGE_SEND, C.BRIDGE_RECV:
		if c.numbers.tag == tagTooWide {
			return nil, failf(ErrArgument, "The tag is out of range. Give one from 0 to 2^31 - 1.")
		}
	case C.BRIDGE_ALLGATHERV:
		return c.checkBlocks("Allgatherv", false, true, rank, size)
	case C.BRIDGE_REDUCE_SCATTERV:
		return c.checkBlocks("ReduceScatterv", true, false, rank, size)
	case C.BRIDGE_GATHERV:
		return c.checkBlocks("Gatherv", false, isRoot, rank, size)
	case C.BRIDGE_SCATTERV:
		return c.checkBlocks("Scatterv", isRoot, false, rank, size)
	case C.BRIDGE_ALLTOALLV:
		return c.checkBlocks("Alltoallv", true, true, rank, size)
	}
	return nil, nil
}

func checkLength(function, name string, length, needed int) error {
	if length == needed {
		return nil
	}
	return failf(ErrArgument, "%s: %s has %d elements. Give it %d, to match the other arguments.",
		function, name, length, needed)
}

func (c *Call) checkBlocks(function string, dividesIn, dividesOut bool,
	rank, size int) (*C.size_t, error) {
	in, out := int(c.numbers.in_count), int(c.numbers.out_count)
	table := make([]C.size_t, 4*size)
	if dividesIn {
		if err := c.rare.in.layOut(in, table[:size], table[size:]); err != nil {
			return nil, failf(ErrArgument, "%s: in %v.", function, err)
		}
	}
	if dividesOut {
		if err := c.rare.out.layOut(out, table[2*size:3*size], table[3*size:]); err != nil {
			return nil, failf(ErrArgument, "%s: out %v.", function, err)
		}
	}
	switch {
	case dividesIn && !dividesOut:
		return &table[0], checkLength(function, "out", out, int(table[rank]))
	case dividesOut && !dividesIn:
		return &table[0], checkLength(function, "in", in, int(table[2*size+rank]))
	}
	return &table[0], nil
}

func (b Blocks) layOut(length int, counts, offsets []C.size_t) error {
	if len(b.Counts) != len(counts) || b.Offsets != nil && len(b.Offsets) != len(counts) {
		return fmt.Errorf("has %d counts and %d offsets. Give one for each of the %d ranks",
			len(b.Counts), len(b.Offsets), len(counts))
	}
	offset := 0
	for rank, count := range b.Counts {
		if b.Offsets != nil {
			offset = b.Offsets[rank]
		}
		if count < 0 || offset < 0 || count > length-offset {
			return fmt.Errorf("has %d elements, but the block of rank %d has %d from element %d "+
				"on. Keep each block within the slice", length, rank, count, offset)
		}
		counts[rank], offsets[rank] = C.size_t(count), C.size_t(offset)
		offset += count
	}
	return nil
}
