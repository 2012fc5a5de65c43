//! Sets that also hold the parameters, and update them.

use std::ffi::c_void;
use std::ptr;

use super::{Buckets, Gradient, elements};
use crate::boundary::c_index;
use crate::error::check;
use crate::{Error, Float, Optimizer, OptimizerState, Result, Work, sys};

/// This rank's part of a tensor, for an optimizer of the caller's own.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shard<'a, T> {
    /// Where it starts, in elements of the tensor.
    pub offset: usize,
    /// The last step's result, as clipping has left it.
    pub gradient: &'a [T],
    /// To be updated before [`Buckets::publish`].
    pub parameter: &'a mut [T],
}

fn region_at(data: *mut c_void, count: usize) -> sys::ddp_region {
    sys::ddp_region { data, count, ..Default::default() }
}

fn start_or_null<T>(values: &[T]) -> *mut c_void {
    if values.is_empty() { ptr::null_mut() } else { values.as_ptr().cast_mut().cast() }
}

/// These need a [`Strategy`](crate::Strategy) that holds parameters.
///
/// ```
/// use libddp::{Optimizer, Strategy, Terms};
/// # let world = libddp::Communicator::new()?;
/// let mut builder = world.buckets().strategy(Strategy::Sharded);
/// let bias = builder.declare::<f32>("bias", 2);
/// let mut buckets = builder.commit()?;
/// buckets.parameter_mut(bias)?.fill(1.0); // the same on every rank
///
/// buckets.begin(Terms::mean_of(32))?;
/// buckets.gradient_mut(bias)?.copy_from_slice(&[1.0, 2.0]);
/// buckets.ready(bias)?;
/// buckets.finish()?;
/// buckets.update(Optimizer::sgd(0.5))?;
/// assert_eq!(buckets.parameter(bias)?, [0.5, 0.0]);
/// # Ok::<(), libddp::Error>(())
/// ```
impl Buckets {
    fn require_host(&self) -> Result<()> {
        if self.is_on_device {
            return Err(Error::argument("The set is on a device. Reach its memory through sys."));
        }
        Ok(())
    }

