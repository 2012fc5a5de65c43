package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"unsafe"
)

// A Strategy says who sums a set's gradients, and who updates its parameters.
type Strategy int32

// With Sharded, ShardedGradients and ParameterServer the set also holds the parameters.
const (
	StrategyAllreduce        Strategy = C.DDP_STRATEGY_ALLREDUCE
	StrategySharded          Strategy = C.DDP_STRATEGY_SHARDED           // ZeRO stage 1
	StrategyShardedGradients Strategy = C.DDP_STRATEGY_SHARDED_GRADIENTS // ZeRO stage 2
	StrategyParameterServer  Strategy = C.DDP_STRATEGY_PARAMETER_SERVER
	StrategyBytePS           Strategy = C.DDP_STRATEGY_BYTEPS
)

// An Optimizer holds the settings of one update: it is an [SGD] or an [Adam].
type Optimizer interface{ toC() C.ddp_optimizer }

// SGD has the arithmetic of torch.optim.SGD.
type SGD struct {
	LearningRate, Momentum, Dampening, WeightDecay float64
	Nesterov                                       bool
}

func (o SGD) toC() C.ddp_optimizer {
	return C.ddp_optimizer{struct_size: C.sizeof_ddp_optimizer, kind: C.DDP_SGD,
		learning_rate: C.double(o.LearningRate), weight_decay: C.double(o.WeightDecay),
		momentum: C.double(o.Momentum), dampening: C.double(o.Dampening), nesterov: flag(o.Nesterov)}
}

// Adam has the arithmetic of torch.optim.Adam, or if it is Decoupled that of AdamW.
type Adam struct {
	LearningRate, WeightDecay float64
	Decoupled                 bool
	// Zero means the default, which is 0.9, 0.999 and 1e-8, unless KeepZeros is set.
	Beta1, Beta2, Epsilon float64
	KeepZeros             bool
}

func (o Adam) toC() C.ddp_optimizer {
	group := C.ddp_optimizer{struct_size: C.sizeof_ddp_optimizer, kind: C.DDP_ADAM,
		learning_rate: C.double(o.LearningRate), weight_decay: C.double(o.WeightDecay),
		beta1: C.double(o.Beta1), beta2: C.double(o.Beta2), epsilon: C.double(o.Epsilon)}
	if o.Decoupled {
		group.kind = C.DDP_ADAMW
	}
	if o.KeepZeros {
		group.set = C.DDP_OPTIMIZER_SET_BETA1 | C.DDP_OPTIMIZER_SET_BETA2 | C.DDP_OPTIMIZER_SET_EPSILON
	}
	return group
}

// Parameter returns where the parameter of a tensor lies, in a set that holds parameters. After
// Commit, every rank writes the same values there.
func (b *Buckets) Parameter(index int) (Region, error) {
	return b.lookUp(func(r *C.ddp_region) C.ddp_status {
		return C.ddp_buckets_parameter(b.handle, narrow(index), r)
	})
}

// Parameter is [Buckets.Parameter] as a slice.
func Parameter[T Element](b *Buckets, index int) ([]T, error) {
	region, err := b.Parameter(index)
	if err != nil {
		return nil, err
	}
	return View[T](region)
}

// refuse takes the place of a collective call on the set that the binding has rejected.
func (b *Buckets) refuse(reason error) error {
	if err := b.enter(); err != nil {
		return err
	}
	defer b.gate.leave()
	return b.comm.refuse(reason)
}

func (b *Buckets) update(ctx context.Context, groups []Optimizer, groupOf []int,
	work **C.ddp_work) error {
	var settings []C.ddp_optimizer
	for i, group := range groups {
		if group == nil {
			return b.refuse(failf(ErrArgument, "Update: group %d is nil. Give an SGD or an Adam.", i))
		}
		settings = append(settings, group.toC())
	}
	var chosen []C.int32_t
	for _, group := range groupOf {
		chosen = append(chosen, narrow(group))
	}
	if b != nil && groupOf != nil && int64(len(groupOf)) != b.declared.Load() {
		return b.refuse(failf(ErrArgument, "Update: groupOf has %d entries for %d tensors.",
			len(groupOf), b.declared.Load()))
	}
	return b.block(ctx, func() C.ddp_status {
		return C.ddp_buckets_update(b.handle, unsafe.SliceData(settings), C.size_t(len(settings)),
			unsafe.SliceData(chosen), work)
	})
}

// Update applies the last step's gradient, and gives all ranks the new parameters. It is
// collective. Tensor i has the settings groups[groupOf[i]], or is left alone if that is -1; a nil
// groupOf puts all in the first group. With no groups, the caller has updated its shards itself.
func (b *Buckets) Update(ctx context.Context, groups []Optimizer, groupOf []int) error {
	return b.update(ctx, groups, groupOf, nil)
}

