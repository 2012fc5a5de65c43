//! Against the test doubles of the CUDA driver and NCCL, in the CMake build that `DDP_BUILD` names.

use std::ffi::{CString, c_char, c_void};
use std::{env, mem, ptr};

use libddp::ErrorKind::Argument;
use libddp::{Communicator, Op, Result, Scaler, Terms};

use crate::job::{assert_fails, run};

/// The host's view of the double's device memory.
///
/// # Safety
/// The memory is alive, and the device does not use it while the view is used.
unsafe fn view<'a>(memory: *mut [f32]) -> &'a mut [f32] {
    type HostView = unsafe extern "C" fn(*const c_void, usize) -> *mut f32;
    unsafe extern "C" {
        fn dlopen(path: *const c_char, flags: i32) -> *mut c_void;
        fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    }
    let path = CString::new(env::var("LIBDDP_CUDA_LIBRARY").unwrap()).unwrap();
    // SAFETY: the function has that type in cuda_double.h.
    unsafe {
        let symbol = dlsym(dlopen(path.as_ptr(), 2), c"cuda_double_host_view".as_ptr());
        let start =
            mem::transmute::<*mut c_void, HostView>(symbol)(memory.cast(), 4 * memory.len());
        std::slice::from_raw_parts_mut(start, memory.len())
    }
}

fn use_devices(world: Communicator) -> Result<()> {
    assert_eq!(libddp::device::info()?.device_count, 1);
    world.attach_device(0)?;
    assert_eq!(world.device_transport(), "nccl");
    let (stream, own) = (world.on_stream(0, ptr::null_mut()), world.rank() as f32 + 1.0);
    let memory = world.alloc_on_device::<f32>(0, 3)?;
    let mut builder = world.buckets().on_device(0);
    let gradient = builder.declare::<f32>("weight", 1);
    let (mut buckets, mut scaler) = (builder.commit()?, Scaler::new(2.0)?);
    assert_fails(buckets.gradient(gradient), Argument, "gradient_ptr");
    // SAFETY: the stream is the default one, and the host looks only after it has waited.
    unsafe {
        let data = memory.as_raw();
        view(data).fill(own);
        stream.allreduce(data, Op::Sum)?;
        let mut work = stream.start_allreduce(data, Op::Sum);
        work.wait_on_stream(ptr::null_mut())?;
        work.wait()?;
        world.synchronize()?;
        assert_eq!(view(data), [6.0; 3]);
        assert_fails(stream.allgather(data, data), Argument, "needs 6");

        assert!(!scaler.move_to_device(&stream)?.is_null());
        buckets.set_stream(ptr::null_mut())?;
        view(buckets.gradient_ptr(gradient)?)[0] = 4.0 * own;
        buckets.begin_with_scaler(Terms::sum_of(1), &scaler)?;
        buckets.ready(gradient)?;
        buckets.finish_without_result()?;
        assert_eq!(buckets.peek()?.total_weight, 2.0);
        scaler.update_on_device(buckets.device_statistics()?, &stream)?;
    }
    assert_eq!((buckets.result()?.norm, scaler.state()?.good_steps), (3.0, 1));
    assert!(buckets.bucket_region(0)?.count >= 1);
    world.barrier()
}

#[test]
#[ignore = "needs the doubles that `scripts/test rust` builds"]
fn collectives_buckets_and_the_scaler() {
    let build = env::var("DDP_BUILD").expect("DDP_BUILD names a CMake build with the tests");
    let settings = [
        ("LIBDDP_CUDA_LIBRARY", &*format!("{build}/lib/libcuda_double.so")),
        ("LIBDDP_NCCL_LIBRARY", &*format!("{build}/tests/nccl_double/libnccl.so.2")),
    ];
    let name = concat!(module_path!(), "::collectives_buckets_and_the_scaler");
    run(name, 2, &settings, use_devices);
}
