package ddp

// #include "bridge.h"
import "C"

import (
	"context"
	"unsafe"
)

// A Stream is a place in the order of a GPU's work.
type Stream struct {
	Device int     // the index among the visible CUDA devices
	Handle uintptr // a CUstream or cudaStream_t; 0 is the legacy default stream
}

// On returns the call for slices that lie on the stream's device, such as those of AllocOnDevice or
// of unsafe.Slice over a CUDA allocation. Run then only puts the call into the stream.
func (c Call) On(stream Stream) Call {
	c.numbers.device_type = C.DDP_DEVICE_CUDA
	c.numbers.device_index = narrow(stream.Device)
	c.numbers.stream = C.uintptr_t(stream.Handle)
	return c
}

// DeviceStatistics points to a ddp_device_statistics in a GPU's memory.
type DeviceStatistics unsafe.Pointer

// DeviceInfo says what was found of the CUDA driver, NCCL and the kernels, or why nothing was.
type DeviceInfo struct {
	Count, DriverVersion, TransportVersion int
	HasKernels                             bool
	Driver, Transport, Kernels             string
}

// GetDeviceInfo loads the driver and NCCL. That either is missing is no error.
func GetDeviceInfo() (DeviceInfo, error) {
	d := C.ddp_device_info{struct_size: C.sizeof_ddp_device_info}
	err := try(func() C.ddp_status { return C.ddp_get_device_info(C.DDP_DEVICE_CUDA, &d) })
	return DeviceInfo{int(d.device_count), int(d.driver_version), int(d.transport_version),
		d.has_kernels != 0, C.GoString(d.driver), C.GoString(d.transport), C.GoString(d.kernels)}, err
}

// AttachDevice connects the ranks' GPUs, as the first collective on one would. It is collective.
func (c *Comm) AttachDevice(ctx context.Context, device int) error {
	return c.block(ctx, func() C.ddp_status {
		return C.ddp_comm_attach_device(c.handle, C.DDP_DEVICE_CUDA, narrow(device))
	})
}

// DeviceTransport returns "nccl", "staged", or "" before the devices are attached.
func (c *Comm) DeviceTransport() string {
	if c.enter() != nil {
		return ""
	}
	defer c.gate.leave()
	return C.GoString(C.ddp_comm_device_transport(c.handle))
}

// Synchronize blocks until the GPU has finished this rank's calls.
func (c *Comm) Synchronize(ctx context.Context) error {
	return c.block(ctx, func() C.ddp_status { return C.ddp_comm_synchronize(c.handle) })
}

// options returns call options in C memory, for the host if the stream is nil.
func (l *loan) options(stream *Stream) *C.ddp_call_options {
	options := (*C.ddp_call_options)(l.allocate(C.sizeof_ddp_call_options))
	options.struct_size = C.sizeof_ddp_call_options
	if stream != nil {
		options.device_type, options.device_index = C.DDP_DEVICE_CUDA, narrow(stream.Device)
		C.bridge_set_stream(options, C.uintptr_t(stream.Handle))
	}
	return options
}
