//! Tests in which each rank is a process. They are one program, to link only once.

#[macro_use]
mod job;

mod buckets;
mod collectives;
mod devices;
mod failures;
mod library;
mod pipeline;
mod servers;
mod sharded;
mod work;
