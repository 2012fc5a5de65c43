//! Each operation of `call.rs` in its forms: blocking, async, in a group, and on a device.
#![allow(unused_parens)]

use crate::call::Call;
use crate::device::Stream;
use crate::{Buffer, Communicator, Element, Group, Op, Result, Work};

/// An entry has the buffers in brackets, each with the name of its type in the async form.
macro_rules! operations {
    (collective: $is_collective:literal; $(
        $(#[$doc:meta])*
        $name:ident, $start:ident [$($buffer:ident: $B:ident $($mut:ident)?),+]
            ($($argument:ident: $type:ty),*);
    )*) => {
        impl Communicator {$(
            $(#[$doc])*
            #[inline]
            pub fn $name<T: Element>(
                &self, $($buffer: &$($mut)? [T],)+ $($argument: $type),*
            ) -> Result<()> {
                let call = Call::blocking(self, stringify!($name));
                // SAFETY: the call blocks, so the borrows last long enough.
                unsafe { call.$name::<T>($($buffer,)+ $($argument),*) }
            }

            #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), ").")]
            #[inline]
            pub fn $start<T: Element, $($B: Buffer<Element = T>),+>(
                &self, $($buffer: $B,)+ $($argument: $type),*
            ) -> Work<($($B),+)> {
                Work::start(($($buffer),+), |($($buffer),+), work| {
                    let call = Call { work, ..Call::blocking(self, stringify!($name)) };
                    // SAFETY: the work owns the buffers until it has completed.
                    unsafe { call.$name::<T>($($buffer.as_raw(),)+ $($argument),*) }
                })
            }
        )*}

        impl<'a> Group<'a> {$(
            #[doc = concat!("Adds [`Communicator::", stringify!($name), "`].")]
            pub fn $name<T: Element>(
                &mut self, $($buffer: &'a $($mut)? [T],)+ $($argument: $type),*
            ) -> &mut Self {
                // SAFETY: nothing runs before `submit`, which blocks within 'a.
                self.add(stringify!($name), $is_collective, |call| unsafe {
                    call.$name::<T>($($buffer,)+ $($argument),*)
                })
            }
        )*}

        impl Stream<'_> {$(
            #[doc = concat!("Puts [`Communicator::", stringify!($name), "`] in the stream.")]
            ///
            /// # Safety
            /// See [`Stream`].
            pub unsafe fn $name<T: Element>(
                &self, $($buffer: *mut [T],)+ $($argument: $type),*
            ) -> Result<()> {
                // SAFETY: the caller's promise.
                unsafe { self.call(stringify!($name)).$name::<T>($($buffer,)+ $($argument),*) }
            }

            #[doc = concat!("Starts [`Communicator::", stringify!($name), "`] beside the stream.")]
            ///
            /// # Safety
            /// See [`Stream`].
            pub unsafe fn $start<T: Element>(
                &self, $($buffer: *mut [T],)+ $($argument: $type),*
            ) -> Work<()> {
                Work::start((), |(), work| {
                    let call = Call { work, ..self.call(stringify!($name)) };
                    // SAFETY: the caller's promise.
                    unsafe { call.$name::<T>($($buffer,)+ $($argument),*) }
                })
            }
        )*}
    };
}

operations! {
    collective: true;

    /// Collective. Replaces `data` with the reduction of all ranks' `data`.
    allreduce, start_allreduce [data: B mut] (op: Op);

    /// Collective. `output` gets the reduction of all ranks' `input`, which has the same length.
    allreduce_into, start_allreduce_into [input: I, output: O mut] (op: Op);

    /// Collective. Replaces `data` with the root's.
    broadcast, start_broadcast [data: B mut] (root: usize);

    /// Collective. Replaces the root's `data` with the reduction of all ranks' `data`.
    reduce, start_reduce [data: B mut] (op: Op, root: usize);

    /// Collective. `output` gets every rank's `input`, in rank order.
    ///
    /// ```
    /// # let world = libddp::Communicator::new()?;
    /// let mut ranks = vec![-1; world.size()];
    /// world.allgather(&[world.rank() as i32], &mut ranks)?;
    /// assert_eq!(ranks[0], 0);
    /// # Ok::<(), libddp::Error>(())
    /// ```
    allgather, start_allgather [input: I, output: O mut] ();

    /// Collective. `data` has an equal block for each rank, and gets each from its owner.
    allgather_in_place, start_allgather_in_place [data: B mut] ();

    /// Collective. `input` has an equal block for each rank, and `output` gets the reduction of
    /// those for this one.
    reduce_scatter, start_reduce_scatter [input: I, output: O mut] (op: Op);

    /// Collective. The root's `output` gets every rank's `input`. Other ranks' may be empty.
    gather, start_gather [input: I, output: O mut] (root: usize);

    /// Collective. `output` gets this rank's block of the root's `input`. Other ranks' `input` may
    /// be empty.
    scatter, start_scatter [input: I, output: O mut] (root: usize);

    /// Collective. `input` has an equal block for each rank, and `output` gets one from each.
    alltoall, start_alltoall [input: I, output: O mut] ();

    /// As [`allgather`](Self::allgather), with `counts[r]` elements from rank `r`.
    allgatherv, start_allgatherv [input: I, output: O mut] (counts: &[usize]);

    /// As [`reduce_scatter`](Self::reduce_scatter), with `counts[r]` elements for rank `r`.
    reduce_scatterv, start_reduce_scatterv [input: I, output: O mut] (counts: &[usize], op: Op);

    /// As [`gather`](Self::gather), with `counts[r]` elements from rank `r`. Only the root needs
    /// the counts.
    gatherv, start_gatherv [input: I, output: O mut] (counts: &[usize], root: usize);

    /// As [`scatter`](Self::scatter), with `counts[r]` elements for rank `r`. Only the root needs
    /// the counts.
    scatterv, start_scatterv [input: I, output: O mut] (counts: &[usize], root: usize);

    /// As [`alltoall`](Self::alltoall), with a count for each block.
    alltoallv, start_alltoallv [input: I, output: O mut]
        (input_counts: &[usize], output_counts: &[usize]);
}

operations! {
    collective: false;

    /// Sends with a tag of 0 or more. It may wait for its receive, so an exchange needs a
    /// [`Group`] or async calls.
    send, start_send [input: B] (to: usize, tag: i32);

    /// Receives a message of exactly this length. See also [`recv_any`](Self::recv_any).
    recv, start_recv [output: B mut] (from: usize, tag: i32);
}

impl Communicator {
    /// Collective. Returns once every rank has called it.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        // SAFETY: has no buffers.
        unsafe { Call::blocking(self, "barrier").barrier() }
    }

    /// Starts [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Work<()> {
        Work::start((), |(), work| {
            // SAFETY: has no buffers.
            unsafe { Call { work, ..Call::blocking(self, "barrier") }.barrier() }
        })
    }
}
