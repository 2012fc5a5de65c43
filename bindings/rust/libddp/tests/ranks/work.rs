use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use std::{mem, thread};

use libddp::ErrorKind::{Mismatch, State};
use libddp::{Buffer, Op};

use crate::job::assert_fails;

const PATIENCE: Duration = Duration::from_secs(100);

struct Bell {
    rung: Sender<()>,
    panics: bool,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        _ = self.rung.send(());
        assert!(!self.panics, "on purpose");
    }
}

fn bell(panics: bool) -> (Waker, Receiver<()>) {
    let (rung, heard) = mpsc::channel();
    (Arc::new(Bell { rung, panics }).into(), heard)
}

/// Polls again only when woken, so a lost wake fails the test.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let (mut future, (waker, heard)) = (pin!(future), bell(false));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => heard.recv_timeout(PATIENCE).unwrap(),
        }
    }
}

/// Reports what it holds when it is dropped, and then panics.
struct Witness(Vec<i32>, Sender<Vec<i32>>);

// SAFETY: the memory is the vector's.
unsafe impl Buffer for Witness {
    type Element = i32;

    fn as_raw(&mut self) -> *mut [i32] {
        self.0.as_raw()
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        _ = self.1.send(self.0.clone());
        // A test's own thread has a name, and the library's has none.
        assert!(thread::current().name().is_some(), "on purpose");
    }
}

on_ranks! {
    2, fn work_gives_back_the_same_memory(world) {
        let (input, output) = (vec![world.rank() as u8], world.alloc::<u8>(2)?);
        let places = (input.as_ptr(), output.as_ptr());
        let (first, second) = (world.start_allgather(input, output), world.start_barrier());
        second.wait()?;
        let (input, output) = first.wait()?;
        assert_eq!((&*output, (input.as_ptr(), output.as_ptr())), (&[0, 1][..], places));
    }

    2, fn work_can_be_awaited_on_another_thread(world) {
        let task = async move {
            let mut data = vec![1_i64];
            for round in 0..100 {
                data[0] = round;
                data = world.start_allreduce(data, Op::Sum).await?;
                assert_eq!(data, [2 * round]);
            }
            libddp::Result::Ok(())
        };
        thread::spawn(|| block_on(task)).join().unwrap()?;
    }

    1, fn only_the_last_waker_is_woken_and_may_panic(world) {
        let mut work = world.start_recv(vec![0], 0, 0);
        let (old, new) = (bell(false), bell(true));
        let mut poll = |waker| Pin::new(&mut work).poll(&mut Context::from_waker(waker));
        assert!(poll(&old.0).is_pending() && poll(&new.0).is_pending());
        world.send(&[5], 0, 0)?;
        new.1.recv_timeout(PATIENCE).unwrap();
        assert!(old.1.try_recv().is_err());
        assert_eq!(poll(&new.0), Poll::Ready(Ok(vec![5])));
        assert_fails(work.wait(), State, "only once");
    }

    2, fn dropped_work_keeps_its_buffer_and_forgotten_work_leaks_it(world) {
        let (report, dropped) = mpsc::channel();
        if world.rank() == 0 {
            drop(world.start_allreduce(Witness(vec![1], report.clone()), Op::Sum));
            mem::forget(world.start_allreduce(Witness(vec![10], report), Op::Sum));
            assert!(dropped.try_recv().is_err());
            world.send::<u8>(&[], 1, 0)?;
            assert_eq!(dropped.recv_timeout(PATIENCE).unwrap(), [3]);
        } else {
            world.recv::<u8>(&mut [], 0, 0)?;
            assert_eq!(world.start_allreduce(vec![2], Op::Sum).wait()?, [3]);
            assert_eq!(world.start_allreduce(vec![20], Op::Sum).wait()?, [30]);
        }
        world.barrier()?;
        world.close()?;
        assert!(dropped.try_recv().is_err());
    }

    1, fn buffers_come_back_only_after_the_end_even_a_bad_one(world) {
        let mut work = world.start_recv(vec![0; 3], 0, 0).into_buffers().unwrap_err();
        assert!(!work.test()? && !work.wait_for(Duration::from_millis(1))?);
        _ = world.send(&[1.0], 0, 0);
        assert_fails(work.wait_for(Duration::MAX), Mismatch, "float64");
        assert_fails(work.test(), Mismatch, "float64");
        assert_eq!(work.into_buffers().unwrap().len(), 3);
    }
}
