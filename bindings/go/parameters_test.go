package ddp_test

import (
	"errors"
	"math"
	"slices"
	"testing"

	"libddp/ddp"
)

// modelOfOnes returns a set with two tensors, of which each rank owns a part.
func modelOfOnes(t *testing.T, c *ddp.Comm, strategy ddp.Strategy) *ddp.Buckets {
	b := must(ddp.NewBuckets(c, &ddp.BucketOptions{Strategy: strategy}))
	t.Cleanup(func() { ok(t, b.Close()) })
	must(b.Declare("weight", 37, ddp.Float32))
	must(b.Declare("bias", 3, ddp.Float32))
	ok(t, b.Commit(ctx))
	for index := range 2 {
		copy(must(ddp.Parameter[float32](b, index)), slices.Repeat([]float32{1}, 37))
	}
	return b
}

// stepOfTwos leaves a mean gradient of 2 everywhere.
func stepOfTwos(t *testing.T, c *ddp.Comm, b *ddp.Buckets) {
	ok(t, b.Begin(1, 1, 1))
	for index := range 2 {
		copy(must(ddp.Gradient[float32](b, index)), slices.Repeat([]float32{float32(1 + 2*c.Rank())}, 37))
	}
	ok(t, errors.Join(b.Ready(1), b.Ready(0), b.Finish(ctx)))
}

func TestGroupsHaveTheirOwnOptimizersAndStateMovesBetweenSets(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		b := modelOfOnes(t, c, ddp.StrategySharded)
		groups := []ddp.Optimizer{ddp.Adam{LearningRate: 0.5, WeightDecay: 0.5, Decoupled: true},
			ddp.SGD{LearningRate: 0.25, Momentum: 0.5}}
		stepOfTwos(t, c, b)
		fails(t, b.Update(ctx, groups, []int{0}), ddp.ErrArgument, "1 entries for 2 tensors")
		fails(t, b.Update(ctx, []ddp.Optimizer{nil}, nil), ddp.ErrArgument, "nil")
		ok(t, must(b.StartUpdate(groups, []int{0, 1})).Wait(ctx))
		for _, value := range must(ddp.Parameter[float32](b, 0)) {
			equal(t, math.Abs(float64(value)-0.25) < 1e-6, true)
		}
		fails(t, errorOf(ddp.GatherState[float64](ctx, b, 1)), ddp.ErrArgument, "float32")
		state := must(ddp.GatherState[float32](ctx, b, 1))
		equal(t, state, ddp.OptimizerState[float32]{Updates: 1, Master: []float32{0.5, 0.5, 0.5},
			FirstMoment: []float32{2, 2, 2}, SecondMoment: []float32{0, 0, 0}})
		equal(t, must(b.StateBytes()), []int{(3 + 2*16) * 4, 2 * 21 * 4}[c.Rank()])

		resumed := modelOfOnes(t, c, ddp.StrategyShardedGradients)
		fails(t, ddp.LoadState(ctx, resumed, 0, state), ddp.ErrArgument, "3 values for a tensor of 37")
		ok(t, ddp.LoadState(ctx, resumed, 1, state))
		stepOfTwos(t, c, resumed)
		ok(t, resumed.Update(ctx, groups, []int{-1, 1}))
		equal(t, must(ddp.Parameter[float32](resumed, 0)), slices.Repeat([]float32{1}, 37))
		equal(t, must(ddp.Parameter[float32](resumed, 1)), []float32{-0.25, -0.25, -0.25})
	})
}

func TestAnOwnOptimizerUpdatesTheShards(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		b := modelOfOnes(t, c, ddp.StrategySharded)
		stepOfTwos(t, c, b)
		own := must(b.Shard(0))
		parameter := must(ddp.View[float32](own.Parameter))
		for i, gradient := range must(ddp.View[float32](own.Gradient)) {
			parameter[i] = gradient * float32(own.Offset+i)
		}
		ok(t, b.Update(ctx, nil, nil))
		for i, value := range must(ddp.Parameter[float32](b, 0)) {
			equal(t, value, float32(2*i))
		}
	})
}
