package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"unsafe"
)

// A Tensor is a named slice of any element type.
type Tensor struct {
	name   string
	data   *C.char
	count  int
	dtype  DType
	device C.ddp_device_type
}

// TensorOf refers to the values, and does not copy them.
func TensorOf[T Element](name string, values []T) Tensor {
	return Tensor{name: name, data: addressOf(values), count: len(values), dtype: DTypeOf[T]()}
}

// OnDevice returns the tensor, marked as lying on a GPU.
func (t Tensor) OnDevice() Tensor {
	t.device = C.DDP_DEVICE_CUDA
	return t
}

// tensors returns a list in C memory, and pins what it points to.
func (l *loan) tensors(tensors ...Tensor) *C.ddp_tensor {
	first := (*C.ddp_tensor)(l.allocate(len(tensors) * C.sizeof_ddp_tensor))
	list := unsafe.Slice(first, len(tensors))
	for i, t := range tensors {
		list[i] = C.ddp_tensor{struct_size: C.sizeof_ddp_tensor, name: l.text(t.name),
			count: C.size_t(t.count), dtype: C.ddp_dtype(t.dtype), device_type: t.device,
			data: unsafe.Pointer(l.pin(t.data))}
	}
	return first
}

// CheckReplicas compares every byte of the tensors between the ranks. It is collective. A
// difference gives ErrMismatch, and the communicator lives on.
func (c *Comm) CheckReplicas(ctx context.Context, tensors ...Tensor) error {
	var lent loan
	defer lent.end()
	list := lent.tensors(tensors...)
	return c.block(ctx, func() C.ddp_status {
		return C.ddp_check_replicas(c.handle, list, C.size_t(len(tensors)))
	})
}

// Statistics describe some tensors' values.
type Statistics struct {
	SumOfSquares, MaxAbs float64
	NotFinite            bool
	// Where the first value that is not finite lies, or -1 for what is not known.
	Tensor, Rank int
	Name         string
}

func (s Statistics) toC() *C.ddp_statistics {
	c := &C.ddp_statistics{struct_size: C.sizeof_ddp_statistics,
		sum_of_squares: C.double(s.SumOfSquares), max_abs: C.double(s.MaxAbs),
		not_finite: C.int64_t(flag(s.NotFinite)), tensor: narrow(s.Tensor), rank: narrow(s.Rank)}
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&c.name[0])), len(c.name)-1), s.Name)
	return c
}

func statisticsOf(c *C.ddp_statistics) Statistics {
	return Statistics{float64(c.sum_of_squares), float64(c.max_abs), c.not_finite != 0,
		int(c.tensor), int(c.rank), C.GoString(&c.name[0])}
}

// CombineStatistics returns the statistics of all ranks' tensors together. It is collective.
func (c *Comm) CombineStatistics(ctx context.Context, own Statistics) (Statistics, error) {
	all := own.toC()
	err := c.block(ctx, func() C.ddp_status { return C.ddp_combine_statistics(c.handle, all) })
	return statisticsOf(all), err
}

// A Clip is a way to limit values.
type Clip int32

// The ways to clip.
const (
	ClipNorm2        Clip = C.DDP_CLIP_NORM_2
	ClipNormInfinity Clip = C.DDP_CLIP_NORM_INFINITY
	ClipValue        Clip = C.DDP_CLIP_VALUE
)

// A Pass makes one local pass over floating-point tensors. The zero Pass works on the host.
type Pass struct {
	Unscale *Scaler // the factor is divided by its scale
	Stream  *Stream // for tensors on a GPU
	// Statistics, on that GPU, are written or read in place of those on the host, so that the host
	// does not wait. The methods then return empty ones.
	Statistics DeviceStatistics
}

func (p Pass) run(statistics Statistics,
	call func(*loan, *C.ddp_statistics, *C.ddp_call_options) C.ddp_status) (Statistics, error) {
	var lent loan
	defer lent.end()
	options := lent.options(p.Stream)
	options.device_statistics = (*C.ddp_device_statistics)(p.Statistics)
	if p.Unscale != nil {
		if err := p.Unscale.enter(); err != nil {
			return Statistics{}, err
		}
		defer p.Unscale.lock.Unlock()
		options.unscale = p.Unscale.handle
	}
	if p.Statistics != nil {
		return Statistics{}, try(func() C.ddp_status { return call(&lent, nil, options) })
	}
	onHost := statistics.toC()
	err := try(func() C.ddp_status { return call(&lent, onHost, options) })
	return statisticsOf(onHost), err
}

// Scale multiplies the tensors in place, and describes the result. A factor of 1 only reads them.
func (p Pass) Scale(tensors []Tensor, factor float64) (Statistics, error) {
	return p.run(Statistics{}, func(l *loan, s *C.ddp_statistics, o *C.ddp_call_options) C.ddp_status {
		return C.ddp_tensors_scale(l.tensors(tensors...), C.size_t(len(tensors)), C.double(factor),
			s, o)
	})
}

// Copy sets out[i] to factor * in[i]. The types may differ among float32, F16 and BF16.
func (p Pass) Copy(in, out []Tensor, factor float64) (Statistics, error) {
	if err := checkLength("Copy", "out", len(out), len(in)); err != nil {
		return Statistics{}, err
	}
	return p.run(Statistics{}, func(l *loan, s *C.ddp_statistics, o *C.ddp_call_options) C.ddp_status {
		return C.ddp_tensors_copy(l.tensors(in...), l.tensors(out...), C.size_t(len(in)),
			C.double(factor), s, o)
	})
}

// Add adds factor * in[i] to out[i]; otherwise it is as Copy.
func (p Pass) Add(in, out []Tensor, factor float64) (Statistics, error) {
	if err := checkLength("Add", "out", len(out), len(in)); err != nil {
		return Statistics{}, err
	}
	return p.run(Statistics{}, func(l *loan, s *C.ddp_statistics, o *C.ddp_call_options) C.ddp_status {
		return C.ddp_tensors_add(l.tensors(in...), l.tensors(out...), C.size_t(len(in)),
			C.double(factor), s, o)
	})
}

// Clip limits the tensors by statistics, which may cover more than these tensors.
func (p Pass) Clip(tensors []Tensor, kind Clip, limit float64, by Statistics) error {
	_, err := p.run(by, func(l *loan, s *C.ddp_statistics, o *C.ddp_call_options) C.ddp_status {
		return C.ddp_tensors_clip(l.tensors(tensors...), C.size_t(len(tensors)), C.ddp_clip(kind),
			C.double(limit), s, o)
	})
	return err
}
