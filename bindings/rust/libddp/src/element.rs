//! Element types and reductions.

use std::fmt;

use crate::boundary::text;
use crate::sys;

/// An element type, as a value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Dtype(pub(crate) sys::ddp_dtype);

impl Dtype {
    /// Bytes per element.
    pub fn size(self) -> usize {
        // SAFETY: takes any number.
        unsafe { sys::ddp_dtype_size(self.0) }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: gives null or a name that lives for ever.
        formatter.write_str(&unsafe { text(sys::ddp_dtype_name(self.0)) })
    }
}

impl fmt::Debug for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// A type that the library can move and reduce.
///
/// # Safety
/// The type has the size of its dtype, at most that alignment, and no invalid bit pattern.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// What the library takes it for.
    const DTYPE: Dtype;
}

/// A type that a gradient can have.
///
/// # Safety
/// `Wide` is `f64` for the dtype float64, and otherwise `f32`.
pub unsafe trait Float: Element {
    /// The type of its state in the built-in optimizers.
    type Wide: Float + Default;
}

/// The bits of an IEEE 754 half-precision number. [`tensors::copy`](crate::tensors::copy) converts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F16(pub u16);

/// The bits of a bfloat16 number. [`tensors::copy`](crate::tensors::copy) converts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Bf16(pub u16);

macro_rules! elements {
    ($($type:ty = $dtype:ident),*) => {$(
        // SAFETY: a plain number of that size.
        unsafe impl Element for $type {
            const DTYPE: Dtype = Dtype(sys::$dtype);
        }
    )*};
}

elements!(f32 = DDP_FLOAT32, f64 = DDP_FLOAT64, F16 = DDP_FLOAT16, Bf16 = DDP_BFLOAT16);
elements!(i8 = DDP_INT8, u8 = DDP_UINT8, i32 = DDP_INT32, i64 = DDP_INT64);

macro_rules! floats {
    ($($type:ty => $wide:ty),*) => {$(
        // SAFETY: as the trait asks.
        unsafe impl Float for $type {
            type Wide = $wide;
        }
    )*};
}

floats!(f32 => f32, f64 => f64, F16 => f32, Bf16 => f32);

/// Values whose type is known only at run time, such as a bucket's.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum FloatSlice<'a> {
    F32(&'a mut [f32]),
    F64(&'a mut [f64]),
    F16(&'a mut [F16]),
    Bf16(&'a mut [Bf16]),
}

/// A reduction. Every rank gets the same bits. The bitwise and logical ones are for integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(i32)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Op {
    Sum = sys::DDP_SUM,
    Avg = sys::DDP_AVG,
    Prod = sys::DDP_PROD,
    Min = sys::DDP_MIN,
    Max = sys::DDP_MAX,
    BitAnd = sys::DDP_BIT_AND,
    BitOr = sys::DDP_BIT_OR,
    BitXor = sys::DDP_BIT_XOR,
    LogicalAnd = sys::DDP_LOGICAL_AND,
    LogicalOr = sys::DDP_LOGICAL_OR,
    LogicalXor = sys::DDP_LOGICAL_XOR,
}
