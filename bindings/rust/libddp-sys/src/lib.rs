//! The declarations of `ddp_abi.h`, which documents them. The crate `libddp` is the safe interface.
//!
//! `Default` gives a zeroed struct with its `struct_size` set. `tests/header.rs` holds this file to
//! the header, so keep to the plain forms that it reads.
#![no_std]
#![allow(non_camel_case_types, missing_docs)]

use core::ffi::{c_char, c_void};
use core::marker::{PhantomData, PhantomPinned};

#[repr(C)]
struct Opaque([u8; 0], PhantomData<(*mut u8, PhantomPinned)>);

macro_rules! sized_default {
    ($name:ident) => {
        impl Default for $name {
            #[inline]
            fn default() -> Self {
                // SAFETY: the fields are numbers, raw pointers and optional functions.
                Self { struct_size: size_of::<Self>(), ..unsafe { core::mem::zeroed() } }
            }
        }
    };
}

// ---- Status

pub type ddp_status = i32;
pub const DDP_OK: ddp_status = 0;
pub const DDP_PENDING: ddp_status = 1;
pub const DDP_CANCELLED: ddp_status = 2;
pub const DDP_ERROR_ARGUMENT: ddp_status = 3;
pub const DDP_ERROR_STATE: ddp_status = 4;
pub const DDP_ERROR_SETTING: ddp_status = 5;
pub const DDP_ERROR_UNSUPPORTED: ddp_status = 6;
pub const DDP_ERROR_RESOURCE: ddp_status = 7;
pub const DDP_ERROR_SYSTEM: ddp_status = 8;
pub const DDP_ERROR_TIMEOUT: ddp_status = 9;
pub const DDP_ERROR_PEER_LOST: ddp_status = 10;
pub const DDP_ERROR_MISMATCH: ddp_status = 11;
pub const DDP_ERROR_INTERRUPTED: ddp_status = 12;
pub const DDP_ERROR_ABORTED: ddp_status = 13;
pub const DDP_ERROR_FORKED: ddp_status = 14;
pub const DDP_ERROR_EXCLUDED: ddp_status = 15;
pub const DDP_ERROR_NOT_FINITE: ddp_status = 16;
pub const DDP_ERROR_DEVICE: ddp_status = 17;

unsafe extern "C" {
    pub fn ddp_status_name(status: ddp_status) -> *const c_char;
    pub fn ddp_last_error() -> *const c_char;
}

// ---- The library

pub const DDP_VERSION_MAJOR: i32 = 1;
pub const DDP_VERSION_MINOR: i32 = 0;
pub const DDP_VERSION_PATCH: i32 = 0;

pub const DDP_CAPABILITY_SHARED_MEMORY: u64 = 1;
pub const DDP_CAPABILITY_UCX: u64 = 2;
pub const DDP_CAPABILITY_CUDA_KERNELS: u64 = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_info {
    pub struct_size: usize,
    pub capabilities: u64,
    pub version: *const c_char,
    pub kernels: *const c_char,
    pub available_kernels: *const c_char,
    pub transports: *const c_char,
}

sized_default!(ddp_info);

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_setting {
    pub struct_size: usize,
    pub name: *const c_char,
    pub value: *const c_char,
    pub default_value: *const c_char,
    pub meaning: *const c_char,
}

sized_default!(ddp_setting);

pub type ddp_log_level = i32;
pub const DDP_LOG_WARNING: ddp_log_level = 1;
pub const DDP_LOG_DEBUG: ddp_log_level = 2;

pub type ddp_log_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, level: ddp_log_level, message: *const c_char)>;

unsafe extern "C" {
    pub fn ddp_version() -> i32;
    pub fn ddp_get_info(info: *mut ddp_info) -> ddp_status;
    pub fn ddp_setting_count() -> i32;
    pub fn ddp_get_setting(index: i32, setting: *mut ddp_setting) -> ddp_status;
    pub fn ddp_set_log_callback(log: ddp_log_fn, user: *mut c_void);
}

// ---- Element types, reductions, devices

