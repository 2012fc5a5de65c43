//! The steps of a bucket set.

mod builder;
mod parameters;

use std::marker::PhantomData;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::{fmt, ptr, slice};

pub use builder::BucketsBuilder;
pub use parameters::Shard;

use crate::boundary::{c_index, index};
use crate::error::check;
use crate::tensors::{Clip, Statistics, Tensor};
use crate::{Bf16, Error, ErrorKind, Float, Result, Scaler, Work, sys};

/// Names a tensor of one set of [`Buckets`].
#[derive(Clone, Copy, Debug)]
pub struct Gradient<T> {
    set: u64,
    index: usize,
    element: PhantomData<T>,
}

impl<T> Gradient<T> {
    /// Its place in the order of declaration, from 0.
    pub fn index(&self) -> usize {
        self.index
    }
}

/// With `B` a rank's gradient, a step gives `sum(multiplier * B) / (loss_scale * sum(weight))`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Terms {
    /// A rank of weight 0 is left out, and still gets the result.
    pub weight: f64,
    pub multiplier: f64,
    pub loss_scale: f64,
}

impl Terms {
    /// For the gradient of a mean loss over this many samples.
    pub fn mean_of(samples: usize) -> Self {
        Self { multiplier: samples as f64, ..Self::sum_of(samples) }
    }

    /// For the gradient of a summed loss over this many samples.
    pub fn sum_of(samples: usize) -> Self {
        Self { weight: samples as f64, multiplier: 1.0, loss_scale: 1.0 }
    }
}

/// How a step went; the same on every rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepResult {
    /// Counted from 1, cancelled steps included.
    pub step: u64,
    /// Of all ranks.
    pub total_weight: f64,
    /// The 2-norm of the reduced gradients.
    pub norm: f64,
    /// Their largest magnitude.
    pub max_abs: f64,
    /// If not, skip the update.
    pub is_finite: bool,
    /// The tensors that no rank of a weight above 0 marked ready.
    pub unused: Vec<usize>,
    /// The first rank that has asked to stop.
    pub stop_rank: Option<usize>,
}

/// A model's gradients, in memory that the ranks share. Each bucket is reduced in the background
/// as soon as its tensors are ready.
///
/// ```
/// # let world = libddp::Communicator::new()?;
/// let mut builder = world.buckets();
/// let bias = builder.declare::<f32>("bias", 2);
/// let mut buckets = builder.commit()?;
///
/// buckets.begin(libddp::Terms::mean_of(32))?;
/// buckets.gradient_mut(bias)?.copy_from_slice(&[3.0, 4.0]);
/// buckets.ready(bias)?;
/// assert!(buckets.gradient(bias).is_err()); // the library has it now
/// assert_eq!(buckets.finish()?.norm, 5.0);
/// assert_eq!(buckets.gradient(bias)?, [3.0, 4.0]);
/// # Ok::<(), libddp::Error>(())
/// ```
///
/// Dropping it in mid-step aborts the communicator, so that no rank is left waiting.
pub struct Buckets {
    pub(crate) raw: *mut sys::ddp_buckets,
    id: u64,
    is_on_device: bool,
    is_in_step: bool,
    /// The gradients that the library may be using. A guard would not do: it can be forgotten.
    is_lent: Vec<bool>,
    regions: Vec<sys::ddp_region>,
    hooks: Arc<builder::Hooks>,
}

// SAFETY: one thread at a time may use a set, so it is not `Sync`.
unsafe impl Send for Buckets {}

pub(crate) fn elements<T>(region: &sys::ddp_region) -> *mut [T] {
    let start = if region.data.is_null() { ptr::dangling_mut() } else { region.data.cast() };
    ptr::slice_from_raw_parts_mut(start, region.count)
}

impl Buckets {
    /// The handle for [`sys`], which stays this value's.
    pub fn as_raw(&self) -> *mut sys::ddp_buckets {
        self.raw
    }

    /// The number of buckets.
    pub fn bucket_count(&self) -> usize {
        // SAFETY: the handle is alive and committed.
        unsafe { sys::ddp_buckets_count(self.raw) as usize }
    }

    /// The bucket in which a gradient lies.
    pub fn bucket_of<T: Float>(&self, gradient: Gradient<T>) -> Result<usize> {
        Ok(self.region(gradient)?.bucket as usize)
    }

    #[inline]
    pub(crate) fn region<T>(&self, gradient: Gradient<T>) -> Result<&sys::ddp_region> {
        let message = "The gradient was declared for another set of buckets. Use it with that one.";
        let region = self.regions.get(gradient.index).filter(|_| gradient.set == self.id);
        region.ok_or_else(|| Error::argument(message))
    }

