//! Turns buffers into the pointers and counts of one call, once their lengths are seen to fit.
//!
//! The library trusts a count, so these checks are what keeps it within a buffer. Every function
//! here needs buffers that stay valid until the operation completes, and writes only to `data` and
//! `output`.
#![allow(unsafe_op_in_unsafe_fn)]

use std::ptr::{null, null_mut};

use crate::boundary::c_index;
use crate::error::check;
use crate::{Communicator, Element, Error, Op, Result, sys};

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub comm: &'a Communicator,
    pub name: &'static str,
    pub options: *const sys::ddp_call_options,
    pub work: *mut *mut sys::ddp_work,
    /// A group's calls take their place in the order only when it is submitted.
    pub is_grouped: bool,
}

/// Calls a function of the library with the communicator first, and the options and work last.
macro_rules! submit {
    ($call:ident, $function:path $(, $argument:expr)*) => {
        check($function($call.comm.raw, $($argument,)* $call.options, $call.work))
    };
}

impl<'a> Call<'a> {
    #[inline]
    pub fn blocking(comm: &'a Communicator, name: &'static str) -> Self {
        Self { comm, name, options: comm.options, work: null_mut(), is_grouped: false }
    }

    #[cold]
    fn refuse(self, problem: std::fmt::Arguments) -> Error {
        let error = Error::argument(format!("{}: {problem}", self.name));
        if self.is_grouped { error } else { self.comm.refuse(error) }
    }

    #[inline]
    fn require(self, buffer: &str, length: usize, needed: usize) -> Result<()> {
        if length == needed { Ok(()) } else { Err(self.refuse_length(buffer, length, needed)) }
    }

    #[cold]
    fn refuse_length(self, buffer: &str, length: usize, needed: usize) -> Error {
        self.refuse(format_args!("{buffer} has {length} elements, but needs {needed}."))
    }

    /// A block of `count` elements for each rank.
    #[inline]
    fn require_blocks(self, buffer: &str, length: usize, count: usize) -> Result<()> {
        self.require(buffer, length, count.saturating_mul(self.comm.size()))
    }

    /// A block of `counts[rank]` elements for each rank. Gives this rank's count.
    fn require_counts(self, buffer: &str, length: usize, counts: &[usize]) -> Result<usize> {
        let (given, size) = (counts.len(), self.comm.size());
        if given != size {
            return Err(self.refuse(format_args!("{buffer} has {given} counts for {size} ranks.")));
        }
        self.require(buffer, length, counts.iter().fold(0, |sum, &n| n.saturating_add(sum)))?;
        Ok(counts[self.comm.rank()])
    }

    #[inline]
    fn block_of(self, buffer: &str, length: usize) -> Result<usize> {
        let size = self.comm.size();
        if length.is_multiple_of(size) {
            return Ok(length / size);
        }
        Err(self.refuse(format_args!("{size} ranks cannot share {buffer}'s {length} elements.")))
    }

    #[inline]
    fn is(self, root: usize) -> bool {
        root == self.comm.rank()
    }

    #[inline]
    pub unsafe fn barrier(self) -> Result<()> {
        submit!(self, sys::ddp_barrier)
    }

    #[inline]
    pub unsafe fn allreduce<T: Element>(self, data: *mut [T], op: Op) -> Result<()> {
        self.allreduce_into(data, data, op)
    }

    #[inline]
    pub unsafe fn allreduce_into<T: Element>(
        self,
        input: *const [T],
        output: *mut [T],
        op: Op,
    ) -> Result<()> {
        let count = input.len();
        self.require("output", output.len(), count)?;
        submit!(self, sys::ddp_allreduce, input.cast(), output.cast(), count, T::DTYPE.0, op as i32)
    }

    #[inline]
    pub unsafe fn broadcast<T: Element>(self, data: *mut [T], root: usize) -> Result<()> {
        let (start, count) = (data.cast(), data.len());
        submit!(self, sys::ddp_broadcast, start, start, count, T::DTYPE.0, c_index(root))
    }

    #[inline]
    pub unsafe fn reduce<T: Element>(self, data: *mut [T], op: Op, root: usize) -> Result<()> {
        let (start, count) = (data.cast(), data.len());
        let output = if self.is(root) { start } else { null_mut() };
        submit!(self, sys::ddp_reduce, start, output, count, T::DTYPE.0, op as i32, c_index(root))
    }

    #[inline]
    pub unsafe fn allgather<T: Element>(self, input: *const [T], output: *mut [T]) -> Result<()> {
        self.require_blocks("output", output.len(), input.len())?;
        submit!(self, sys::ddp_allgather, input.cast(), output.cast(), input.len(), T::DTYPE.0)
    }

