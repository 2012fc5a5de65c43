package ddp_test

import (
	"testing"

	"libddp/ddp"
)

func TestSamplerDealsOutTheFrozenOrder(t *testing.T) {
	sampler := ddp.Sampler{Count: 10, Shuffle: true, Seed: 7, Epoch: 3}
	equal(t, must(sampler.Batch(1, 0)), []uint64{8})
	sampler.BatchSize, sampler.Ranks, sampler.Start = 3, 2, 1
	equal(t, must(sampler.Steps()), 2)
	equal(t, must(sampler.Batch(0, 1)), []uint64{2, 4, 5})
	equal(t, must(sampler.Batch(1, 1)), []uint64{7})
	sampler.DropLast = true
	equal(t, must(sampler.Batch(1, 1)), []uint64{})
	fails(t, errorOf(sampler.Batch(0, 2)), ddp.ErrArgument, "the ranks are 0 to 1")
	fails(t, errorOf(ddp.Sampler{BatchSize: -1}.Steps()), ddp.ErrArgument, "BatchSize is -1")
}