pub type ddp_dtype = i32;
pub const DDP_FLOAT32: ddp_dtype = 1;
pub const DDP_FLOAT64: ddp_dtype = 2;
pub const DDP_FLOAT16: ddp_dtype = 3;
pub const DDP_BFLOAT16: ddp_dtype = 4;
pub const DDP_INT8: ddp_dtype = 5;
pub const DDP_UINT8: ddp_dtype = 6;
pub const DDP_INT32: ddp_dtype = 7;
pub const DDP_INT64: ddp_dtype = 8;

pub type ddp_op = i32;
pub const DDP_SUM: ddp_op = 1;
pub const DDP_AVG: ddp_op = 2;
pub const DDP_PROD: ddp_op = 3;
pub const DDP_MIN: ddp_op = 4;
pub const DDP_MAX: ddp_op = 5;
pub const DDP_BIT_AND: ddp_op = 6;
pub const DDP_BIT_OR: ddp_op = 7;
pub const DDP_BIT_XOR: ddp_op = 8;
pub const DDP_LOGICAL_AND: ddp_op = 9;
pub const DDP_LOGICAL_OR: ddp_op = 10;
pub const DDP_LOGICAL_XOR: ddp_op = 11;

pub type ddp_device_type = i32;
pub const DDP_DEVICE_HOST: ddp_device_type = 0;
pub const DDP_DEVICE_CUDA: ddp_device_type = 1;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_device_info {
    pub struct_size: usize,
    pub device_count: i32,
    pub driver_version: i32,
    pub transport_version: i32,
    pub has_kernels: i32,
    pub driver: *const c_char,
    pub transport: *const c_char,
    pub kernels: *const c_char,
}

sized_default!(ddp_device_info);

unsafe extern "C" {
    pub fn ddp_dtype_size(dtype: ddp_dtype) -> usize;
    pub fn ddp_dtype_name(dtype: ddp_dtype) -> *const c_char;
    pub fn ddp_get_device_info(
        device_type: ddp_device_type,
        info: *mut ddp_device_info,
    ) -> ddp_status;
}

// ---- Communicators

#[repr(C)]
pub struct ddp_comm(Opaque);

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_store {
    pub struct_size: usize,
    pub user: *mut c_void,
    pub set: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            key: *const c_char,
            value: *const c_void,
            bytes: usize,
        ) -> ddp_status,
    >,
    pub get: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            key: *const c_char,
            value: *mut c_void,
            capacity: usize,
            bytes: *mut usize,
        ) -> ddp_status,
    >,
}

sized_default!(ddp_store);

pub type ddp_interrupted_fn = Option<unsafe extern "C" fn(user: *mut c_void) -> i32>;
pub const DDP_COMM_SET_RANK: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_comm_options {
    pub struct_size: usize,
    pub set: u64,
    pub rank: i32,
    pub size: i32,
    pub address: *const c_char,
    pub store: *const ddp_store,
    pub timeout_seconds: f64,
    pub interrupted: ddp_interrupted_fn,
    pub interrupted_user: *mut c_void,
    pub token: *const c_char,
}

sized_default!(ddp_comm_options);

pub const DDP_NO_COLOUR: i32 = -1;

unsafe extern "C" {
    pub fn ddp_comm_create(
        options: *const ddp_comm_options,
        comm: *mut *mut ddp_comm,
    ) -> ddp_status;
    pub fn ddp_comm_split(
        comm: *mut ddp_comm,
        colour: i32,
        key: i32,
        derived: *mut *mut ddp_comm,
    ) -> ddp_status;
    pub fn ddp_comm_subset(
        comm: *mut ddp_comm,
        ranks: *const i32,
        count: i32,
        derived: *mut *mut ddp_comm,
    ) -> ddp_status;
    pub fn ddp_comm_destroy(comm: *mut ddp_comm) -> ddp_status;
    pub fn ddp_comm_attach_device(
        comm: *mut ddp_comm,
        device_type: ddp_device_type,
        device_index: i32,
    ) -> ddp_status;
    pub fn ddp_comm_device_transport(comm: *const ddp_comm) -> *const c_char;
    pub fn ddp_comm_synchronize(comm: *mut ddp_comm) -> ddp_status;
    pub fn ddp_comm_rank(comm: *const ddp_comm) -> i32;
    pub fn ddp_comm_size(comm: *const ddp_comm) -> i32;
    pub fn ddp_comm_host(comm: *const ddp_comm, rank: i32) -> i32;
    pub fn ddp_comm_job_rank(comm: *const ddp_comm, rank: i32) -> i32;
    pub fn ddp_comm_refuse(comm: *mut ddp_comm, reason: *const c_char) -> ddp_status;
}