    #[inline]
    pub unsafe fn allgather_in_place<T: Element>(self, data: *mut [T]) -> Result<()> {
        let count = self.block_of("data", data.len())?;
        let own = data.cast::<T>().wrapping_add(count * self.comm.rank());
        submit!(self, sys::ddp_allgather, own.cast(), data.cast(), count, T::DTYPE.0)
    }

    #[inline]
    pub unsafe fn reduce_scatter<T: Element>(
        self,
        input: *const [T],
        output: *mut [T],
        op: Op,
    ) -> Result<()> {
        let (count, op) = (output.len(), op as i32);
        self.require_blocks("input", input.len(), count)?;
        submit!(self, sys::ddp_reduce_scatter, input.cast(), output.cast(), count, T::DTYPE.0, op)
    }

    #[inline]
    pub unsafe fn gather<T: Element>(
        self,
        input: *const [T],
        output: *mut [T],
        root: usize,
    ) -> Result<()> {
        let mut to = null_mut();
        if self.is(root) {
            self.require_blocks("output", output.len(), input.len())?;
            to = output.cast();
        }
        submit!(self, sys::ddp_gather, input.cast(), to, input.len(), T::DTYPE.0, c_index(root))
    }

    #[inline]
    pub unsafe fn scatter<T: Element>(
        self,
        input: *const [T],
        output: *mut [T],
        root: usize,
    ) -> Result<()> {
        let (mut from, count) = (null(), output.len());
        if self.is(root) {
            self.require_blocks("input", input.len(), count)?;
            from = input.cast();
        }
        submit!(self, sys::ddp_scatter, from, output.cast(), count, T::DTYPE.0, c_index(root))
    }

    #[inline]
    pub unsafe fn alltoall<T: Element>(self, input: *const [T], output: *mut [T]) -> Result<()> {
        let count = self.block_of("input", input.len())?;
        self.require("output", output.len(), input.len())?;
        submit!(self, sys::ddp_alltoall, input.cast(), output.cast(), count, T::DTYPE.0)
    }

    pub unsafe fn allgatherv<T: Element>(
        self,
        input: *const [T],
        output: *mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.require("input", input.len(), self.require_counts("output", output.len(), counts)?)?;
        let (from, to) = (input.cast(), output.cast());
        submit!(self, sys::ddp_allgatherv, from, to, counts.as_ptr(), null(), T::DTYPE.0)
    }

    pub unsafe fn reduce_scatterv<T: Element>(
        self,
        input: *const [T],
        output: *mut [T],
        counts: &[usize],
        op: Op,
    ) -> Result<()> {
        self.require("output", output.len(), self.require_counts("input", input.len(), counts)?)?;
        let (from, to, op) = (input.cast(), output.cast(), op as i32);
        submit!(self, sys::ddp_reduce_scatterv, from, counts.as_ptr(), null(), to, T::DTYPE.0, op)
    }

    pub unsafe fn gatherv<T: Element>(
        self,
        input: *const [T],
        output: *mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        let (mut to, mut blocks) = (null_mut(), null());
        if self.is(root) {
            self.require_counts("output", output.len(), counts)?;
            (to, blocks) = (output.cast(), counts.as_ptr());
        }
        let (from, count, root) = (input.cast(), input.len(), c_index(root));
        submit!(self, sys::ddp_gatherv, from, count, to, blocks, null(), T::DTYPE.0, root)
    }

    pub unsafe fn scatterv<T: Element>(
        self,
        input: *const [T],
        output: *mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        let (mut from, mut blocks) = (null(), null());
        if self.is(root) {
            self.require_counts("input", input.len(), counts)?;
            (from, blocks) = (input.cast(), counts.as_ptr());
        }
        let (to, count, root) = (output.cast(), output.len(), c_index(root));
        submit!(self, sys::ddp_scatterv, from, blocks, null(), to, count, T::DTYPE.0, root)
    }

    pub unsafe fn alltoallv<T: Element>(
        self,
        input: *const [T],
        output: *mut [T],
        input_counts: &[usize],
        output_counts: &[usize],
    ) -> Result<()> {
        self.require_counts("input", input.len(), input_counts)?;
        self.require_counts("output", output.len(), output_counts)?;
        let (from, sent) = (input.cast(), input_counts.as_ptr());
        let (to, expected) = (output.cast(), output_counts.as_ptr());
        submit!(self, sys::ddp_alltoallv, from, sent, null(), to, expected, null(), T::DTYPE.0)
    }

    #[inline]
    pub unsafe fn send<T: Element>(self, input: *const [T], to: usize, tag: i32) -> Result<()> {
        submit!(self, sys::ddp_send, input.cast(), input.len(), T::DTYPE.0, c_index(to), tag)
    }

    #[inline]
    pub unsafe fn recv<T: Element>(self, output: *mut [T], from: usize, tag: i32) -> Result<()> {
        let (to, count) = (output.cast(), output.len());
        submit!(self, sys::ddp_recv, to, count, T::DTYPE.0, c_index(from), tag, null_mut())
    }
}