    /// A gradient that the host may touch now.
    fn locate<T: Float>(&self, gradient: Gradient<T>) -> Result<*mut [T]> {
        let (region, index) = (self.region(gradient)?, gradient.index);
        if self.is_on_device {
            return Err(Error::argument("The set is on a device. Use gradient_ptr."));
        }
        if self.is_lent[index] {
            let message = format!("Gradient {index} is ready. Finish the step before using it.");
            return Err(Error::new(ErrorKind::State, message));
        }
        Ok(elements(region))
    }

    /// A gradient. From [`ready`](Self::ready) until its step has ended well or been cancelled,
    /// this is an error.
    pub fn gradient<T: Float>(&self, gradient: Gradient<T>) -> Result<&[T]> {
        // SAFETY: the library leaves it alone until a call that takes `&mut self`.
        self.locate(gradient).map(|values| unsafe { &*values })
    }

    /// The same, to be written. It holds the last step's result, so overwrite or zero it.
    pub fn gradient_mut<T: Float>(&mut self, gradient: Gradient<T>) -> Result<&mut [T]> {
        // SAFETY: as in `gradient`.
        self.locate(gradient).map(|values| unsafe { &mut *values })
    }

    /// Several different gradients at once.
    pub fn gradients_mut<T: Float, const N: usize>(
        &mut self,
        gradients: [Gradient<T>; N],
    ) -> Result<[&mut [T]; N]> {
        let mut found = gradients.map(|_| <&mut [T]>::default());
        for (place, &gradient) in gradients.iter().enumerate() {
            let (values, index) = (self.locate(gradient)?, gradient.index);
            if gradients[..place].iter().any(|earlier| earlier.index == index) {
                return Err(Error::argument(format!("Gradient {index} is named twice.")));
            }
            // SAFETY: as in `gradient`, and different tensors do not overlap.
            found[place] = unsafe { &mut *values };
        }
        Ok(found)
    }

    /// With error feedback, between steps: what this rank will add to the next gradient, to save
    /// or restore. It is empty if the tensor is not compressed.
    pub fn residual_mut(&mut self, gradient: Gradient<f32>) -> Result<&mut [Bf16]> {
        self.locate(gradient)?;
        let mut region = sys::ddp_region::default();
        // SAFETY: the struct has its size.
        check(unsafe {
            sys::ddp_buckets_residual(self.raw, c_index(gradient.index), &mut region)
        })?;
        if region.dtype != sys::DDP_BFLOAT16 {
            let message = "This library's residuals are not bfloat16. Upgrade the crate.";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: valid until the next begin, which takes `&mut self`.
        Ok(unsafe { &mut *elements(&region) })
    }

    #[inline]
    fn open(&mut self, status: sys::ddp_status) -> Result<()> {
        check(status)?;
        self.is_in_step = true;
        Ok(())
    }

    /// Opens a step.
    #[inline]
    pub fn begin(&mut self, terms: Terms) -> Result<()> {
        let Terms { weight, multiplier, loss_scale } = terms;
        // SAFETY: the handle is alive.
        self.open(unsafe { sys::ddp_buckets_begin(self.raw, weight, multiplier, loss_scale) })
    }

    /// Opens a step with the scaler's scale in place of `terms.loss_scale`.
    pub fn begin_with_scaler(&mut self, terms: Terms, scaler: &Scaler) -> Result<()> {
        let Terms { weight, multiplier, .. } = terms;
        // SAFETY: both handles are alive.
        self.open(unsafe {
            sys::ddp_buckets_begin_with_scaler(self.raw, weight, multiplier, scaler.0)
        })
    }

    /// Opens a step that fails with [`Mismatch`](ErrorKind::Mismatch) if the ranks have drifted
    /// apart. `parameters` has one for each gradient; each step samples the next in turn.
    pub fn begin_watching(&mut self, terms: Terms, parameters: &[Tensor]) -> Result<()> {
        let (given, declared) = (parameters.len(), self.regions.len());
        if given != declared {
            let message = format!("There are {given} parameters for {declared} gradients.");
            return Err(Error::argument(message));
        }
        // SAFETY: the handle is alive.
        let next = unsafe { sys::ddp_buckets_next_watched(self.raw) };
        let Some(parameter) = index(next).map(|next| parameters[next].0) else {
            return self.begin(terms);
        };
        let bytes = parameter.count * crate::Dtype(parameter.dtype).size();
        // SAFETY: only begin reads it, and it is not watched afterwards.
        check(unsafe { sys::ddp_buckets_watch(self.raw, next, parameter.data, bytes) })?;
        let outcome = self.begin(terms);
        // SAFETY: the handle is alive.
        unsafe { sys::ddp_buckets_watch(self.raw, next, ptr::null(), 0) };
        outcome
    }

    /// Says that a gradient is final, and hands it to the library until the step ends.
    #[inline]
    pub fn ready<T: Float>(&mut self, gradient: Gradient<T>) -> Result<()> {
        self.region(gradient)?;
        self.is_lent[gradient.index] |= self.is_in_step;
        // SAFETY: no reference to it is left, and none is made until the step ends.
        check(unsafe { sys::ddp_buckets_ready(self.raw, c_index(gradient.index)) })
    }

    /// If `status` is that of a submission, the caller keeps the set away until its completion.
    #[inline]
    fn close(&mut self, status: sys::ddp_status) -> Result<()> {
        if status == sys::DDP_OK || status == sys::DDP_CANCELLED {
            self.is_in_step = false;
            self.is_lent.fill(false);
        }
        check(status).map_err(|error| self.explain(error))
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        match &*self.hooks.reduce_error.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(cause) => Error::new(error.kind(), format!("{error} The reduction: {cause}")),
            None => error,
        }
    }

