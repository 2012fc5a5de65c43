//! The order of work in a micro-batch pipeline, and its splits of a batch and of a model.
//!
//! These functions only compute: the caller runs the passes and the messages.
//!
//! ```
//! use libddp::pipeline::{self, Action::*, Schedule};
//!
//! assert_eq!(pipeline::split_layers(&[4.0, 1.0, 1.0, 2.0], 2)?, [0..1, 1..4]);
//! assert_eq!(pipeline::split_batch(7, 2)?, [0..4, 4..7]);
//! assert_eq!(
//!     Schedule::OneFOneB.actions(2, 0, 1)?,
//!     [Forward(0), SendActivation(0), RecvGradient(0), Backward(0)]
//! );
//! # Ok::<(), libddp::Error>(())
//! ```

use std::ops::Range;
use std::ptr;

use crate::error::check;
use crate::library::check_version;
use crate::{Error, ErrorKind, Result, sys};

/// The order of a stage's passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// Stage `s` holds the activations of at most `stages - s` micro-batches.
    OneFOneB,
    /// All forward passes, then all backward ones.
    GPipe,
    /// No backward pass, as for evaluation.
    Forward,
}

/// What a stage does next, and with which micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Waits for its activation, if one was to be received, and runs the forward pass.
    Forward(usize),
    /// Likewise with its gradient and the backward pass.
    Backward(usize),
    /// Starts a receive from the stage before.
    RecvActivation(usize),
    /// Starts a send to the next stage.
    SendActivation(usize),
    /// Starts a receive from the next stage.
    RecvGradient(usize),
    /// Starts a send to the stage before.
    SendGradient(usize),
}

impl Schedule {
    /// What a stage, counted from 0, does for one batch. Wait for its sends at the end.
    pub fn actions(self, stages: usize, stage: usize, micro_batches: usize) -> Result<Vec<Action>> {
        check_version()?;
        let kind = match self {
            Self::OneFOneB => sys::DDP_SCHEDULE_1F1B,
            Self::GPipe => sys::DDP_SCHEDULE_GPIPE,
            Self::Forward => sys::DDP_SCHEDULE_FORWARD,
        };
        let (stages, stage) = (narrow(stages, "stages")?, narrow(stage, "stage")?);
        let all = narrow(micro_batches, "micro_batches")?;
        let list = |actions, capacity| {
            let mut count = 0;
            // SAFETY: there is room for `capacity` actions, which have their size.
            check(unsafe {
                sys::ddp_pipeline_schedule(kind, stages, stage, all, actions, capacity, &mut count)
            })
            .map(|()| count)
        };
        let mut actions = vec![sys::ddp_action::default(); list(ptr::null_mut(), 0)?];
        list(actions.as_mut_ptr(), actions.len())?;
        actions.iter().map(read_action).collect()
    }
}

fn read_action(action: &sys::ddp_action) -> Result<Action> {
    let kind = match action.kind {
        sys::DDP_ACTION_FORWARD => Action::Forward,
        sys::DDP_ACTION_BACKWARD => Action::Backward,
        sys::DDP_ACTION_RECV_ACTIVATION => Action::RecvActivation,
        sys::DDP_ACTION_SEND_ACTIVATION => Action::SendActivation,
        sys::DDP_ACTION_RECV_GRADIENT => Action::RecvGradient,
        sys::DDP_ACTION_SEND_GRADIENT => Action::SendGradient,
        other => {
            let message = format!("The library gave action {other}. Update this crate.");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
    };
    Ok(kind(action.micro_batch.unsigned_abs() as usize))
}

/// At most that many micro-batches of one size. The last may be smaller, but not empty.
pub fn split_batch(samples: usize, micro_batches: usize) -> Result<Vec<Range<usize>>> {
    check_version()?;
    let most = narrow(micro_batches, "micro_batches")?;
    let (mut bounds, mut count) = (vec![0; micro_batches + 1], 0);
    // SAFETY: there is room for one bound more than micro-batches.
    check(unsafe {
        sys::ddp_pipeline_split_batch(samples, most, bounds.as_mut_ptr(), &mut count)
    })?;
    Ok(ranges(&bounds[..=count.unsigned_abs() as usize]))
}

/// Each stage's layers, such that the dearest stage costs the least that is possible.
pub fn split_layers(costs: &[f64], stages: usize) -> Result<Vec<Range<usize>>> {
    check_version()?;
    let count = narrow(stages, "stages")?;
    let mut bounds = vec![0; stages.min(costs.len()) + 1];
    // SAFETY: more stages than layers are refused, so there is room for their bounds.
    check(unsafe {
        sys::ddp_pipeline_split_layers(costs.as_ptr(), costs.len(), count, bounds.as_mut_ptr())
    })?;
    Ok(ranges(&bounds))
}

fn narrow(number: usize, name: &str) -> Result<i32> {
    let refuse = |_| Error::argument(format!("{name} is {number}. Give at most {}.", i32::MAX));
    number.try_into().map_err(refuse)
}

fn ranges(bounds: &[usize]) -> Vec<Range<usize>> {
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}
