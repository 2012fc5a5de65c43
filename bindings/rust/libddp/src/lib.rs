//! Distributed training with libddp: collectives on slices, gradient buckets and loss scaling.
//!
//! Start a program with `ddp run -n 2`, torchrun, mpirun or srun. Alone, it is a world of one.
//!
//! ```
//! use libddp::{Communicator, Op};
//!
//! let world = Communicator::new()?;
//! let mut values = [1.0_f32, 2.0];
//! world.allreduce(&mut values, Op::Sum)?;
//! assert_eq!(values[1], 2.0 * world.size() as f32);
//! # Ok::<(), libddp::Error>(())
//! ```
//!
//! A *collective* function must be called by every rank, in the same order on each, with matching
//! arguments. [`Work`] describes calls that do not block, and [`Buckets`] a training step.

mod boundary;
mod buckets;
mod call;
mod collectives;
mod communicator;
pub mod device;
mod element;
mod error;
mod group;
mod insight;
mod join;
mod library;
mod memory;
mod optimizer;
pub mod pipeline;
mod sampler;
mod scaler;
mod server;
pub mod tensors;
mod work;

pub use buckets::{Buckets, BucketsBuilder, Gradient, Shard, StepResult, Terms};
pub use communicator::{Communicator, Configured, Message};
pub use element::{Bf16, Dtype, Element, F16, Float, FloatSlice, Op};
pub use error::{Error, ErrorKind, Result};
pub use group::Group;
pub use insight::{Counters, Failure, Operation};
pub use join::{CommunicatorBuilder, Store};
pub use libddp_sys as sys;
pub use library::{Info, LogLevel, Setting, Version, info, reset_log, set_log, settings, version};
pub use memory::{Buffer, Shared};
pub use optimizer::{Optimizer, OptimizerState, Strategy};
pub use sampler::Sampler;
pub use scaler::{Scaler, ScalerState};
pub use server::{Server, ServerLoad};
pub use work::Work;

#[cfg(doctest)]
#[doc = include_str!("../../../../docs/rust.md")]
struct Manual;
