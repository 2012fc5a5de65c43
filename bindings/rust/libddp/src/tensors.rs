//! Statistics, casts and clipping, each in one pass over a list of floating-point tensors.
//!
//! ```
//! use libddp::tensors::{self, Clip, TensorMut};
//!
//! let mut gradient = [6.0_f32, 8.0];
//! let list = &mut [TensorMut::new(&mut gradient)];
//! let statistics = tensors::scale(list, 0.5)?;
//! assert_eq!(statistics.norm(), 5.0);
//! tensors::clip(list, Clip::Value(3.5), &statistics)?;
//! assert_eq!(gradient, [3.0, 3.5]);
//! # Ok::<(), libddp::Error>(())
//! ```

use std::ffi::CStr;
use std::marker::PhantomData;
use std::ptr::null;

use crate::boundary::{array_text, index};
use crate::error::check;
use crate::library::check_version;
use crate::{Communicator, Element, Error, Result, sys};

/// A slice of any element type, to be read.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Tensor<'a>(pub(crate) sys::ddp_tensor, PhantomData<&'a [u8]>);

/// A slice of any element type, to be written.
#[derive(Debug)]
#[repr(transparent)]
pub struct TensorMut<'a>(sys::ddp_tensor, PhantomData<&'a mut [u8]>);

fn describe<T: Element>(values: *const [T]) -> sys::ddp_tensor {
    let data = values.cast_mut().cast();
    sys::ddp_tensor { data, count: values.len(), dtype: T::DTYPE.0, ..Default::default() }
}

impl<'a> Tensor<'a> {
    /// Borrows the values.
    pub fn new<T: Element>(values: &'a [T]) -> Self {
        Self(describe(values), PhantomData)
    }

    /// With a name for statistics and errors.
    pub fn named(mut self, name: &'a CStr) -> Self {
        self.0.name = name.as_ptr();
        self
    }
}

impl<'a> TensorMut<'a> {
    /// Borrows the values.
    pub fn new<T: Element>(values: &'a mut [T]) -> Self {
        Self(describe(std::ptr::from_mut(values)), PhantomData)
    }

    /// With a name for statistics and errors.
    pub fn named(mut self, name: &'a CStr) -> Self {
        self.0.name = name.as_ptr();
        self
    }
}

/// What a pass found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics(pub(crate) sys::ddp_statistics);

impl Statistics {
    /// The 2-norm; infinite if a value is not finite.
    pub fn norm(&self) -> f64 {
        self.0.sum_of_squares.sqrt()
    }

    /// The largest magnitude; infinite if a value is not finite.
    pub fn max_abs(&self) -> f64 {
        self.0.max_abs
    }

    /// Whether no value is infinite or NaN.
    pub fn is_finite(&self) -> bool {
        self.0.not_finite == 0
    }

    /// The index and name of the first tensor with a value that is not finite.
    pub fn culprit(&self) -> Option<(usize, String)> {
        let tensor = index(self.0.tensor).filter(|_| !self.is_finite())?;
        Some((tensor, array_text(&self.0.name)))
    }

    /// The rank that this value came from, if that is known.
    pub fn culprit_rank(&self) -> Option<usize> {
        index(self.0.rank).filter(|_| !self.is_finite())
    }
}

/// A way to clip, with its limit.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Clip {
    /// Scales all values so that their 2-norm is within the limit.
    Norm(f64),
    /// Scales all values so that the largest is within the limit.
    MaxNorm(f64),
    /// Clamps each value.
    Value(f64),
}

impl Clip {
    pub(crate) fn parts(self) -> (sys::ddp_clip, f64) {
        match self {
            Self::Norm(limit) => (sys::DDP_CLIP_NORM_2, limit),
            Self::MaxNorm(limit) => (sys::DDP_CLIP_NORM_INFINITY, limit),
            Self::Value(limit) => (sys::DDP_CLIP_VALUE, limit),
        }
    }
}

fn pass(run: impl FnOnce(*mut sys::ddp_statistics) -> sys::ddp_status) -> Result<Statistics> {
    check_version()?;
    let mut statistics = Statistics::default();
    check(run(&mut statistics.0))?;
    Ok(statistics)
}

fn count_pairs(input: &[Tensor], output: &[TensorMut]) -> Result<usize> {
    let (inputs, outputs) = (input.len(), output.len());
    if inputs == outputs {
        return Ok(inputs);
    }
    Err(Error::argument(format!("There are {inputs} inputs and {outputs} outputs. Give pairs.")))
}

/// Reads the tensors.
pub fn statistics(list: &[Tensor]) -> Result<Statistics> {
    let (start, count) = (list.as_ptr().cast(), list.len());
    // SAFETY: a factor of 1 only reads.
    pass(|found| unsafe { sys::ddp_tensors_scale(start, count, 1.0, found, null()) })
}

/// Multiplies the tensors in place, and describes the result.
pub fn scale(list: &mut [TensorMut], factor: f64) -> Result<Statistics> {
    let (start, count) = (list.as_ptr().cast(), list.len());
    // SAFETY: each tensor borrows its values.
    pass(|found| unsafe { sys::ddp_tensors_scale(start, count, factor, found, null()) })
}

/// `output[i] = factor * input[i]`, which may cast among `f32`, `F16` and `Bf16`.
pub fn copy(input: &[Tensor], output: &mut [TensorMut], factor: f64) -> Result<Statistics> {
    let count = count_pairs(input, output)?;
    let (from, to) = (input.as_ptr().cast(), output.as_ptr().cast());
    // SAFETY: each tensor borrows its values, and the library compares their lengths.
    pass(|found| unsafe { sys::ddp_tensors_copy(from, to, count, factor, found, null()) })
}

/// `output[i] += factor * input[i]`; otherwise as [`copy`].
pub fn add(input: &[Tensor], output: &mut [TensorMut], factor: f64) -> Result<Statistics> {
    let count = count_pairs(input, output)?;
    let (from, to) = (input.as_ptr().cast(), output.as_ptr().cast());
    // SAFETY: each tensor borrows its values, and the library compares their lengths.
    pass(|found| unsafe { sys::ddp_tensors_add(from, to, count, factor, found, null()) })
}

/// Clips by statistics that may cover more than these tensors. Does nothing if they are not finite.
pub fn clip(list: &mut [TensorMut], how: Clip, by: &Statistics) -> Result<()> {
    let (kind, limit) = how.parts();
    let (start, count) = (list.as_ptr().cast(), list.len());
    // SAFETY: each tensor borrows its values.
    check(unsafe { sys::ddp_tensors_clip(start, count, kind, limit, &by.0, null()) })
}

impl Communicator {
    /// Collective. For ranks that hold different tensors: the statistics of all together.
    pub fn combine_statistics(&self, mut own: Statistics) -> Result<Statistics> {
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_combine_statistics(self.raw, &mut own.0) })?;
        Ok(own)
    }

    /// Collective. Gives [`Mismatch`](crate::ErrorKind::Mismatch) on all ranks if a tensor differs
    /// between them. The communicator lives on.
    pub fn check_replicas(&self, list: &[Tensor]) -> Result<()> {
        // SAFETY: each tensor borrows its values, which are only read.
        check(unsafe { sys::ddp_check_replicas(self.raw, list.as_ptr().cast(), list.len()) })
    }
}