    fn locate_parameter<T: Float>(&self, of: Gradient<T>) -> Result<*mut [T]> {
        self.region(of)?;
        self.require_host()?;
        let mut region = sys::ddp_region::default();
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_buckets_parameter(self.raw, c_index(of.index), &mut region) })?;
        Ok(elements(&region))
    }

    /// The parameter that a gradient belongs to.
    pub fn parameter<T: Float>(&self, of: Gradient<T>) -> Result<&[T]> {
        // SAFETY: the library writes it only in calls that take the set, or `&mut self`.
        self.locate_parameter(of).map(|values| unsafe { &*values })
    }

    /// The same, to be written: after commit, with the same values on all ranks.
    pub fn parameter_mut<T: Float>(&mut self, of: Gradient<T>) -> Result<&mut [T]> {
        // SAFETY: as in `parameter`.
        self.locate_parameter(of).map(|values| unsafe { &mut *values })
    }

    fn submit_update(
        &mut self,
        groups: &[Optimizer],
        group_of: impl FnMut(usize) -> Option<usize>,
        work: *mut *mut sys::ddp_work,
    ) -> Result<()> {
        let tensors = 0..self.regions.len();
        let chosen: Vec<_> = tensors.map(group_of).map(|group| group.map_or(-1, c_index)).collect();
        // SAFETY: an `Optimizer` is the C struct, and each tensor has a group. The caller blocks,
        // or keeps the set away until completion.
        check(unsafe {
            let first = groups.as_ptr().cast();
            sys::ddp_buckets_update(self.raw, first, groups.len(), chosen.as_ptr(), work)
        })
    }

    /// Collective, after a step. Updates all parameters, and gives every rank the new ones.
    pub fn update(&mut self, optimizer: Optimizer) -> Result<()> {
        self.update_groups(&[optimizer], |_| Some(0))
    }

    /// The same with settings for each group. `group_of` gets each [`Gradient::index`], and gives
    /// that tensor's place in `groups`, or `None` to leave it alone.
    pub fn update_groups(
        &mut self,
        groups: &[Optimizer],
        group_of: impl FnMut(usize) -> Option<usize>,
    ) -> Result<()> {
        self.submit_update(groups, group_of, ptr::null_mut())
    }

    /// Starts [`update_groups`](Self::update_groups). The work gives the set back.
    pub fn start_update(
        self,
        groups: &[Optimizer],
        group_of: impl FnMut(usize) -> Option<usize>,
    ) -> Work<Self> {
        Work::start(self, |set, work| set.submit_update(groups, group_of, work))
    }

    /// This rank's part of a tensor in a sharded set, between steps.
    pub fn shard<T: Float>(&mut self, of: Gradient<T>) -> Result<Shard<'_, T>> {
        self.require_host()?;
        self.locate(of)?;
        let mut own = sys::ddp_shard::default();
        // SAFETY: the struct has its size, and no reference to a gradient is left.
        check(unsafe { sys::ddp_buckets_shard(self.raw, c_index(of.index), &mut own) })?;
        // SAFETY: the two are apart, and the library leaves them alone while the set is borrowed.
        let (gradient, parameter) = unsafe {
            let parameter = &mut *elements(&region_at(own.parameter, own.count));
            (&*elements(&region_at(own.gradient, own.count)), parameter)
        };
        Ok(Shard { offset: own.offset, gradient, parameter })
    }

    /// Collective, in place of [`update`](Self::update): gives every rank what the others have made
    /// of their [`shard`](Self::shard)s.
    pub fn publish(&mut self) -> Result<()> {
        self.update_groups(&[], |_| None)
    }

    /// Collective, between steps. A tensor's whole state in the built-in optimizers.
    pub fn gather_state<T: Float>(&mut self, of: Gradient<T>) -> Result<OptimizerState<T::Wide>> {
        let count = self.region(of)?.count;
        let [mut master, mut first_moment, mut second_moment] =
            [(); 3].map(|()| vec![T::Wide::default(); count]);
        let mut raw = sys::ddp_optimizer_state {
            master: master.as_mut_ptr().cast(),
            first_moment: first_moment.as_mut_ptr().cast(),
            second_moment: second_moment.as_mut_ptr().cast(),
            ..Default::default()
        };
        // SAFETY: the arrays have the tensor's count, and the call blocks.
        check(unsafe { sys::ddp_buckets_gather_state(self.raw, c_index(of.index), &mut raw) })?;
        Ok(OptimizerState { updates: raw.updates as u64, master, first_moment, second_moment })
    }

    /// Collective, between steps. All ranks give the same state, from any number of ranks and any
    /// strategy.
    pub fn load_state<T: Float>(
        &mut self,
        of: Gradient<T>,
        state: &OptimizerState<T::Wide>,
    ) -> Result<()> {
        let count = self.region(of)?.count;
        let arrays = [&state.master, &state.first_moment, &state.second_moment];
        if let Some(odd) = arrays.iter().find(|array| ![0, count].contains(&array.len())) {
            let message = format!("The state has {} values for a tensor of {count}.", odd.len());
            return Err(Error::argument(message));
        }
        let [master, first_moment, second_moment] = arrays.map(|array| start_or_null(array));
        let updates = state.updates.try_into().unwrap_or(i64::MAX);
        let raw = sys::ddp_optimizer_state {
            updates,
            master,
            first_moment,
            second_moment,
            ..Default::default()
        };
        // SAFETY: each array is null or has the tensor's count, and is only read.
        check(unsafe { sys::ddp_buckets_load_state(self.raw, c_index(of.index), &raw) })
    }

    /// This rank's memory for the built-in optimizers' state so far.
    pub fn state_bytes(&self) -> usize {
        // SAFETY: the handle is alive.
        unsafe { sys::ddp_buckets_state_bytes(self.raw) }
    }
}
