//! The order of an epoch's samples, and each rank's share of a step.

use crate::boundary::c_index;
use crate::error::check;
use crate::library::check_version;
use crate::{Result, sys};

/// One epoch, in which each sample goes to exactly one rank.
///
/// The order depends only on `count`, `shuffle`, `seed` and `epoch`, in every version of libddp.
///
/// ```
/// let sampler = libddp::Sampler { count: 5, batch_size: 2, ranks: 2, ..Default::default() };
/// assert_eq!(sampler.steps()?, 2);
/// assert_eq!(sampler.batch(0, 1)?, [2, 3]);
/// assert!(sampler.batch(1, 1)?.is_empty());
/// # Ok::<(), libddp::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sampler {
    /// The number of samples in the data set.
    pub count: u64,
    /// Of each rank. Zero means 1.
    pub batch_size: usize,
    /// How many share each step. Zero means 1.
    pub ranks: usize,
    /// Without it the order is 0, 1, 2, ...
    pub shuffle: bool,
    /// Leaves out a last step that is not full.
    pub drop_last: bool,
    /// The same on all ranks.
    pub seed: u64,
    /// Each has an order of its own.
    pub epoch: u64,
    /// Step 0 begins after this many samples of the order.
    pub start: u64,
}

impl Sampler {
    fn raw(&self) -> Result<sys::ddp_sampler> {
        check_version()?;
        let flag = |is_set, bit| if is_set { bit } else { 0 };
        Ok(sys::ddp_sampler {
            count: self.count,
            seed: self.seed,
            epoch: self.epoch,
            start: self.start,
            batch_size: self.batch_size,
            ranks: c_index(self.ranks),
            flags: flag(self.shuffle, sys::DDP_SAMPLER_SHUFFLE)
                | flag(self.drop_last, sys::DDP_SAMPLER_DROP_LAST),
            ..Default::default()
        })
    }

    /// The number of steps to the end of the epoch, which is the same for all ranks.
    pub fn steps(&self) -> Result<u64> {
        let mut steps = 0;
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_sampler_steps(&self.raw()?, &mut steps) })?;
        Ok(steps)
    }

    /// A rank's samples in a step. It may have none in the last one, and has none after it.
    pub fn batch(&self, step: u64, rank: usize) -> Result<Vec<u64>> {
        let room = self.batch_size.max(1).min(usize::try_from(self.count).unwrap_or(usize::MAX));
        let (raw, mut indices, mut count) = (self.raw()?, vec![0; room], 0);
        // SAFETY: the vector has room for a batch, or for all samples.
        check(unsafe {
            sys::ddp_sampler_batch(&raw, step, c_index(rank), indices.as_mut_ptr(), &mut count)
        })?;
        indices.truncate(count);
        Ok(indices)
    }
}
