package ddp

// #include "bridge.h"
import "C"

import (
	"math"
	"unsafe"
)

// A Schedule is the order of the passes of a micro-batch pipeline's stage.
type Schedule int32

// The schedules of ddp_abi.h.
const (
	OneFOneB    Schedule = C.DDP_SCHEDULE_1F1B    // stage s holds at most stages - s micro-batches
	GPipe       Schedule = C.DDP_SCHEDULE_GPIPE   // all forward passes, then all backward ones
	ForwardOnly Schedule = C.DDP_SCHEDULE_FORWARD // as for evaluation
)

// An ActionKind is a pass, or the start of a message.
type ActionKind int32

// Activations go to the next stage, and gradients to the one before.
const (
	Forward        ActionKind = C.DDP_ACTION_FORWARD
	Backward       ActionKind = C.DDP_ACTION_BACKWARD
	RecvActivation ActionKind = C.DDP_ACTION_RECV_ACTIVATION
	SendActivation ActionKind = C.DDP_ACTION_SEND_ACTIVATION
	RecvGradient   ActionKind = C.DDP_ACTION_RECV_GRADIENT
	SendGradient   ActionKind = C.DDP_ACTION_SEND_GRADIENT
)

// An Action is what a stage does next.
type Action struct {
	Kind       ActionKind
	MicroBatch int
}

// A Span is the samples of a micro-batch, or the layers of a stage: from Start up to End.
type Span struct{ Start, End int }

// Actions returns what a stage, counted from 0, does for one batch. Start each message without
// waiting; wait for a receive before its pass, and for the sends at the end.
func (s Schedule) Actions(stages, stage, microBatches int) ([]Action, error) {
	if err := checkNarrow(stages, microBatches); err != nil {
		return nil, err
	}
	var listed []C.ddp_action
	var count C.size_t
	list := func() C.ddp_status {
		return C.ddp_pipeline_schedule(C.ddp_schedule(s), narrow(stages), narrow(stage),
			narrow(microBatches), unsafe.SliceData(listed), C.size_t(len(listed)), &count)
	}
	if err := try(list); err != nil || count == 0 {
		return nil, err
	}
	listed = make([]C.ddp_action, count)
	listed[0].struct_size = C.sizeof_ddp_action
	if err := try(list); err != nil {
		return nil, err
	}
	actions := make([]Action, count)
	for i, action := range listed {
		actions[i] = Action{ActionKind(action.kind), int(action.micro_batch)}
	}
	return actions, nil
}

// SplitBatch returns at most that many micro-batches of one size. The last may be smaller, but
// not empty.
func SplitBatch(samples, microBatches int) ([]Span, error) {
	if samples < 0 {
		return nil, failf(ErrArgument, "The batch has %d samples. Give 0 or more.", samples)
	}
	if err := checkNarrow(microBatches); err != nil {
		return nil, err
	}
	bounds := make([]C.size_t, max(microBatches, 0)+1)
	var count C.int32_t
	err := try(func() C.ddp_status {
		return C.ddp_pipeline_split_batch(C.size_t(samples), narrow(microBatches), &bounds[0], &count)
	})
	return spans(bounds[:count+1], err)
}

// SplitLayers returns each stage's layers, such that the dearest stage costs the least that is
// possible.
func SplitLayers(costs []float64, stages int) ([]Span, error) {
	bounds := make([]C.size_t, min(max(stages, 0), len(costs))+1) // more stages are refused
	return spans(bounds, try(func() C.ddp_status {
		return C.ddp_pipeline_split_layers((*C.double)(unsafe.SliceData(costs)),
			C.size_t(len(costs)), narrow(stages), &bounds[0])
	}))
}

func checkNarrow(counts ...int) error {
	for _, count := range counts {
		if count > math.MaxInt32 {
			return failf(ErrArgument, "%d stages or micro-batches are too many. Give at most %d.",
				count, math.MaxInt32)
		}
	}
	return nil
}

func spans(bounds []C.size_t, err error) ([]Span, error) {
	if err != nil {
		return nil, err
	}
	found := make([]Span, len(bounds)-1)
	for i := range found {
		found[i] = Span{int(bounds[i]), int(bounds[i+1])}
	}
	return found, nil
}
