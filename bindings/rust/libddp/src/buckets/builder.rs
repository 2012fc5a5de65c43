//! A bucket set up to its commit, and the callbacks that it keeps.

use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::{Buckets, Gradient, elements};
use crate::boundary::{c_index, c_name, c_remark, contain};
use crate::error::check;
use crate::{Communicator, Dtype, Error, ErrorKind, Float, FloatSlice, Result, Strategy, sys};

type Reduce = dyn FnMut(&Communicator, FloatSlice) -> Result<()> + Send;

#[derive(Default)]
pub struct Hooks {
    on_bucket: Option<Box<dyn Fn(usize) + Send + Sync>>,
    reduce: Option<(Communicator, Mutex<Box<Reduce>>)>,
    pub has_panicked: AtomicBool,
    /// The library learns only the status of a failed `reduce`.
    pub reduce_error: Mutex<Option<Error>>,
}

/// Collects the options and tensors of a set of [`Buckets`]. All ranks give the same.
#[must_use]
pub struct BucketsBuilder<'a> {
    comm: &'a Communicator,
    id: u64,
    options: sys::ddp_buckets_options,
    hooks: Hooks,
    servers: Option<String>,
    tensors: Vec<(CString, usize, Dtype)>,
}

impl Communicator {
    /// Starts to describe a set of gradient buckets.
    pub fn buckets(&self) -> BucketsBuilder<'_> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        BucketsBuilder {
            comm: self,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            options: Default::default(),
            hooks: Hooks::default(),
            servers: None,
            tensors: Vec::new(),
        }
    }
}

impl BucketsBuilder<'_> {
    /// A bucket's size, unless one tensor is larger.
    pub fn bucket_bytes(mut self, bytes: usize) -> Self {
        self.options.bucket_bytes = bytes;
        self
    }

    /// Sends `f32` buckets between hosts or devices as `T`, which is `Bf16` or `F16`. With error
    /// feedback, what that rounds away is added to the next step.
    pub fn compression<T: Float>(mut self, error_feedback: bool) -> Self {
        self.options.compression = T::DTYPE.0;
        self.options.error_feedback = error_feedback.into();
        self
    }

    /// Chooses who sums the gradients, and who updates the parameters.
    pub fn strategy(mut self, strategy: Strategy) -> Self {
        (self.options.strategy, self.options.staleness) = strategy.parts();
        self
    }

    /// The dedicated servers' addresses, with commas between, in place of `LIBDDP_SERVERS`.
    pub fn servers(mut self, addresses: &str) -> Self {
        self.servers = Some(addresses.to_owned());
        self
    }

    /// How many ranks, from 0 on, run a parameter server too.
    pub fn shared_servers(mut self, count: usize) -> Self {
        self.options.shared_servers = if count == 0 { -1 } else { c_index(count).into() };
        self
    }

    /// Puts the buckets on a CUDA device: see [`device`](crate::device).
    pub fn on_device(mut self, index: usize) -> Self {
        self.options.device_type = sys::DDP_DEVICE_CUDA;
        self.options.device_index = c_index(index);
        self
    }

    /// Runs on the library's thread with the index of each bucket that has its result. It must not
    /// wait for the step or drop the set. A panic becomes the error of this rank's step result.
    pub fn on_bucket(mut self, hook: impl Fn(usize) + Send + Sync + 'static) -> Self {
        self.hooks.on_bucket = Some(Box::new(hook));
        self
    }

    /// Replaces the reduction, on the host. `reduce` gets this rank's weighted bucket, and leaves
    /// the sum there, with the same bits on all ranks. It communicates through `comm`, which is
    /// split off for it. An error or a panic fails the step on every rank.
    pub fn reduce(
        mut self,
        comm: Communicator,
        reduce: impl FnMut(&Communicator, FloatSlice) -> Result<()> + Send + 'static,
    ) -> Self {
        self.hooks.reduce = Some((comm, Mutex::new(Box::new(reduce))));
        self
    }

    /// Adds a tensor, best in the order of the forward pass.
    pub fn declare<T: Float>(&mut self, name: &str, count: usize) -> Gradient<T> {
        self.tensors.push((c_remark(name), count, T::DTYPE));
        Gradient { set: self.id, index: self.tensors.len() - 1, element: PhantomData }
    }

    /// Collective. Checks that all ranks declared the same, and allocates the buckets.
    pub fn commit(self) -> Result<Buckets> {
        let comm = self.comm;
        let mut set = self.create().map_err(|error| comm.refuse(error))?;
        // SAFETY: the handle is alive.
        check(unsafe { sys::ddp_buckets_commit(set.raw) })?;
        for index in 0..set.is_lent.len() {
            let mut region = sys::ddp_region::default();
            // SAFETY: the struct has its size.
            check(unsafe { sys::ddp_buckets_gradient(set.raw, c_index(index), &mut region) })?;
            set.regions.push(region);
        }
        Ok(set)
    }

    fn create(self) -> Result<Buckets> {
        let (mut options, hooks) = (self.options, Arc::new(self.hooks));
        let user = Arc::as_ptr(&hooks).cast_mut().cast();
        let servers = self.servers.map(|list| c_name(list, "The list of servers")).transpose()?;
        options.servers = servers.as_ref().map_or(ptr::null(), |list| list.as_ptr());
        let is_on_device = options.device_type != sys::DDP_DEVICE_HOST;
        if hooks.on_bucket.is_some() {
            options.on_bucket = Some(on_bucket);
            options.on_bucket_user = user;
        }
        if let Some((comm, _)) = &hooks.reduce {
            if is_on_device {
                return Err(Error::argument("reduce takes slices, so it needs a set on the host."));
            }
            options.reduce = Some(reduce);
            options.reduce_user = user;
            options.reduce_comm = comm.raw;
        }
        let mut set = Buckets {
            raw: ptr::null_mut(),
            id: self.id,
            is_on_device,
            is_in_step: false,
            is_lent: vec![false; self.tensors.len()],
            regions: Vec::new(),
            hooks,
        };
        // SAFETY: the set keeps the hooks until it is destroyed.
        check(unsafe { sys::ddp_buckets_create(self.comm.raw, &options, &mut set.raw) })?;
        for (name, count, dtype) in &self.tensors {
            let tensor = sys::ddp_tensor {
                name: name.as_ptr(),
                count: *count,
                dtype: dtype.0,
                device_type: options.device_type,
                ..Default::default()
            };
            // SAFETY: the name is copied, and no memory is registered.
            check(unsafe { sys::ddp_buckets_declare(set.raw, &tensor, ptr::null_mut()) })?;
        }
        Ok(set)
    }
}

