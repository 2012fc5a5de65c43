//! Memory that async work can own.

use std::ops::{Deref, DerefMut};
use std::{fmt, ptr};

use crate::error::check;
use crate::{Communicator, Element, Error, Result, sys};

/// Owns memory that stays where it is when the owner moves, so that [`Work`](crate::Work) can
/// keep it.
///
/// # Safety
/// From a call of `as_raw` until the value is next used or dropped, the memory is valid for reads
/// and writes from any thread, and nothing else touches it. That holds if the value is moved or
/// leaked, too.
pub unsafe trait Buffer: Send + 'static {
    /// What it holds.
    type Element: Element;
    /// Where the elements lie.
    fn as_raw(&mut self) -> *mut [Self::Element];
}

// SAFETY: the elements are on the heap, and moving a `Vec` leaves pointers to them valid.
unsafe impl<T: Element> Buffer for Vec<T> {
    type Element = T;

    #[inline]
    fn as_raw(&mut self) -> *mut [T] {
        ptr::slice_from_raw_parts_mut(self.as_mut_ptr(), self.len())
    }
}

/// A slice that collectives reduce where it lies, without a copy. Other ranks touch it only during
/// a call that borrows or owns it. It may outlive its communicator.
pub struct Shared<T: Element>(*mut [T]);

// SAFETY: it owns plain numbers, and any thread may free them.
unsafe impl<T: Element> Send for Shared<T> {}
// SAFETY: a shared reference only reads.
unsafe impl<T: Element> Sync for Shared<T> {}

// SAFETY: a mapping that only `drop` ends.
unsafe impl<T: Element> Buffer for Shared<T> {
    type Element = T;

    #[inline]
    fn as_raw(&mut self) -> *mut [T] {
        self.0
    }
}

impl Communicator {
    /// Allocates `count` zeros in memory that the ranks share. This is local.
    ///
    /// ```
    /// # let world = libddp::Communicator::new()?;
    /// let mut values = world.alloc::<f32>(1 << 20)?;
    /// values.fill(0.5);
    /// world.allreduce(&mut values, libddp::Op::Avg)?;
    /// assert_eq!(values[1000], 0.5);
    /// # Ok::<(), libddp::Error>(())
    /// ```
    pub fn alloc<T: Element>(&self, count: usize) -> Result<Shared<T>> {
        self.allocate(count, &Default::default()).map(Shared)
    }

    pub(crate) fn allocate<T: Element>(
        &self,
        count: usize,
        options: &sys::ddp_mem_options,
    ) -> Result<*mut [T]> {
        let Ok(layout) = std::alloc::Layout::array::<T>(count) else {
            let message = format!("alloc: {count} elements are more than can be addressed.");
            return Err(Error::argument(message));
        };
        let mut data = ptr::null_mut();
        // SAFETY: the handle is alive. Even an empty slice needs an address.
        check(unsafe { sys::ddp_mem_alloc(self.raw, layout.size().max(1), options, &mut data) })?;
        Ok(ptr::slice_from_raw_parts_mut(data.cast(), count))
    }
}

impl<T: Element> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: aligned, initialised and ours.
        unsafe { &*self.0 }
    }
}

impl<T: Element> DerefMut for Shared<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: aligned, initialised and ours.
        unsafe { &mut *self.0 }
    }
}

impl<T: Element> Drop for Shared<T> {
    fn drop(&mut self) {
        // SAFETY: work that uses it owns it, so there is none.
        unsafe { sys::ddp_mem_free(self.0.cast()) };
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(formatter)
    }
}