// ---- Failure, recovery and stopping

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_failure {
    pub struct_size: usize,
    pub status: ddp_status,
    pub rank: i32,
    pub number: u64,
    pub operation: *const c_char,
    pub message: *const c_char,
}

sized_default!(ddp_failure);

unsafe extern "C" {
    pub fn ddp_comm_abort(comm: *mut ddp_comm, reason: *const c_char) -> ddp_status;
    pub fn ddp_comm_failure(comm: *mut ddp_comm, report: *mut ddp_failure) -> ddp_status;
    pub fn ddp_comm_shrink(
        comm: *mut ddp_comm,
        progress: i64,
        timeout_seconds: f64,
        shrunk: *mut *mut ddp_comm,
        furthest: *mut i32,
    ) -> ddp_status;
    pub fn ddp_comm_request_stop(comm: *mut ddp_comm);
    pub fn ddp_comm_should_stop(comm: *mut ddp_comm, requester: *mut i32) -> ddp_status;
}

// ---- What a rank has done

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_counters {
    pub struct_size: usize,
    pub operations: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub network_bytes_sent: u64,
    pub network_bytes_received: u64,
    pub seconds_waiting: f64,
    pub seconds_overlapped: f64,
    pub seconds_for_slowest: f64,
    pub slowest_rank: i32,
    pub running: i32,
}

sized_default!(ddp_counters);

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_operation {
    pub struct_size: usize,
    pub name: *const c_char,
    pub number: u64,
    pub bucket_set: u64,
    pub count: u64,
    pub start: f64,
    pub seconds: f64,
    pub status: ddp_status,
    pub dtype: ddp_dtype,
    pub op: ddp_op,
    pub peer: i32,
    pub tag: i32,
    pub communicator: i32,
    pub label: [c_char; 64],
}

sized_default!(ddp_operation);

unsafe extern "C" {
    pub fn ddp_comm_counters(comm: *mut ddp_comm, counters: *mut ddp_counters) -> ddp_status;
    pub fn ddp_comm_history(
        comm: *mut ddp_comm,
        operations: *mut ddp_operation,
        capacity: usize,
        count: *mut usize,
    ) -> ddp_status;
    pub fn ddp_comm_write_timeline(comm: *mut ddp_comm, path: *const c_char) -> ddp_status;
}

// ---- Memory

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_mem_options {
    pub struct_size: usize,
    pub device_type: ddp_device_type,
    pub device_index: i32,
}

sized_default!(ddp_mem_options);

unsafe extern "C" {
    pub fn ddp_mem_alloc(
        comm: *mut ddp_comm,
        bytes: usize,
        options: *const ddp_mem_options,
        data: *mut *mut c_void,
    ) -> ddp_status;
    pub fn ddp_mem_free(data: *mut c_void) -> ddp_status;
}

// ---- Work handles

#[repr(C)]
pub struct ddp_work(Opaque);

pub type ddp_work_fn = Option<unsafe extern "C" fn(user: *mut c_void, status: ddp_status)>;

unsafe extern "C" {
    pub fn ddp_work_test(work: *mut ddp_work) -> ddp_status;
    pub fn ddp_work_wait(work: *mut ddp_work, timeout_seconds: f64) -> ddp_status;
    pub fn ddp_work_wait_on_stream(work: *mut ddp_work, stream: *mut c_void) -> ddp_status;
    pub fn ddp_work_on_complete(
        work: *mut ddp_work,
        on_complete: ddp_work_fn,
        user: *mut c_void,
    ) -> ddp_status;
    pub fn ddp_work_release(work: *mut ddp_work) -> ddp_status;
}

