//! Calls that are submitted together.

use std::marker::PhantomData;
use std::ptr;

use crate::call::Call;
use crate::error::check;
use crate::{Communicator, Result, sys};

/// Calls that run as one. Sends and receives all start at once, so their order cannot deadlock,
/// and small collectives of one kind travel together.
///
/// ```
/// # let world = libddp::Communicator::new()?;
/// let (rank, size) = (world.rank(), world.size());
/// let (token, mut received) = ([7_u8], [0_u8]);
/// let mut group = world.group()?;
/// group.send(&token, (rank + 1) % size, 0).recv(&mut received, (rank + size - 1) % size, 0);
/// group.submit()?;
/// assert_eq!(received, token);
/// # Ok::<(), libddp::Error>(())
/// ```
///
/// It borrows its buffers until then:
///
/// ```compile_fail,E0597
/// # let world = libddp::Communicator::new().unwrap();
/// let mut group = world.group().unwrap();
/// {
///     let mut values = [1];
///     group.allreduce(&mut values, libddp::Op::Sum);
/// }
/// group.submit().unwrap();
/// ```
#[must_use = "nothing runs until it is submitted"]
pub struct Group<'a> {
    comm: &'a Communicator,
    options: sys::ddp_call_options,
    has_collective: bool,
    /// The first call that was refused.
    refusal: Result<()>,
    buffers: PhantomData<&'a mut [u8]>,
}

// SAFETY: one thread at a time may use a group, and its buffers hold plain numbers.
unsafe impl Send for Group<'_> {}

impl Communicator {
    /// An empty group.
    pub fn group(&self) -> Result<Group<'_>> {
        let mut options = self.call_options();
        // SAFETY: the handle is alive.
        check(unsafe { sys::ddp_group_create(self.raw, &mut options.group) })?;
        let buffers = PhantomData;
        Ok(Group { comm: self, options, has_collective: false, refusal: Ok(()), buffers })
    }
}

impl Group<'_> {
    pub(crate) fn add(
        &mut self,
        name: &'static str,
        is_collective: bool,
        add: impl FnOnce(Call) -> Result<()>,
    ) -> &mut Self {
        self.has_collective |= is_collective;
        if self.refusal.is_ok() {
            let call = Call::blocking(self.comm, name);
            self.refusal = add(Call { options: &self.options, is_grouped: true, ..call });
        }
        self
    }

    /// Runs the calls, and blocks. If one was refused, this gives its error and runs none. It is
    /// collective if any of them is.
    pub fn submit(self) -> Result<()> {
        match self.refusal.clone() {
            // SAFETY: the buffers are still borrowed, and the call blocks.
            Ok(()) => check(unsafe { sys::ddp_group_submit(self.options.group, ptr::null_mut()) }),
            Err(error) if self.has_collective => Err(self.comm.refuse(error)),
            Err(error) => Err(error),
        }
    }
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { sys::ddp_group_destroy(self.options.group) };
    }
}
