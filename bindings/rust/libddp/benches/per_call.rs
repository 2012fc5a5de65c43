//! The time of a call from Rust, against the same loop in C within the same process.
//!
//! The two take turns in short rounds. Alone, the calls do the least work, so the binding's share
//! is at its largest. Under `ddp run` it times real exchanges.

use std::ffi::{CString, c_char, c_int, c_void};
use std::hint::black_box;
use std::process::Command;
use std::time::Instant;
use std::{env, fs, process};

use libddp::{Communicator, Op, Result, Terms, sys};

const ROUNDS: usize = 1001;
const TARGET: f64 = 1.05;

/// Each loop gives nonzero if a call failed.
const C_LOOPS: &str = "
#define LOOP(name, fails)                                                  \\
    int name(void *handle, float *data, size_t count, size_t calls) {      \\
        ddp_work *work;                                                    \\
        ddp_step_result result = {sizeof result};                          \\
        while (calls--) if (fails) return 1;                               \\
        return 0;                                                          \\
    }
#define ALLREDUCE(work) ddp_allreduce(handle, data, data, count, DDP_FLOAT32, DDP_MAX, 0, work)
LOOP(barrier, ddp_barrier(handle, 0, 0))
LOOP(allreduce, ALLREDUCE(0))
LOOP(start_and_wait, ALLREDUCE(&work) || ddp_work_wait(work, -1) || ddp_work_release(work))
LOOP(step, ddp_buckets_begin(handle, 1, 1, 1) || ddp_buckets_ready(handle, 0) ||
           ddp_buckets_finish(handle, 0) || ddp_buckets_result(handle, &result))
";

type CLoop = unsafe extern "C" fn(*mut c_void, *mut f32, usize, usize) -> c_int;

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> Option<CLoop>;
}

fn load_c_loops() -> *mut c_void {
    const RTLD_NOW: c_int = 2;
    let library = format!("{}/loops-{}.so", env!("CARGO_TARGET_TMPDIR"), process::id());
    let source = format!("{library}.c");
    fs::write(&source, [include_str!("../../../../include/ddp_abi.h"), C_LOOPS].concat()).unwrap();
    let flags = ["-O2", "-fPIC", "-fno-plt", "-shared", "-o", &library, &source];
    assert!(Command::new("cc").args(flags).status().unwrap().success());
    let path = CString::new(library.clone()).unwrap();
    // SAFETY: the library has only the loops above.
    let loops = unsafe { dlopen(path.as_ptr(), RTLD_NOW) };
    fs::remove_file(library).and(fs::remove_file(source)).unwrap();
    assert!(!loops.is_null(), "The C loops need a shared libddp. Install it, or set DDP_LIB_DIR.");
    loops
}

struct Contest<'a> {
    world: &'a Communicator,
    loops: *mut c_void,
    calls: usize,
}

impl Contest<'_> {
    /// `handle` and `data` are what `rust` uses too.
    fn run(
        &self,
        name: &str,
        handle: *mut c_void,
        data: *mut [f32],
        mut rust: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let symbol = CString::new(name).unwrap();
        // SAFETY: every loop has this type.
        let c = unsafe { dlsym(self.loops, symbol.as_ptr()) }.unwrap();
        let (mut least, mut ratios) = ([f64::MAX; 2], Vec::new());
        for round in 0..ROUNDS {
            let mut times = [0.0; 2];
            for side in [round % 2, 1 - round % 2] {
                self.world.barrier()?;
                let start = Instant::now();
                if side == 0 {
                    // SAFETY: the handle and the data are alive, and nothing else uses them now.
                    assert_eq!(unsafe { c(handle, data.cast(), data.len(), self.calls) }, 0);
                } else {
                    (0..self.calls).try_for_each(|_| rust())?;
                }
                times[side] = start.elapsed().as_secs_f64() * 1e9 / self.calls as f64;
                least[side] = least[side].min(times[side]);
            }
            ratios.push(times[1] / times[0]);
        }
        ratios.sort_by(f64::total_cmp);
        let (ratio, [c, rust], bytes) = (ratios[ROUNDS / 2], least, 4 * data.len());
        let verdict = if ratio <= TARGET { "met" } else { "missed" };
        if self.world.rank() == 0 {
            println!("| {name} | {bytes} | {c:.0} | {rust:.0} | {ratio:.3} | {verdict} |");
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let world = Communicator::new()?;
    let contest = Contest { world: &world, loops: load_c_loops(), calls: 100 };
    let (comm, last) = (world.as_raw().cast(), world.size() as f32 - 1.0);
    if world.rank() == 0 {
        println!("ranks: {}\n", world.size());
        println!("| call | bytes | C, least ns | Rust, least ns | median ratio | within 5% |");
        println!("|---|---|---|---|---|---|");
    }
    contest.run("barrier", comm, &mut [], || world.barrier())?;
    for count in [2, 16384] {
        let mut values = vec![world.rank() as f32; black_box(count)];
        let data = libddp::Buffer::as_raw(&mut values);
        contest.run("allreduce", comm, data, || world.allreduce(&mut values, Op::Max))?;
        assert!(values.iter().all(|&value| value == last));
        values.fill(world.rank() as f32);
        contest.run("start_and_wait", comm, data, || {
            values = world.start_allreduce(std::mem::take(&mut values), Op::Max).wait()?;
            Ok(())
        })?;
        assert!(values.iter().all(|&value| value == last));
    }

    let mut builder = world.buckets();
    let gradient = builder.declare::<f32>("weight", 2);
    let mut buckets = builder.commit()?;
    buckets.gradient_mut(gradient)?.fill(world.rank() as f32);
    let set: *mut sys::ddp_buckets = buckets.as_raw();
    contest.run("step", set.cast(), buckets.gradient_ptr(gradient)?, || {
        buckets.begin(Terms::sum_of(1))?;
        buckets.ready(gradient)?;
        buckets.finish().map(|result| _ = black_box(&result))
    })?;
    assert!(buckets.gradient(gradient)?.iter().all(|mean| (mean - last / 2.0).abs() < 0.01));
    Ok(())
}