// ---- Collectives

#[repr(C)]
pub struct ddp_group(Opaque);

#[repr(C)]
pub struct ddp_scaler(Opaque);

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_device_statistics {
    pub sum_of_squares: f64,
    pub max_abs: f64,
    pub not_finite: f32,
    pub tensor: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_call_options {
    pub struct_size: usize,
    pub device_type: ddp_device_type,
    pub device_index: i32,
    pub stream: *mut c_void,
    pub timeout_seconds: f64,
    pub label: *const c_char,
    pub group: *mut ddp_group,
    pub device_statistics: *mut ddp_device_statistics,
    pub unscale: *const ddp_scaler,
}

sized_default!(ddp_call_options);

unsafe extern "C" {
    pub fn ddp_allreduce(
        comm: *mut ddp_comm,
        input: *const c_void,
        out: *mut c_void,
        count: usize,
        dtype: ddp_dtype,
        op: ddp_op,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_broadcast(
        comm: *mut ddp_comm,
        input: *const c_void,
        out: *mut c_void,
        count: usize,
        dtype: ddp_dtype,
        root: i32,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_allgather(
        comm: *mut ddp_comm,
        input: *const c_void,
        out: *mut c_void,
        count: usize,
        dtype: ddp_dtype,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_reduce(
        comm: *mut ddp_comm,
        input: *const c_void,
        out: *mut c_void,
        count: usize,
        dtype: ddp_dtype,
        op: ddp_op,
        root: i32,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_reduce_scatter(
        comm: *mut ddp_comm,
        input: *const c_void,
        out: *mut c_void,
        count: usize,
        dtype: ddp_dtype,
        op: ddp_op,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_gather(
        comm: *mut ddp_comm,
        input: *const c_void,
        out: *mut c_void,
        count: usize,
        dtype: ddp_dtype,
        root: i32,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_scatter(
        comm: *mut ddp_comm,
        input: *const c_void,
        out: *mut c_void,
        count: usize,
        dtype: ddp_dtype,
        root: i32,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_alltoall(
        comm: *mut ddp_comm,
        input: *const c_void,
        out: *mut c_void,
        count: usize,
        dtype: ddp_dtype,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_barrier(
        comm: *mut ddp_comm,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
}

// ---- Collectives with a count for each rank

unsafe extern "C" {
    pub fn ddp_allgatherv(
        comm: *mut ddp_comm,
        input: *const c_void,
        out: *mut c_void,
        counts: *const usize,
        offsets: *const usize,
        dtype: ddp_dtype,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_reduce_scatterv(
        comm: *mut ddp_comm,
        input: *const c_void,
        counts: *const usize,
        offsets: *const usize,
        out: *mut c_void,
        dtype: ddp_dtype,
        op: ddp_op,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_gatherv(
        comm: *mut ddp_comm,
        input: *const c_void,
        in_count: usize,
        out: *mut c_void,
        out_counts: *const usize,
        out_offsets: *const usize,
        dtype: ddp_dtype,
        root: i32,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_scatterv(
        comm: *mut ddp_comm,
        input: *const c_void,
        in_counts: *const usize,
        in_offsets: *const usize,
        out: *mut c_void,
        out_count: usize,
        dtype: ddp_dtype,
        root: i32,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_alltoallv(
        comm: *mut ddp_comm,
        input: *const c_void,
        in_counts: *const usize,
        in_offsets: *const usize,
        out: *mut c_void,
        out_counts: *const usize,
        out_offsets: *const usize,
        dtype: ddp_dtype,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
}

// ---- Sends and receives

pub const DDP_ANY_RANK: i32 = -1;
pub const DDP_ANY_TAG: i32 = -1;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_message {
    pub struct_size: usize,
    pub rank: i32,
    pub tag: i32,
    pub count: usize,
}

sized_default!(ddp_message);

unsafe extern "C" {
    pub fn ddp_send(
        comm: *mut ddp_comm,
        input: *const c_void,
        count: usize,
        dtype: ddp_dtype,
        to: i32,
        tag: i32,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_recv(
        comm: *mut ddp_comm,
        out: *mut c_void,
        count: usize,
        dtype: ddp_dtype,
        from: i32,
        tag: i32,
        message: *mut ddp_message,
        options: *const ddp_call_options,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
}

// ---- Groups

unsafe extern "C" {
    pub fn ddp_group_create(comm: *mut ddp_comm, group: *mut *mut ddp_group) -> ddp_status;
    pub fn ddp_group_submit(group: *mut ddp_group, work: *mut *mut ddp_work) -> ddp_status;
    pub fn ddp_group_destroy(group: *mut ddp_group) -> ddp_status;
}

// ---- Gradient buckets

#[repr(C)]
pub struct ddp_buckets(Opaque);

pub type ddp_bucket_fn = Option<unsafe extern "C" fn(user: *mut c_void, bucket: i32)>;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_region {
    pub struct_size: usize,
    pub data: *mut c_void,
    pub count: usize,
    pub dtype: ddp_dtype,
    pub bucket: i32,
    pub stream: *mut c_void,
}

sized_default!(ddp_region);

pub type ddp_reduce_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, bucket: *const ddp_region) -> ddp_status>;

pub type ddp_strategy = i32;
pub const DDP_STRATEGY_ALLREDUCE: ddp_strategy = 0;
pub const DDP_STRATEGY_SHARDED: ddp_strategy = 1;
pub const DDP_STRATEGY_SHARDED_GRADIENTS: ddp_strategy = 2;
pub const DDP_STRATEGY_PARAMETER_SERVER: ddp_strategy = 3;
pub const DDP_STRATEGY_BYTEPS: ddp_strategy = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_buckets_options {
    pub struct_size: usize,
    pub bucket_bytes: usize,
    pub on_bucket: ddp_bucket_fn,
    pub on_bucket_user: *mut c_void,
    pub compression: ddp_dtype,
    pub error_feedback: i32,
    pub reduce: ddp_reduce_fn,
    pub reduce_user: *mut c_void,
    pub reduce_comm: *mut ddp_comm,
    pub device_type: ddp_device_type,
    pub device_index: i32,
    pub strategy: ddp_strategy,
    pub staleness: i32,
    pub servers: *const c_char,
    pub shared_servers: i64,
}

sized_default!(ddp_buckets_options);

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_tensor {
    pub struct_size: usize,
    pub name: *const c_char,
    pub count: usize,
    pub dtype: ddp_dtype,
    pub device_type: ddp_device_type,
    pub data: *mut c_void,
}

sized_default!(ddp_tensor);

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_step_result {
    pub struct_size: usize,
    pub step: u64,
    pub total_weight: f64,
    pub sum_of_squares: f64,
    pub max_abs: f64,
    pub not_finite: i32,
    pub unused_count: i32,
    pub unused: *const i32,
    pub should_stop: i32,
    pub stop_rank: i32,
}

sized_default!(ddp_step_result);

unsafe extern "C" {
    pub fn ddp_buckets_create(
        comm: *mut ddp_comm,
        options: *const ddp_buckets_options,
        buckets: *mut *mut ddp_buckets,
    ) -> ddp_status;
    pub fn ddp_buckets_destroy(buckets: *mut ddp_buckets) -> ddp_status;
    pub fn ddp_buckets_declare(
        buckets: *mut ddp_buckets,
        tensor: *const ddp_tensor,
        index: *mut i32,
    ) -> ddp_status;
    pub fn ddp_buckets_commit(buckets: *mut ddp_buckets) -> ddp_status;
    pub fn ddp_buckets_count(buckets: *const ddp_buckets) -> i32;
    pub fn ddp_buckets_gradient(
        buckets: *const ddp_buckets,
        index: i32,
        region: *mut ddp_region,
    ) -> ddp_status;
    pub fn ddp_buckets_bucket(
        buckets: *const ddp_buckets,
        index: i32,
        region: *mut ddp_region,
    ) -> ddp_status;
    pub fn ddp_buckets_residual(
        buckets: *const ddp_buckets,
        index: i32,
        region: *mut ddp_region,
    ) -> ddp_status;
    pub fn ddp_buckets_watch(
        buckets: *mut ddp_buckets,
        index: i32,
        parameter: *const c_void,
        bytes: usize,
    ) -> ddp_status;
    pub fn ddp_buckets_next_watched(buckets: *const ddp_buckets) -> i32;
    pub fn ddp_buckets_set_stream(buckets: *mut ddp_buckets, stream: *mut c_void) -> ddp_status;
    pub fn ddp_buckets_begin(
        buckets: *mut ddp_buckets,
        weight: f64,
        multiplier: f64,
        loss_scale: f64,
    ) -> ddp_status;
    pub fn ddp_buckets_begin_with_scaler(
        buckets: *mut ddp_buckets,
        weight: f64,
        multiplier: f64,
        scaler: *const ddp_scaler,
    ) -> ddp_status;
    pub fn ddp_buckets_ready(buckets: *mut ddp_buckets, index: i32) -> ddp_status;
    pub fn ddp_buckets_finish(buckets: *mut ddp_buckets, work: *mut *mut ddp_work) -> ddp_status;
    pub fn ddp_buckets_cancel(buckets: *mut ddp_buckets, work: *mut *mut ddp_work) -> ddp_status;
    pub fn ddp_buckets_result(
        buckets: *mut ddp_buckets,
        result: *mut ddp_step_result,
    ) -> ddp_status;
    pub fn ddp_buckets_peek(buckets: *mut ddp_buckets, result: *mut ddp_step_result) -> ddp_status;
    pub fn ddp_check_replicas(
        comm: *mut ddp_comm,
        tensors: *const ddp_tensor,
        count: usize,
    ) -> ddp_status;
}

// ---- Statistics, casts and clipping

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_statistics {
    pub struct_size: usize,
    pub sum_of_squares: f64,
    pub max_abs: f64,
    pub not_finite: i64,
    pub tensor: i32,
    pub rank: i32,
    pub name: [c_char; 128],
}

sized_default!(ddp_statistics);

pub type ddp_clip = i32;
pub const DDP_CLIP_NORM_2: ddp_clip = 1;
pub const DDP_CLIP_NORM_INFINITY: ddp_clip = 2;
pub const DDP_CLIP_VALUE: ddp_clip = 3;

unsafe extern "C" {
    pub fn ddp_tensors_scale(
        tensors: *const ddp_tensor,
        count: usize,
        factor: f64,
        statistics: *mut ddp_statistics,
        options: *const ddp_call_options,
    ) -> ddp_status;
    pub fn ddp_tensors_copy(
        input: *const ddp_tensor,
        out: *const ddp_tensor,
        count: usize,
        factor: f64,
        statistics: *mut ddp_statistics,
        options: *const ddp_call_options,
    ) -> ddp_status;
    pub fn ddp_tensors_add(
        input: *const ddp_tensor,
        out: *const ddp_tensor,
        count: usize,
        factor: f64,
        statistics: *mut ddp_statistics,
        options: *const ddp_call_options,
    ) -> ddp_status;
    pub fn ddp_tensors_clip(
        tensors: *const ddp_tensor,
        count: usize,
        kind: ddp_clip,
        limit: f64,
        statistics: *const ddp_statistics,
        options: *const ddp_call_options,
    ) -> ddp_status;
    pub fn ddp_buckets_statistics(
        buckets: *mut ddp_buckets,
        statistics: *mut ddp_statistics,
    ) -> ddp_status;
    pub fn ddp_buckets_device_statistics(
        buckets: *mut ddp_buckets,
        statistics: *mut *mut ddp_device_statistics,
    ) -> ddp_status;
    pub fn ddp_buckets_clip(
        buckets: *mut ddp_buckets,
        kind: ddp_clip,
        limit: f64,
        statistics: *const ddp_statistics,
    ) -> ddp_status;
    pub fn ddp_combine_statistics(
        comm: *mut ddp_comm,
        statistics: *mut ddp_statistics,
    ) -> ddp_status;
}

// ---- Sets that hold parameters

pub type ddp_optimizer_kind = i32;
pub const DDP_SGD: ddp_optimizer_kind = 1;
pub const DDP_ADAM: ddp_optimizer_kind = 2;
pub const DDP_ADAMW: ddp_optimizer_kind = 3;

pub const DDP_OPTIMIZER_SET_BETA1: u64 = 1;
pub const DDP_OPTIMIZER_SET_BETA2: u64 = 2;
pub const DDP_OPTIMIZER_SET_EPSILON: u64 = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_optimizer {
    pub struct_size: usize,
    pub set: u64,
    pub kind: ddp_optimizer_kind,
    pub nesterov: i32,
    pub learning_rate: f64,
    pub weight_decay: f64,
    pub momentum: f64,
    pub dampening: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
}

sized_default!(ddp_optimizer);

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_shard {
    pub struct_size: usize,
    pub offset: usize,
    pub count: usize,
    pub gradient: *mut c_void,
    pub parameter: *mut c_void,
}

sized_default!(ddp_shard);

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_optimizer_state {
    pub struct_size: usize,
    pub updates: i64,
    pub master: *mut c_void,
    pub first_moment: *mut c_void,
    pub second_moment: *mut c_void,
}

sized_default!(ddp_optimizer_state);

unsafe extern "C" {
    pub fn ddp_buckets_parameter(
        buckets: *const ddp_buckets,
        index: i32,
        region: *mut ddp_region,
    ) -> ddp_status;
    pub fn ddp_buckets_update(
        buckets: *mut ddp_buckets,
        groups: *const ddp_optimizer,
        group_count: usize,
        group_of: *const i32,
        work: *mut *mut ddp_work,
    ) -> ddp_status;
    pub fn ddp_buckets_shard(
        buckets: *mut ddp_buckets,
        index: i32,
        shard: *mut ddp_shard,
    ) -> ddp_status;
    pub fn ddp_buckets_gather_state(
        buckets: *mut ddp_buckets,
        index: i32,
        state: *mut ddp_optimizer_state,
    ) -> ddp_status;
    pub fn ddp_buckets_load_state(
        buckets: *mut ddp_buckets,
        index: i32,
        state: *const ddp_optimizer_state,
    ) -> ddp_status;
    pub fn ddp_buckets_state_bytes(buckets: *const ddp_buckets) -> usize;
}

// ---- Servers

#[repr(C)]
pub struct ddp_server(Opaque);

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_server_options {
    pub struct_size: usize,
    pub address: *const c_char,
    pub token: *const c_char,
}

sized_default!(ddp_server_options);

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_server_load {
    pub struct_size: usize,
    pub open_sets: u64,
    pub served_sets: u64,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub state_bytes: u64,
}

sized_default!(ddp_server_load);

unsafe extern "C" {
    pub fn ddp_buckets_settle(buckets: *mut ddp_buckets) -> ddp_status;
    pub fn ddp_buckets_lost_workers(
        buckets: *mut ddp_buckets,
        ranks: *mut i32,
        capacity: usize,
        count: *mut usize,
    ) -> ddp_status;
    pub fn ddp_server_create(
        options: *const ddp_server_options,
        server: *mut *mut ddp_server,
    ) -> ddp_status;
    pub fn ddp_server_destroy(server: *mut ddp_server) -> ddp_status;
    pub fn ddp_server_address(server: *const ddp_server) -> *const c_char;
    pub fn ddp_server_get_load(server: *const ddp_server, load: *mut ddp_server_load)
    -> ddp_status;
}

// ---- Pipelines

pub type ddp_schedule = i32;
pub const DDP_SCHEDULE_1F1B: ddp_schedule = 1;
pub const DDP_SCHEDULE_GPIPE: ddp_schedule = 2;
pub const DDP_SCHEDULE_FORWARD: ddp_schedule = 3;

pub type ddp_action_kind = i32;
pub const DDP_ACTION_FORWARD: ddp_action_kind = 1;
pub const DDP_ACTION_BACKWARD: ddp_action_kind = 2;
pub const DDP_ACTION_RECV_ACTIVATION: ddp_action_kind = 3;
pub const DDP_ACTION_SEND_ACTIVATION: ddp_action_kind = 4;
pub const DDP_ACTION_RECV_GRADIENT: ddp_action_kind = 5;
pub const DDP_ACTION_SEND_GRADIENT: ddp_action_kind = 6;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_action {
    pub struct_size: usize,
    pub kind: ddp_action_kind,
    pub micro_batch: i32,
}

sized_default!(ddp_action);

unsafe extern "C" {
    pub fn ddp_pipeline_schedule(
        schedule: ddp_schedule,
        stages: i32,
        stage: i32,
        micro_batches: i32,
        actions: *mut ddp_action,
        capacity: usize,
        count: *mut usize,
    ) -> ddp_status;
    pub fn ddp_pipeline_split_batch(
        samples: usize,
        most: i32,
        bounds: *mut usize,
        count: *mut i32,
    ) -> ddp_status;
    pub fn ddp_pipeline_split_layers(
        costs: *const f64,
        layers: usize,
        stages: i32,
        bounds: *mut usize,
    ) -> ddp_status;
}

// ---- Sampling

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_sampler {
    pub struct_size: usize,
    pub count: u64,
    pub seed: u64,
    pub epoch: u64,
    pub start: u64,
    pub batch_size: usize,
    pub ranks: i32,
    pub flags: u32,
}

sized_default!(ddp_sampler);

pub const DDP_SAMPLER_SHUFFLE: u32 = 1;
pub const DDP_SAMPLER_DROP_LAST: u32 = 2;

unsafe extern "C" {
    pub fn ddp_sampler_steps(sampler: *const ddp_sampler, steps: *mut u64) -> ddp_status;
    pub fn ddp_sampler_batch(
        sampler: *const ddp_sampler,
        step: u64,
        rank: i32,
        indices: *mut u64,
        count: *mut usize,
    ) -> ddp_status;
}

// ---- Loss scaling

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ddp_scaler_state {
    pub struct_size: usize,
    pub growth_factor: f64,
    pub backoff_factor: f64,
    pub min_scale: f64,
    pub max_scale: f64,
    pub growth_interval: i64,
    pub good_steps: i64,
    pub overflows: i64,
    pub hysteresis: i32,
    pub is_static: i32,
}

sized_default!(ddp_scaler_state);

unsafe extern "C" {
    pub fn ddp_scaler_create(
        scale: f64,
        state: *const ddp_scaler_state,
        scaler: *mut *mut ddp_scaler,
    ) -> ddp_status;
    pub fn ddp_scaler_destroy(scaler: *mut ddp_scaler) -> ddp_status;
    pub fn ddp_scaler_scale(scaler: *const ddp_scaler) -> f64;
    pub fn ddp_scaler_update(
        scaler: *mut ddp_scaler,
        statistics: *const ddp_statistics,
    ) -> ddp_status;
    pub fn ddp_scaler_move(
        scaler: *mut ddp_scaler,
        options: *const ddp_call_options,
        scale: *mut *const f32,
    ) -> ddp_status;
    pub fn ddp_scaler_update_on_device(
        scaler: *mut ddp_scaler,
        statistics: *const ddp_device_statistics,
        options: *const ddp_call_options,
    ) -> ddp_status;
    pub fn ddp_scaler_get_state(
        scaler: *const ddp_scaler,
        state: *mut ddp_scaler_state,
    ) -> ddp_status;
    pub fn ddp_scaler_set_state(
        scaler: *mut ddp_scaler,
        scale: f64,
        state: *const ddp_scaler_state,
    ) -> ddp_status;
    pub fn ddp_scaler_save(
        scaler: *const ddp_scaler,
        out: *mut c_void,
        capacity: usize,
        bytes: *mut usize,
    ) -> ddp_status;
    pub fn ddp_scaler_load(
        scaler: *mut ddp_scaler,
        input: *const c_void,
        bytes: usize,
    ) -> ddp_status;
}