// StartUpdate is Update in the background. Leave the parameters alone until it completes.
func (b *Buckets) StartUpdate(groups []Optimizer, groupOf []int) (*Work, error) {
	w := newWork()
	w.buckets = b
	return w.follow(b.update(context.Background(), groups, groupOf, w.handle))
}

// A Shard is this rank's part of a tensor, for an optimizer of the caller's own.
type Shard struct {
	Offset              int // in elements of the tensor
	Gradient, Parameter Region
}

// Shard returns this rank's part of a tensor in a sharded set. Its places never move.
func (b *Buckets) Shard(index int) (Shard, error) {
	whole, err := b.Parameter(index)
	if err != nil {
		return Shard{}, err
	}
	own := C.ddp_shard{struct_size: C.sizeof_ddp_shard}
	err = b.try(func() C.ddp_status { return C.ddp_buckets_shard(b.handle, narrow(index), &own) })
	shard := Shard{int(own.offset), whole, whole}
	shard.Gradient.data, shard.Gradient.count = own.gradient, int(own.count)
	shard.Parameter.data, shard.Parameter.count = own.parameter, int(own.count)
	return shard, err
}

// An OptimizerState is a tensor's whole state in the built-in optimizers. T is float64 for a
// float64 tensor, and otherwise float32.
type OptimizerState[T float32 | float64] struct {
	Updates                           int64
	Master, FirstMoment, SecondMoment []T
}

// moveState lends a state's arrays, each empty or of the tensor's count, to a blocking call.
func moveState[T float32 | float64](ctx context.Context, b *Buckets, whole Region,
	state *OptimizerState[T], call func(*C.ddp_optimizer_state) C.ddp_status) error {
	if (whole.dtype == Float64) != (DTypeOf[T]() == Float64) {
		return b.refuse(failf(ErrArgument, "The state of a %v tensor is not %v. It is float64 for "+
			"float64, and otherwise float32.", whole.dtype, DTypeOf[T]()))
	}
	var lent loan
	defer lent.end()
	var starts [3]unsafe.Pointer
	for i, array := range [][]T{state.Master, state.FirstMoment, state.SecondMoment} {
		if len(array) == 0 {
			continue
		}
		if len(array) != whole.count {
			return b.refuse(failf(ErrArgument, "The state has %d values for a tensor of %d.",
				len(array), whole.count))
		}
		starts[i] = unsafe.Pointer(lent.pin((*C.char)(unsafe.Pointer(&array[0]))))
	}
	raw := (*C.ddp_optimizer_state)(lent.allocate(C.sizeof_ddp_optimizer_state))
	*raw = C.ddp_optimizer_state{struct_size: C.sizeof_ddp_optimizer_state,
		updates: C.int64_t(state.Updates), master: starts[0], first_moment: starts[1],
		second_moment: starts[2]}
	err := b.block(ctx, func() C.ddp_status { return call(raw) })
	state.Updates = int64(raw.updates)
	return err
}

// GatherState returns a tensor's whole state on every rank. It is collective, between steps.
func GatherState[T float32 | float64](ctx context.Context, b *Buckets,
	index int) (OptimizerState[T], error) {
	whole, err := b.Parameter(index)
	if err != nil {
		return OptimizerState[T]{}, b.refuse(err)
	}
	state := OptimizerState[T]{0, make([]T, whole.count), make([]T, whole.count),
		make([]T, whole.count)}
	err = moveState(ctx, b, whole, &state, func(raw *C.ddp_optimizer_state) C.ddp_status {
		return C.ddp_buckets_gather_state(b.handle, narrow(index), raw)
	})
	return state, err
}

// LoadState takes a state from any number of ranks and any strategy. It is collective, between
// steps, and all ranks give the same. An empty moment is zero, and an empty master leaves the
// parameter as it is.
func LoadState[T float32 | float64](ctx context.Context, b *Buckets, index int,
	state OptimizerState[T]) error {
	whole, err := b.Parameter(index)
	if err != nil {
		return b.refuse(err)
	}
	return moveState(ctx, b, whole, &state, func(raw *C.ddp_optimizer_state) C.ddp_status {
		return C.ddp_buckets_load_state(b.handle, narrow(index), raw)
	})
}

// StateBytes returns this rank's memory for the built-in optimizers' state so far.
func (b *Buckets) StateBytes() (int, error) {
	bytes := 0
	err := b.alone(func() error {
		bytes = int(C.ddp_buckets_state_bytes(b.handle))
		return nil
	})
	return bytes, err
}
