package ddp_test

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"sync/atomic"
	"testing"

	"libddp/ddp"
)

// oneTensor returns a committed set with a gradient of two elements.
func oneTensor(t *testing.T, c *ddp.Comm, options *ddp.BucketOptions) (*ddp.Buckets, []float32) {
	b := must(ddp.NewBuckets(c, options))
	t.Cleanup(func() { ok(t, b.Close()) })
	must(b.Declare("weight", 2, ddp.Float32))
	ok(t, b.Commit(ctx))
	return b, must(ddp.Gradient[float32](b, 0))
}

// step returns the first error, since another rank's failure may show in any of the calls.
func step(b *ddp.Buckets) error {
	return errors.Join(b.Begin(1, 1, 1), b.Ready(0), b.Finish(ctx))
}

// together keeps a rank from leaving, which would be a failure of its own.
func together(t *testing.T, c *ddp.Comm) {
	announce(t, fmt.Sprint("done ", c.Rank()))
	await(t, fmt.Sprint("done ", 1-c.Rank()))
}

func TestAStepGivesTheWeightedMean(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		var b *ddp.Buckets
		var hooks atomic.Int32
		b = must(ddp.NewBuckets(c, &ddp.BucketOptions{BucketBytes: 64, OnBucket: func(bucket int) {
			equal(t, must(b.Bucket(bucket)).Bucket, bucket)
			hooks.Add(1)
		}}))
		defer b.Close()
		registered := make([]float64, 1)
		equal(t, must(b.Declare("inside", 16, ddp.Float32)), 0)
		equal(t, must(b.Register(ddp.TensorOf("outside", registered))), 1)
		equal(t, must(b.Declare("unused", 16, ddp.Float32)), 2)
		ok(t, b.Commit(ctx))
		equal(t, b.Count(), 3)
		inside := must(ddp.Gradient[float32](b, 0))
		fails(t, errorOf(ddp.Gradient[float64](b, 0)), ddp.ErrArgument, "float32")
		fails(t, errorOf(b.Gradient(3)), ddp.ErrArgument)
		equal(t, must(ddp.View[float32](must(b.Residual(0)))), nil)

		for number, finish := range []func() error{
			func() error { return b.Finish(ctx) },
			func() error { return must(b.StartFinish()).Wait(ctx) },
		} {
			runtime.GC()
			weight := []float64{1, 3}[c.Rank()]
			ok(t, b.Begin(weight, weight, 1))
			inside[15], registered[0] = float32(4*c.Rank()), float64(16*(1-c.Rank()))
			ready := make(chan error)
			go func() { ready <- b.Ready(1) }()
			ok(t, errors.Join(b.Ready(0), <-ready))
			ok(t, finish())
			equal(t, []any{inside[15], registered[0]}, []any{float32(3), 4.0})
			equal(t, must(b.Result()), ddp.StepResult{Step: uint64(number + 1), TotalWeight: 4,
				SumOfSquares: 25, MaxAbs: 4, Unused: []int{2}, StopRank: -1})
			equal(t, hooks.Load(), int32(3*(number+1)))
		}
		ok(t, b.Clip(ddp.ClipValue, 0.5, nil))
		equal(t, inside[15], 0.5)
	})
}

func TestACancelledStep(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		b, _ := oneTensor(t, c, nil)
		ok(t, b.Begin(1, 1, 1))
		if c.Rank() == 0 {
			ok(t, b.Cancel(ctx))
		} else {
			fails(t, b.Finish(ctx), ddp.ErrStepCancelled)
		}
		ok(t, step(b))
		equal(t, must(b.Peek()).Step, 2)
	})
}

func TestCallsThatOverlapOnASetAreRefused(t *testing.T) {
	var b *ddp.Buckets
	inHook := make(chan error, 1)
	b, _ = oneTensor(t, alone(t), &ddp.BucketOptions{OnBucket: func(int) {
		inHook <- errorOf(b.Declare("late", 1, ddp.Float32))
	}})
	ok(t, b.Begin(1, 1, 1))
	ok(t, b.Finish(ctx))
	fails(t, <-inHook, ddp.ErrState, "Another goroutine")
}

func TestDriftIsFound(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		b, _ := oneTensor(t, c, nil)
		parameter := ddp.TensorOf("weight", []float32{1, float32(c.Rank())})
		fails(t, c.CheckReplicas(ctx, parameter), ddp.ErrMismatch, "weight")
		ok(t, b.Watch(0, ddp.TensorOf("weight", []float32{1, 2})))
		ok(t, step(b))
		ok(t, b.Watch(0, parameter))
		equal(t, must(b.NextWatched()), 0)
		fails(t, step(b), ddp.ErrMismatch, "weight")
		together(t, c)
	})
}

