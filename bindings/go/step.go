package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"unsafe"
)

// Begin opens a step. With B a rank's gradient, the result is
//
//	sum(multiplier * B) / (lossScale * sum(weight))
//
// over the ranks. For a mean loss, weight and multiplier are both the rank's number of samples.
func (b *Buckets) Begin(weight, multiplier, lossScale float64) error {
	return b.try(func() C.ddp_status {
		return C.ddp_buckets_begin(b.handle, C.double(weight), C.double(multiplier),
			C.double(lossScale))
	})
}

// BeginWithScaler is Begin with a scaler's scale.
func (b *Buckets) BeginWithScaler(weight, multiplier float64, scaler *Scaler) error {
	return b.alone(func() error {
		return scaler.try(func() C.ddp_status {
			return C.ddp_buckets_begin_with_scaler(b.handle, C.double(weight), C.double(multiplier),
				scaler.handle)
		})
	})
}

// Ready says that a gradient is final. Leave it alone until its hook runs or the step completes.
func (b *Buckets) Ready(index int) error {
	if err := b.enter(); err != nil {
		return err
	}
	defer b.gate.leave()
	if !b.turn.TryRLock() {
		return overlapError()
	}
	defer b.turn.RUnlock()
	return b.explain(try(func() C.ddp_status { return C.ddp_buckets_ready(b.handle, narrow(index)) }))
}

// Finish reduces what is left, and blocks until the step has completed. It is collective. Tensors
// that are not ready count as zero. If a rank has cancelled, it returns ErrStepCancelled.
func (b *Buckets) Finish(ctx context.Context) error {
	return b.block(ctx, func() C.ddp_status { return C.ddp_buckets_finish(b.handle, nil) })
}

// StartFinish is Finish in the background.
func (b *Buckets) StartFinish() (*Work, error) {
	w := newWork()
	w.buckets = b
	return w.follow(b.block(context.Background(), func() C.ddp_status {
		return C.ddp_buckets_finish(b.handle, w.handle)
	}))
}

// Cancel, in place of Finish, drops the step on every rank.
func (b *Buckets) Cancel(ctx context.Context) error {
	return b.block(ctx, func() C.ddp_status { return C.ddp_buckets_cancel(b.handle, nil) })
}

// A StepResult describes a completed step, and is the same on every rank.
type StepResult struct {
	Step                              uint64
	TotalWeight, SumOfSquares, MaxAbs float64
	NotFinite                         bool
	Unused                            []int // the tensors that no rank marked ready
	ShouldStop                        bool
	StopRank                          int
}

func (b *Buckets) result(get func(*C.ddp_step_result) C.ddp_status) (StepResult, error) {
	var result StepResult
	err := b.try(func() C.ddp_status {
		r := C.ddp_step_result{struct_size: C.sizeof_ddp_step_result}
		status := get(&r)
		result = StepResult{uint64(r.step), float64(r.total_weight), float64(r.sum_of_squares),
			float64(r.max_abs), r.not_finite > 0, nil, r.should_stop != 0, int(r.stop_rank)}
		for _, index := range unsafe.Slice(r.unused, r.unused_count) {
			result.Unused = append(result.Unused, int(index))
		}
		return status
	})
	return result, err
}

// Result describes the last step.
func (b *Buckets) Result() (StepResult, error) {
	return b.result(func(r *C.ddp_step_result) C.ddp_status { return C.ddp_buckets_result(b.handle, r) })
}

// Peek is Result without a wait for a GPU. There SumOfSquares and MaxAbs are NaN, and NotFinite
// says nothing.
func (b *Buckets) Peek() (StepResult, error) {
	return b.result(func(r *C.ddp_step_result) C.ddp_status { return C.ddp_buckets_peek(b.handle, r) })
}

// Statistics describes the last step's gradients, for [Scaler.Update].
func (b *Buckets) Statistics() (Statistics, error) {
	s := Statistics{}.toC()
	err := b.try(func() C.ddp_status { return C.ddp_buckets_statistics(b.handle, s) })
	return statisticsOf(s), err
}

// DeviceStatistics returns where a set on a GPU keeps its statistics.
func (b *Buckets) DeviceStatistics() (DeviceStatistics, error) {
	var place *C.ddp_device_statistics
	err := b.try(func() C.ddp_status { return C.ddp_buckets_device_statistics(b.handle, &place) })
	return DeviceStatistics(place), err
}

// Clip limits the last step's gradients by statistics, or with nil by the set's own.
func (b *Buckets) Clip(kind Clip, limit float64, by *Statistics) error {
	var statistics *C.ddp_statistics
	if by != nil {
		statistics = by.toC()
	}
	return b.try(func() C.ddp_status {
		return C.ddp_buckets_clip(b.handle, C.ddp_clip(kind), C.double(limit), statistics)
	})
}