    /// Collective. Counts gradients that are not ready as zero, and waits for the step. Gives
    /// [`Cancelled`](ErrorKind::Cancelled) if another rank cancelled it.
    #[inline]
    pub fn finish(&mut self) -> Result<StepResult> {
        self.finish_without_result()?;
        self.result()
    }

    /// As [`finish`](Self::finish), but on a device the host does not wait.
    #[inline]
    pub fn finish_without_result(&mut self) -> Result<()> {
        // SAFETY: no reference to a gradient is left, and on the host the call blocks.
        self.close(unsafe { sys::ddp_buckets_finish(self.raw, ptr::null_mut()) })
    }

    /// Starts [`finish`](Self::finish). The work gives the set back, which then has the
    /// [`result`](Self::result). To keep the set after a cancelled step, see [`Work::wait`].
    pub fn start_finish(self) -> Work<Self> {
        // SAFETY: the work owns the set until the step has completed.
        Work::start(self, |set, work| set.close(unsafe { sys::ddp_buckets_finish(set.raw, work) }))
    }

    /// Collective, in place of `finish`: drops the step on every rank.
    pub fn cancel(&mut self) -> Result<()> {
        // SAFETY: as in `finish_without_result`.
        self.close(unsafe { sys::ddp_buckets_cancel(self.raw, ptr::null_mut()) })
    }

    /// Describes the last step, until the next one begins.
    #[inline]
    pub fn result(&self) -> Result<StepResult> {
        self.read_result(sys::ddp_buckets_result)
    }

    /// The same, but never waits for a device. There `norm` and `max_abs` are NaN, and `is_finite`
    /// is false because it is unknown.
    pub fn peek(&self) -> Result<StepResult> {
        self.read_result(sys::ddp_buckets_peek)
    }

    #[inline]
    fn read_result(
        &self,
        read: unsafe extern "C" fn(*mut sys::ddp_buckets, *mut sys::ddp_step_result) -> i32,
    ) -> Result<StepResult> {
        let mut raw = sys::ddp_step_result::default();
        // SAFETY: the struct has its size.
        check(unsafe { read(self.raw, &mut raw) })?;
        if self.hooks.has_panicked.load(Ordering::Relaxed) {
            self.hooks.has_panicked.store(false, Ordering::Relaxed);
            return Err(Error::new(ErrorKind::System, "The on_bucket hook panicked."));
        }
        let mut unused = Vec::new();
        if raw.unused_count > 0 {
            // SAFETY: the list lives until the next begin.
            let list = unsafe { slice::from_raw_parts(raw.unused, raw.unused_count as usize) };
            unused.extend(list.iter().map(|&tensor| tensor as usize));
        }
        Ok(StepResult {
            step: raw.step,
            total_weight: raw.total_weight,
            norm: raw.sum_of_squares.sqrt(),
            max_abs: raw.max_abs,
            is_finite: raw.not_finite == 0,
            unused,
            stop_rank: index(raw.stop_rank),
        })
    }

    /// Those of the last step, after any clipping, for [`Scaler::update`].
    pub fn statistics(&self) -> Result<Statistics> {
        let mut statistics = Statistics::default();
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_buckets_statistics(self.raw, &mut statistics.0) })?;
        Ok(statistics)
    }

    /// Clips the last step's result by these statistics, or by its own.
    pub fn clip(&mut self, how: Clip, by: Option<&Statistics>) -> Result<()> {
        let (kind, limit) = how.parts();
        let by = by.map_or(ptr::null(), |statistics| &statistics.0);
        // SAFETY: no reference to a gradient is left.
        check(unsafe { sys::ddp_buckets_clip(self.raw, kind, limit, by) })
    }
}

impl Drop for Buckets {
    fn drop(&mut self) {
        // SAFETY: null or ours. It waits for the hooks, which are dropped after this.
        unsafe { sys::ddp_buckets_destroy(self.raw) };
    }
}

impl fmt::Debug for Buckets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Buckets({} tensors)", self.regions.len())
    }
}
