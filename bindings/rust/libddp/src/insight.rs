//! What a rank has done, and what stopped it.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use crate::boundary::{array_text, c_name, index, text};
use crate::error::check;
use crate::{Communicator, Dtype, ErrorKind, Result, sys};

/// Totals for this rank, with the fields of `ddp_counters`.
pub type Counters = sys::ddp_counters;

/// The error that poisoned a communicator.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Failure {
    pub kind: ErrorKind,
    /// The rank that caused it, if that is known.
    pub rank: Option<usize>,
    /// Of the operation, counted from 1; 0 if none was running.
    pub number: u64,
    pub operation: String,
    pub message: String,
}

/// An entry of the history.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Operation {
    pub name: String,
    pub label: String,
    /// In its communicator or bucket set, from 1; 0 for a send or a receive.
    pub number: u64,
    /// 0 for the job's; this rank counts its derived ones from 1.
    pub communicator: i32,
    /// Counted from 1 in its communicator, or 0.
    pub bucket_set: u64,
    pub count: u64,
    pub dtype: Option<Dtype>,
    /// The root, or the other end of a message.
    pub peer: Option<usize>,
    pub tag: Option<i32>,
    /// Seconds since 1970.
    pub start: f64,
    pub seconds: f64,
    /// `None` while it is running.
    pub outcome: Option<std::result::Result<(), ErrorKind>>,
}

impl Communicator {
    /// The first error, which poisons the communicator, if there has been one.
    pub fn failure(&self) -> Result<Option<Failure>> {
        let mut raw = sys::ddp_failure::default();
        // SAFETY: the strings live as long as the communicator.
        unsafe {
            check(sys::ddp_comm_failure(self.raw, &mut raw))?;
            Ok((raw.status != sys::DDP_OK).then(|| Failure {
                kind: ErrorKind::of(raw.status),
                rank: index(raw.rank),
                number: raw.number,
                operation: text(raw.operation),
                message: text(raw.message),
            }))
        }
    }

    /// Operations, bytes and waiting time since the communicator was created.
    pub fn counters(&self) -> Result<Counters> {
        let mut counters = Counters::default();
        // SAFETY: the struct has its size.
        check(unsafe { sys::ddp_comm_counters(self.raw, &mut counters) })?;
        Ok(counters)
    }

    /// This rank's last operations, oldest first.
    pub fn history(&self) -> Result<Vec<Operation>> {
        let mut count = 0;
        // SAFETY: with no capacity only the count is written.
        check(unsafe { sys::ddp_comm_history(self.raw, ptr::null_mut(), 0, &mut count) })?;
        let mut raw = vec![sys::ddp_operation::default(); count];
        // SAFETY: the capacity is the vector's length.
        check(unsafe { sys::ddp_comm_history(self.raw, raw.as_mut_ptr(), raw.len(), &mut count) })?;
        let convert = |raw: &sys::ddp_operation| Operation {
            // SAFETY: lives for ever.
            name: unsafe { text(raw.name) },
            label: array_text(&raw.label),
            number: raw.number,
            communicator: raw.communicator,
            bucket_set: raw.bucket_set,
            count: raw.count,
            dtype: (raw.dtype != 0).then_some(Dtype(raw.dtype)),
            peer: index(raw.peer),
            tag: (raw.tag >= 0).then_some(raw.tag),
            start: raw.start,
            seconds: raw.seconds,
            outcome: match raw.status {
                sys::DDP_PENDING => None,
                sys::DDP_OK => Some(Ok(())),
                status => Some(Err(ErrorKind::of(status))),
            },
        };
        Ok(raw.iter().take(count).map(convert).collect())
    }

    /// Writes the history to a JSON file that Perfetto opens.
    pub fn write_timeline(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = c_name(path.as_ref().as_os_str().as_bytes(), "The path")?;
        // SAFETY: the handle is alive.
        check(unsafe { sys::ddp_comm_write_timeline(self.raw, path.as_ptr()) })
    }
}