unsafe extern "C" fn on_bucket(user: *mut c_void, bucket: i32) {
    // SAFETY: the set keeps its hooks.
    let hooks = unsafe { &*user.cast::<Hooks>() };
    if contain(|| hooks.on_bucket.as_ref().map(|hook| hook(bucket as usize))).is_none() {
        hooks.has_panicked.store(true, Ordering::Relaxed);
    }
}

unsafe extern "C" fn reduce(user: *mut c_void, bucket: *const sys::ddp_region) -> sys::ddp_status {
    // SAFETY: the set keeps its hooks. It is on the host, and lends out no ready gradient.
    let (hooks, values) = unsafe {
        let values = match (*bucket).dtype {
            sys::DDP_FLOAT32 => FloatSlice::F32(&mut *elements(&*bucket)),
            sys::DDP_FLOAT64 => FloatSlice::F64(&mut *elements(&*bucket)),
            sys::DDP_FLOAT16 => FloatSlice::F16(&mut *elements(&*bucket)),
            sys::DDP_BFLOAT16 => FloatSlice::Bf16(&mut *elements(&*bucket)),
            _ => return sys::DDP_ERROR_UNSUPPORTED,
        };
        (&*user.cast::<Hooks>(), values)
    };
    let Some((comm, reduce)) = &hooks.reduce else { return sys::DDP_ERROR_STATE };
    let outcome = contain(|| reduce.lock().unwrap_or_else(PoisonError::into_inner)(comm, values))
        .unwrap_or_else(|| Err(Error::new(ErrorKind::System, "panicked")));
    let Err(error) = outcome else { return sys::DDP_OK };
    let status = error.status();
    *hooks.reduce_error.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
    status
}
