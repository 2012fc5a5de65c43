package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"runtime/cgo"
	"sync"
	"sync/atomic"
	"unsafe"
)

// Buckets is a set of gradients that are reduced in the background as they become ready.
//
// Once: Declare each tensor, and Commit. For each step: Begin, Ready for each gradient, and Finish.
// Several goroutines may call Ready and look up regions at once; other calls that overlap get
// ErrState.
type Buckets struct {
	gate          gate
	handle        *C.ddp_buckets
	comm          *Comm
	options       BucketOptions
	self          cgo.Handle // for the callbacks; it also keeps the pins until Close
	callbackError atomic.Pointer[error]
	declared      atomic.Int64

	turn       sync.RWMutex // guards the library's side of the set, and what follows
	registered loan
	watched    map[int]*loan
}

// BucketOptions are as ddp_buckets_options. Zero means the default.
type BucketOptions struct {
	BucketBytes int
	// OnBucket runs on a thread of the library's when a bucket holds its result. It must neither
	// wait for the step nor close the set. A panic aborts the communicator.
	OnBucket      func(bucket int)
	Compression   DType
	ErrorFeedback bool
	// Reduce takes the place of the library's reduction, and leaves the ranks' sum in the bucket.
	// It may communicate through ReduceComm. An error or a panic fails the set's communicator.
	Reduce     func(bucket Region) error
	ReduceComm *Comm
	OnDevice   bool // the gradients lie on the GPU with the index Device
	Device     int
	Strategy   Strategy
	// Staleness is by how many updates a parameter server's worker may be ahead of the slowest.
	// 0 is synchronous training, and -1 sets no bound.
	Staleness int
	// Servers has the dedicated servers' addresses, with commas between. SharedServers is how many
	// ranks run a parameter server too, or -1 for none.
	Servers       string
	SharedServers int
}

// NewBuckets makes an empty set, which must be closed. Options may be nil.
func NewBuckets(c *Comm, options *BucketOptions) (*Buckets, error) {
	b := &Buckets{comm: c, watched: map[int]*loan{}}
	if options != nil {
		b.options = *options
	}
	o := &b.options
	if o.BucketBytes < 0 {
		return nil, failf(ErrArgument, "NewBuckets: BucketBytes is %d. Give 0 or more.", o.BucketBytes)
	}
	var lent loan
	defer lent.end()
	chosen := C.ddp_buckets_options{struct_size: C.sizeof_ddp_buckets_options,
		bucket_bytes: C.size_t(o.BucketBytes), compression: C.ddp_dtype(o.Compression),
		error_feedback: flag(o.ErrorFeedback), device_type: b.deviceType(),
		device_index: narrow(o.Device), strategy: C.ddp_strategy(o.Strategy),
		staleness: narrow(o.Staleness), servers: lent.text(o.Servers),
		shared_servers: C.int64_t(o.SharedServers)}
	if o.ReduceComm != nil {
		if err := o.ReduceComm.enter(); err != nil {
			return nil, err
		}
		defer o.ReduceComm.gate.leave()
		chosen.reduce_comm = o.ReduceComm.handle
	}
	b.self = cgo.NewHandle(b)
	var handle *C.ddp_buckets
	err := c.try(func() C.ddp_status {
		return C.bridge_buckets_create(c.handle, chosen, C.uintptr_t(b.self), o.OnBucket != nil,
			o.Reduce != nil, &handle)
	})
	if err != nil {
		b.self.Delete()
		return nil, err
	}
	b.handle = handle
	return b, nil
}

func (b *Buckets) deviceType() C.ddp_device_type {
	if b.options.OnDevice {
		return C.DDP_DEVICE_CUDA
	}
	return C.DDP_DEVICE_HOST
}

// Close frees the set and its memory, after which no slice of it may be used. In mid-step it aborts
// the communicator. Closing twice does nothing.
func (b *Buckets) Close() error {
	if b == nil || b.handle == nil || !b.gate.close() {
		return nil
	}
	err := try(func() C.ddp_status { return C.ddp_buckets_destroy(b.handle) })
	b.registered.end()
	for _, lent := range b.watched {
		lent.end()
	}
	b.self.Delete()
	return err
}

// explain gives an error the cause that a callback has left.
func (b *Buckets) explain(err error) error {
	if b == nil || err == nil {
		return err
	}
	if cause := b.callbackError.Load(); cause != nil {
		return because(err, *cause)
	}
	return err
}

func (b *Buckets) enter() error {
	if b == nil || b.handle == nil || !b.gate.enter() {
		return closedError("bucket set")
	}
	return nil
}

func overlapError() error {
	return failf(ErrState, "Another goroutine is using the bucket set. Only Ready and the look-up "+
		"of regions may overlap, so wait for the others to return.")
}

// alone runs what no other call on the set may overlap, but for look-ups.
func (b *Buckets) alone(run func() error) error {
	if err := b.enter(); err != nil {
		return err
	}
	defer b.gate.leave()
	if !b.turn.TryLock() {
		return overlapError()
	}
	defer b.turn.Unlock()
	return b.explain(run())
}

func (b *Buckets) try(call func() C.ddp_status) error {
	return b.alone(func() error { return try(call) })
}