func TestAReductionOfOnesOwn(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		side := must(c.Split(ctx, 0, 0))
		defer side.Close()
		var breaks atomic.Bool
		b, gradient := oneTensor(t, c, &ddp.BucketOptions{ReduceComm: side,
			Reduce: func(bucket ddp.Region) error {
				if breaks.Load() {
					return os.ErrPermission
				}
				values := must(ddp.View[float32](bucket))
				return side.Run(ctx, ddp.Allreduce(values, values, ddp.Sum))
			}})
		gradient[1] = float32(1 + 2*c.Rank())
		ok(t, step(b))
		equal(t, gradient, []float32{0, 2})
		together(t, c)
		breaks.Store(c.Rank() == 0)
		if err := step(b); c.Rank() == 0 {
			fails(t, err, os.ErrPermission)
			await(t, "seen")
		} else {
			equal(t, errors.As(err, new(*ddp.Error)), true)
			announce(t, "seen")
		}
	})
}

func TestAHooksPanicAbortsTheCommunicator(t *testing.T) {
	c := alone(t)
	b, _ := oneTensor(t, c, &ddp.BucketOptions{OnBucket: func(int) { panic("no way") }})
	_ = step(b) // the reduction itself may have completed
	fails(t, c.Run(ctx, ddp.Barrier()), ddp.ErrAborted, "no way")
}

func TestTheScalerFollowsAnOverflowOnOneRank(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		b, gradient := oneTensor(t, c, nil)
		scaler := must(ddp.NewScaler(8, ddp.ScalerState{GrowthInterval: 2}))
		defer scaler.Close()
		var scales []float64
		for number := range 3 {
			ok(t, b.BeginWithScaler(1, 1, scaler))
			gradient[0] = float32(3 * scaler.Scale())
			if number == 0 && c.Rank() == 1 {
				gradient[0] = float32(math.Inf(1))
			}
			ok(t, errors.Join(b.Ready(0), b.Finish(ctx)))
			statistics := must(b.Statistics())
			if number == 0 {
				equal(t, []any{statistics.NotFinite, statistics.Name}, []any{true, "weight"})
			} else {
				equal(t, gradient[0], 3)
			}
			ok(t, scaler.Update(statistics))
			scales = append(scales, scaler.Scale())
		}
		equal(t, scales, []float64{4, 4, 8})
		all := must(c.CombineStatistics(ctx, ddp.Statistics{SumOfSquares: 2, MaxAbs: float64(c.Rank())}))
		equal(t, []float64{all.SumOfSquares, all.MaxAbs}, []float64{4, 1})
	})
}

func TestAScalersState(t *testing.T) {
	state := ddp.ScalerState{GrowthFactor: 4, BackoffFactor: 0.25, MinScale: 2, MaxScale: 64,
		GrowthInterval: 9, GoodSteps: 5, Hysteresis: 1}
	first, second := must(ddp.NewScaler(1, ddp.ScalerState{})), must(ddp.NewScaler(1, ddp.ScalerState{}))
	defer first.Close()
	defer second.Close()
	ok(t, first.SetState(2, state))
	ok(t, second.UnmarshalBinary(must(first.MarshalBinary())))
	equal(t, must(second.State()), state)
	fails(t, second.UnmarshalBinary(nil), ddp.ErrArgument)
	overflow := ddp.Statistics{NotFinite: true, Name: "embedding", Rank: -1}
	ok(t, second.Update(overflow))
	fails(t, second.Update(overflow), ddp.ErrNotFinite, "embedding")
}

func TestPasses(t *testing.T) {
	scaler := must(ddp.NewScaler(4, ddp.ScalerState{}))
	defer scaler.Close()
	values, halves := []float32{12, 16}, make([]ddp.F16, 2)
	full, half := []ddp.Tensor{ddp.TensorOf("full", values)}, []ddp.Tensor{ddp.TensorOf("half", halves)}
	equal(t, must(ddp.Pass{Unscale: scaler}.Scale(full, 1)).SumOfSquares, 25)
	must(ddp.Pass{}.Copy(full, half, 1))
	equal(t, halves, []ddp.F16{0x4200, 0x4400})
	statistics := must(ddp.Pass{}.Add(half, full, 2))
	equal(t, values, []float32{9, 12})
	ok(t, ddp.Pass{}.Clip(full, ddp.ClipValue, 10, statistics))
	equal(t, values, []float32{9, 10})
	fails(t, errorOf(ddp.Pass{}.Copy(full, nil, 1)), ddp.ErrArgument)
	short := []ddp.Tensor{ddp.TensorOf("short", halves[:1])}
	fails(t, errorOf(ddp.Pass{}.Add(full, short, 1)), ddp.ErrArgument)
}
