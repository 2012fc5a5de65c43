package ddp

// #include "bridge.h"
import "C"

import "unsafe"

// A Sampler describes one epoch, in which each sample goes to exactly one rank. The order depends
// only on Count, Shuffle, Seed and Epoch, in every version of libddp.
type Sampler struct {
	Count       uint64 // of the data set's samples
	BatchSize   int    // of each rank; zero means 1
	Ranks       int    // zero means 1
	Shuffle     bool
	DropLast    bool // leaves out a last step that is not full
	Seed, Epoch uint64
	Start       uint64 // step 0 begins after this many samples of the order
}

func (s Sampler) toC() (*C.ddp_sampler, error) {
	if s.BatchSize < 0 {
		return nil, failf(ErrArgument, "BatchSize is %d. It must be 1 or more.", s.BatchSize)
	}
	flags := flag(s.Shuffle)*C.DDP_SAMPLER_SHUFFLE | flag(s.DropLast)*C.DDP_SAMPLER_DROP_LAST
	return &C.ddp_sampler{struct_size: C.sizeof_ddp_sampler, count: C.uint64_t(s.Count),
		seed: C.uint64_t(s.Seed), epoch: C.uint64_t(s.Epoch), start: C.uint64_t(s.Start),
		batch_size: C.size_t(s.BatchSize), ranks: narrow(s.Ranks), flags: C.uint32_t(flags)}, nil
}

// Steps returns the number of steps to the end of the epoch, which is the same for all ranks.
func (s Sampler) Steps() (uint64, error) {
	sampler, err := s.toC()
	if err != nil {
		return 0, err
	}
	var steps C.uint64_t
	err = try(func() C.ddp_status { return C.ddp_sampler_steps(sampler, &steps) })
	return uint64(steps), err
}

// Batch returns a rank's samples in a step. It may have none in the last one, and has none after it.
func (s Sampler) Batch(step uint64, rank int) ([]uint64, error) {
	sampler, err := s.toC()
	if err != nil {
		return nil, err
	}
	indices := make([]uint64, max(min(uint64(s.BatchSize), s.Count), 1))
	var count C.size_t
	err = try(func() C.ddp_status {
		first := (*C.uint64_t)(unsafe.Pointer(&indices[0]))
		return C.ddp_sampler_batch(sampler, C.uint64_t(step), narrow(rank), first, &count)
	})
	return indices[:count], err
}