func (b *Buckets) block(ctx context.Context, call func() C.ddp_status) error {
	return b.alone(func() error {
		if err := b.comm.admit(ctx); err != nil {
			return err
		}
		return block(ctx, &b.gate, call)
	})
}

// Declare adds a gradient that lives in a bucket, which is the fastest, and returns its index.
// Declare in the order of the forward pass.
func (b *Buckets) Declare(name string, count int, dtype DType) (int, error) {
	if count < 0 {
		return -1, failf(ErrArgument, "Declare: count is %d. Give 0 or more.", count)
	}
	return b.Register(Tensor{name: name, count: count, dtype: dtype})
}

// Register adds a gradient that lives in the caller's slice, at the cost of two copies a step. The
// slice stays pinned until Close.
func (b *Buckets) Register(gradient Tensor) (int, error) {
	index := C.int32_t(-1)
	err := b.try(func() C.ddp_status {
		if gradient.data == nil {
			gradient.device = b.deviceType()
		}
		status := C.ddp_buckets_declare(b.handle, b.registered.tensors(gradient), &index)
		if status == C.DDP_OK {
			b.declared.Add(1)
		}
		return status
	})
	return int(index), err
}

// Commit checks that all ranks have declared the same, and allocates the buckets. It is collective.
func (b *Buckets) Commit(ctx context.Context) error {
	return b.block(ctx, func() C.ddp_status { return C.ddp_buckets_commit(b.handle) })
}

// Count returns the number of buckets, or -1 unless the set is committed and open.
func (b *Buckets) Count() int {
	if b.enter() != nil {
		return -1
	}
	defer b.gate.leave()
	return int(C.ddp_buckets_count(b.handle))
}

// A Region is a place in a set's memory, which lives until the set is closed. See [View].
type Region struct {
	DType  DType
	Bucket int
	Stream uintptr // for a Reduce function on a GPU
	data   unsafe.Pointer
	count  int
	dtype  DType // View does not rely on a field that the caller can change
}

func regionOf(r *C.ddp_region) Region {
	return Region{DType(r.dtype), int(r.bucket), uintptr(r.stream), r.data, int(r.count),
		DType(r.dtype)}
}

// View returns a region's elements, which must be of type T.
func View[T Element](r Region) ([]T, error) {
	if r.count == 0 {
		return nil, nil
	}
	if asked := DTypeOf[T](); asked != r.dtype {
		return nil, failf(ErrArgument, "The region holds %v, not %v. Ask for that type.", r.dtype, asked)
	}
	return unsafe.Slice((*T)(r.data), r.count), nil
}

// Gradient returns where a tensor of a committed set lies in its bucket.
func Gradient[T Element](b *Buckets, index int) ([]T, error) {
	region, err := b.Gradient(index)
	if err != nil {
		return nil, err
	}
	return View[T](region)
}

// lookUp takes no turn, since hooks need regions while Finish blocks.
func (b *Buckets) lookUp(call func(*C.ddp_region) C.ddp_status) (Region, error) {
	if err := b.enter(); err != nil {
		return Region{}, err
	}
	defer b.gate.leave()
	region := C.ddp_region{struct_size: C.sizeof_ddp_region}
	err := try(func() C.ddp_status { return call(&region) })
	return regionOf(&region), err
}

// Gradient returns the region of a tensor's gradient, whatever its type.
func (b *Buckets) Gradient(index int) (Region, error) {
	return b.lookUp(func(r *C.ddp_region) C.ddp_status {
		return C.ddp_buckets_gradient(b.handle, narrow(index), r)
	})
}

// Bucket returns a whole bucket, with the zeros that pad its tensors.
func (b *Buckets) Bucket(index int) (Region, error) {
	return b.lookUp(func(r *C.ddp_region) C.ddp_status {
		return C.ddp_buckets_bucket(b.handle, narrow(index), r)
	})
}

// Residual returns what error feedback will add to a tensor's next gradient. It is valid until the
// next Begin, and empty if the tensor is not compressed.
func (b *Buckets) Residual(index int) (Region, error) {
	return b.lookUp(func(r *C.ddp_region) C.ddp_status {
		return C.ddp_buckets_residual(b.handle, narrow(index), r)
	})
}

// Watch has the steps compare samples of a tensor's parameter between the ranks. The parameter
// stays pinned until it is replaced, by the zero Tensor if it is not to be watched any more.
func (b *Buckets) Watch(index int, parameter Tensor) error {
	return b.try(func() C.ddp_status {
		lent := new(loan)
		status := C.bridge_buckets_watch(b.handle, narrow(index), lent.pin(parameter.data),
			C.size_t(parameter.count*parameter.dtype.Size()))
		if status == C.DDP_OK {
			lent, b.watched[index] = b.watched[index], lent
		}
		if lent != nil {
			lent.end()
		}
		return status
	})
}

// NextWatched returns the only tensor whose parameter the next Begin may read, or -1.
func (b *Buckets) NextWatched() (int, error) {
	index := -1
	err := b.alone(func() error {
		index = int(C.ddp_buckets_next_watched(b.handle))
		return nil
	})
	return index, err
}

// SetStream says where the gradients of a set on a GPU become ready, and where the result arrives.
func (b *Buckets) SetStream(stream uintptr) error {
	return b.try(func() C.ddp_status {
		return C.bridge_buckets_set_stream(b.handle, C.uintptr_t(stream))
	})
}
