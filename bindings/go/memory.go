package ddp

// #include "bridge.h"
import "C"

import (
	"math"
	"sync/atomic"
	"unsafe"
)

// Memory is an allocation that its communicator's collectives reduce where it lies. It is outside
// Go's heap, and outlives the communicator.
type Memory[T Element] struct {
	data  atomic.Pointer[T]
	count int
}

// Alloc returns count zeroed elements of memory that the ranks of a host share.
func Alloc[T Element](c *Comm, count int) (*Memory[T], error) {
	return allocate[T](c, count, C.DDP_DEVICE_HOST, 0)
}

// AllocOnDevice returns memory on a GPU. The host must not touch the elements of its slice.
func AllocOnDevice[T Element](c *Comm, count, device int) (*Memory[T], error) {
	return allocate[T](c, count, C.DDP_DEVICE_CUDA, device)
}

func allocate[T Element](c *Comm, count int, kind C.ddp_device_type, device int) (*Memory[T], error) {
	size := int(unsafe.Sizeof(T(0)))
	if count < 0 || count > math.MaxInt/size {
		return nil, failf(ErrArgument, "Alloc: count is %d. Give one from 0 to what fits in memory.",
			count)
	}
	options := C.ddp_mem_options{struct_size: C.sizeof_ddp_mem_options,
		device_type: kind, device_index: narrow(device)}
	var data unsafe.Pointer
	err := c.try(func() C.ddp_status {
		return C.ddp_mem_alloc(c.handle, C.size_t(count*size), &options, &data)
	})
	if err != nil {
		return nil, err
	}
	m := &Memory[T]{count: count}
	m.data.Store((*T)(data))
	return m, nil
}

// Slice returns the elements, or nil after Free.
func (m *Memory[T]) Slice() []T {
	if m != nil {
		if data := m.data.Load(); data != nil {
			return unsafe.Slice(data, m.count)
		}
	}
	return nil
}

// Free releases the memory. As after syscall.Munmap, no slice of it may be used any more, nor by
// pending work. Freeing twice does nothing.
func (m *Memory[T]) Free() error {
	if m == nil {
		return nil
	}
	return try(func() C.ddp_status { return C.ddp_mem_free(unsafe.Pointer(m.data.Swap(nil))) })
}
