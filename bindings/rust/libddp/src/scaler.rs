//! Dynamic loss scaling.

use std::ptr;

use crate::error::check;
use crate::library::check_version;
use crate::tensors::Statistics;
use crate::{Result, sys};

/// All of a scaler but its scale, with the fields of `ddp_scaler_state`. Zero means the default.
pub type ScalerState = sys::ddp_scaler_state;

/// A loss scale that backs off after an overflow, and grows after a run of finite steps.
///
/// ```
/// use libddp::tensors::{self, Tensor};
///
/// let mut scaler = libddp::Scaler::new(65536.0)?;
/// scaler.update(&tensors::statistics(&[Tensor::new(&[f32::INFINITY])])?)?;
/// assert_eq!(scaler.scale(), 32768.0);
/// # Ok::<(), libddp::Error>(())
/// ```
#[derive(Debug)]
pub struct Scaler(pub(crate) *mut sys::ddp_scaler);

// SAFETY: one thread at a time may use it, so it is not `Sync`.
unsafe impl Send for Scaler {}

fn sized(state: ScalerState) -> ScalerState {
    ScalerState { struct_size: size_of::<ScalerState>(), ..state }
}

impl Scaler {
    /// With the defaults of `torch.amp.GradScaler`. A usual first scale is 65536.
    pub fn new(scale: f64) -> Result<Self> {
        Self::with_state(scale, ScalerState::default())
    }

    /// With other factors, limits or counts.
    pub fn with_state(scale: f64, state: ScalerState) -> Result<Self> {
        check_version()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_scaler_create(scale, &sized(state), &mut raw) })?;
        Ok(Self(raw))
    }

    /// What to multiply the loss by.
    pub fn scale(&self) -> f64 {
        // SAFETY: the handle is alive.
        unsafe { sys::ddp_scaler_scale(self.0) }
    }

    /// Counts a step. Gives [`NotFinite`](crate::ErrorKind::NotFinite) if the scale is stuck.
    pub fn update(&mut self, statistics: &Statistics) -> Result<()> {
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_scaler_update(self.0, &statistics.0) })
    }

    /// All but the scale.
    pub fn state(&self) -> Result<ScalerState> {
        let mut state = ScalerState::default();
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_scaler_get_state(self.0, &mut state) })?;
        Ok(state)
    }

    /// Replaces the scale and the state.
    pub fn set_state(&mut self, scale: f64, state: ScalerState) -> Result<()> {
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_scaler_set_state(self.0, scale, &sized(state)) })
    }

    /// The scale and the state, in a form that any later libddp loads.
    pub fn save(&self) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: with no capacity only the length is written.
        check(unsafe { sys::ddp_scaler_save(self.0, ptr::null_mut(), 0, &mut length) })?;
        let mut saved = vec![0_u8; length];
        let (start, capacity) = (saved.as_mut_ptr().cast(), saved.len());
        // SAFETY: the capacity is the vector's length.
        check(unsafe { sys::ddp_scaler_save(self.0, start, capacity, &mut length) })?;
        Ok(saved)
    }

    /// Restores what [`save`](Self::save) gave.
    pub fn load(&mut self, saved: &[u8]) -> Result<()> {
        // SAFETY: the length is the slice's.
        check(unsafe { sys::ddp_scaler_load(self.0, saved.as_ptr().cast(), saved.len()) })
    }
}

impl Drop for Scaler {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { sys::ddp_scaler_destroy(self.0) };
    }
}
