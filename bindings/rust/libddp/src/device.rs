//! CUDA memory, by raw pointers.
//!
//! Rust cannot see when a device has finished with a buffer, so these calls are `unsafe`. For groups
//! and passes over tensors on a device, use [`sys`] with [`Stream::options`].

use std::ffi::c_void;
use std::ptr;

use crate::boundary::{c_index, text};
use crate::buckets::elements;
use crate::call::Call;
use crate::error::check;
use crate::library::check_version;
use crate::{Buckets, Communicator, Element, Float, Gradient, Result, Scaler, Work, sys};

/// What the library found of CUDA. Each text says what was found, or why nothing was.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct DeviceInfo {
    pub device_count: usize,
    pub driver_version: i32,
    pub nccl_version: i32,
    pub has_kernels: bool,
    pub driver: String,
    pub nccl: String,
    pub kernels: String,
}

/// Loads the driver and NCCL. That either is missing is no error.
pub fn info() -> Result<DeviceInfo> {
    check_version()?;
    let mut raw = sys::ddp_device_info::default();
    // SAFETY: the struct has its size, and gets strings that live for ever.
    unsafe {
        check(sys::ddp_get_device_info(sys::DDP_DEVICE_CUDA, &mut raw))?;
        Ok(DeviceInfo {
            device_count: raw.device_count as usize,
            driver_version: raw.driver_version,
            nccl_version: raw.transport_version,
            has_kernels: raw.has_kernels != 0,
            driver: text(raw.driver),
            nccl: text(raw.transport),
            kernels: text(raw.kernels),
        })
    }
}

/// A communicator's calls on one stream of one device.
///
/// # Safety
/// Each call needs the stream to be alive. Its buffers are that device's memory, and stay valid and
/// otherwise unused until the stream has passed the call, or its [`Work`] has completed.
pub struct Stream<'a> {
    comm: &'a Communicator,
    options: sys::ddp_call_options,
}

impl Stream<'_> {
    /// The device, the stream, and the communicator's label and timeout.
    pub fn options(&self) -> &sys::ddp_call_options {
        &self.options
    }

    pub(crate) fn call(&self, name: &'static str) -> Call<'_> {
        Call { options: &self.options, ..Call::blocking(self.comm, name) }
    }
}

/// Zeroed memory of a device. Dropping it waits for the device.
#[derive(Debug)]
pub struct DeviceMemory<T>(*mut [T]);

// SAFETY: any thread may free it.
unsafe impl<T: Element> Send for DeviceMemory<T> {}

impl<T> DeviceMemory<T> {
    /// Where it lies. The host cannot read it there.
    pub fn as_raw(&self) -> *mut [T] {
        self.0
    }
}

impl<T> Drop for DeviceMemory<T> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and calls that use it promised to end first.
        unsafe { sys::ddp_mem_free(self.0.cast()) };
    }
}

impl Communicator {
    /// Calls on a `CUstream` of this device. Null is the default stream.
    pub fn on_stream(&self, device: usize, stream: *mut c_void) -> Stream<'_> {
        let (device_type, device_index) = (sys::DDP_DEVICE_CUDA, c_index(device));
        let options =
            sys::ddp_call_options { device_type, device_index, stream, ..self.call_options() };
        Stream { comm: self, options }
    }

    /// Allocates `count` zeros on a device.
    pub fn alloc_on_device<T: Element>(
        &self,
        device: usize,
        count: usize,
    ) -> Result<DeviceMemory<T>> {
        let (device_type, device_index) = (sys::DDP_DEVICE_CUDA, c_index(device));
        let options = sys::ddp_mem_options { device_type, device_index, ..Default::default() };
        self.allocate(count, &options).map(DeviceMemory)
    }

    /// Collective. Connects the ranks' devices now, which the first collective would do otherwise.
    pub fn attach_device(&self, device: usize) -> Result<()> {
        let index = c_index(device);
        // SAFETY: the handle is alive.
        check(unsafe { sys::ddp_comm_attach_device(self.raw, sys::DDP_DEVICE_CUDA, index) })
    }

    /// `"nccl"`, `"staged"` through the host, or empty before the devices are attached.
    pub fn device_transport(&self) -> String {
        // SAFETY: the name lives for ever.
        unsafe { text(sys::ddp_comm_device_transport(self.raw)) }
    }

    /// Blocks until the device has finished all that this rank has submitted.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        check(unsafe { sys::ddp_comm_synchronize(self.raw) })
    }
}

impl Work<()> {
    /// Makes a stream wait for this work, so that the host need not.
    ///
    /// # Safety
    /// The stream is alive, and belongs to the work's device.
    pub unsafe fn wait_on_stream(&mut self, stream: *mut c_void) -> Result<()> {
        if self.raw.is_null() {
            return self.test().map(drop);
        }
        // SAFETY: the handle is alive, and the stream is the caller's promise.
        match unsafe { sys::ddp_work_wait_on_stream(self.raw, stream) } {
            sys::DDP_PENDING => Err(crate::work::interrupted()),
            status => check(status),
        }
    }
}

impl Buckets {
    /// Where a gradient lies, on the host or on a device, for as long as the set lives.
    pub fn gradient_ptr<T: Float>(&self, gradient: Gradient<T>) -> Result<*mut [T]> {
        self.region(gradient).map(elements)
    }

    /// Where a whole bucket lies, with the zeros that pad its tensors.
    pub fn bucket_region(&self, bucket: usize) -> Result<sys::ddp_region> {
        let mut region = sys::ddp_region::default();
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_buckets_bucket(self.raw, c_index(bucket), &mut region) })?;
        Ok(region)
    }

    /// Sets the stream of a set on a device.
    ///
    /// # Safety
    /// The stream belongs to that device, and lives as long as the set uses it.
    pub unsafe fn set_stream(&mut self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { sys::ddp_buckets_set_stream(self.raw, stream) })
    }

    /// Where a set on a device keeps its statistics, for as long as it lives.
    pub fn device_statistics(&self) -> Result<*mut sys::ddp_device_statistics> {
        let mut statistics = ptr::null_mut();
        // SAFETY: the handle is alive.
        check(unsafe { sys::ddp_buckets_device_statistics(self.raw, &mut statistics) })?;
        Ok(statistics)
    }
}

impl Scaler {
    /// Moves the scaler to the stream's device for good, and gives where the scale lies there.
    ///
    /// # Safety
    /// The stream is alive, and the scaler will outlive the work on the device that reads it.
    pub unsafe fn move_to_device(&mut self, stream: &Stream) -> Result<*const f32> {
        let mut scale = ptr::null();
        // SAFETY: the caller's promise.
        check(unsafe { sys::ddp_scaler_move(self.0, &stream.options, &mut scale) })?;
        Ok(scale)
    }

    /// Counts a step in the stream.
    ///
    /// # Safety
    /// As for [`Stream`], with the statistics as the buffer.
    pub unsafe fn update_on_device(
        &mut self,
        statistics: *const sys::ddp_device_statistics,
        stream: &Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { sys::ddp_scaler_update_on_device(self.0, statistics, &stream.options) })
    }
}
