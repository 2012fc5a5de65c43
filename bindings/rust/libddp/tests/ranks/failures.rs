use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use libddp::ErrorKind::{Aborted, Argument, Interrupted, Mismatch, PeerLost, State, Timeout};
use libddp::{Op, Terms};

use crate::job::{assert_fails, die, join};
use crate::work::block_on;

on_ranks! {
    3, fn a_killed_peer_is_an_error_and_the_others_go_on(world) {
        if world.rank() == 1 {
            // Once the others have joined too.
            world.recv::<u8>(&mut [], 0, 0)?;
            world.recv::<u8>(&mut [], 2, 0)?;
            die();
        }
        let work = world.start_allreduce(vec![1.0; 100], Op::Sum);
        _ = world.send::<u8>(&[], 1, 0);
        assert_fails(block_on(work), PeerLost, "ank 1");
        assert_fails(world.barrier(), PeerLost, "ank 1");
        let failure = world.failure()?.unwrap();
        assert_eq!((failure.kind, failure.rank), (PeerLost, Some(1)));

        let (survivors, furthest) = world.shrink(world.rank() as i64, None)?;
        let mut ranks = [0; 2];
        survivors.allgather(&[world.rank() as i32], &mut ranks)?;
        assert_eq!((ranks, furthest), ([0, 2], 1));
    }

    2, fn ranks_with_different_lengths_both_get_an_error(world) {
        let mut data = vec![0.0_f32; 1000 + 24 * world.rank()];
        assert_fails(world.allreduce(&mut data, Op::Sum), Mismatch, "1024 float32");
    }

    2, fn different_labels_are_a_mismatch(world) {
        let labelled = world.with_label(["loss", "accuracy"][world.rank()]);
        assert_fails(labelled.with_timeout(Duration::MAX).barrier(), Mismatch, "accuracy");
    }

    2, fn misuse_on_all_ranks_is_an_error_and_does_no_harm(world) {
        let (three, two, rank) = ([0; 3], &mut [0; 2], world.rank());
        assert_fails(world.allreduce_into(&three, two, Op::Sum), Argument, "2 elements, but needs 3");
        assert_fails(world.allgather(&three, two), Argument, "allgather: output has 2");
        assert_fails(world.allgather_in_place(&mut [0; 3]), Argument, "cannot share");
        assert_fails(world.reduce_scatter(&three, two, Op::Sum), Argument, "needs 4");
        assert_fails(world.gather(&three, two, rank), Argument, "needs 6");
        assert_fails(world.scatter(&three, two, rank), Argument, "needs 4");
        assert_fails(world.alltoall(&three, &mut [0; 3]), Argument, "cannot share");
        assert_fails(world.alltoall(&[0; 4], two), Argument, "needs 4");
        assert_fails(world.allgatherv(&three, two, &[2]), Argument, "1 counts for 2 ranks");
        assert_fails(world.allgatherv(&three, two, &[1, 1]), Argument, "input has 3");
        assert_fails(world.allgatherv(&three, two, &[usize::MAX, 3]), Argument, "output has 2");
        assert_fails(world.reduce_scatterv(&[0; 6], two, &[3, 3], Op::Sum), Argument, "needs 3");
        assert_fails(world.gatherv(&three, two, &[3, 3], rank), Argument, "needs 6");
        assert_fails(world.scatterv(&three, two, &[2, 2], rank), Argument, "needs 4");
        assert_fails(world.alltoallv(&three, two, &[2, 2], &[1, 1]), Argument, "input has 3");
        assert_fails(world.alltoallv(&three, two, &[2, 1], &[2, 1]), Argument, "output has 2");
        assert_fails(world.start_allgather(vec![0], vec![0]).wait(), Argument, "needs 2");
        assert_fails(world.broadcast(two, 1 << 32), Argument, "root");
        assert_fails(world.allreduce(&mut [0.0], Op::BitOr), Argument, "for integers");
        assert_fails(world.split(Some(usize::MAX), 0), Argument, "colour");
        assert_fails(world.send(&three, 2, 0), Argument, "to");
        assert_fails(world.alloc::<f64>(usize::MAX / 4), Argument, "addressed");
        let (mut first, mut group) = ([1], world.group()?);
        group.allreduce(&mut first, Op::Sum).allgather(&three, two);
        assert_fails(group.submit(), Argument, "needs 6");

        world.allreduce(&mut first, Op::Sum)?;
        assert_eq!(first, [2]);
    }

    2, fn misuse_on_one_rank_reaches_the_other(world) {
        let result = world.allgather(&[1], &mut vec![0; 2 + world.rank()]);
        assert_fails(result, [Mismatch, Argument][world.rank()], "output has 3 elements");
        assert_fails(world.barrier(), Mismatch, "output has 3 elements");
    }

    1, fn what_outlives_a_closed_communicator_gives_errors(world) {
        let mut buckets = world.buckets().commit()?;
        let idle = world.split(Some(0), 0)?.unwrap();
        let unanswered = idle.start_recv(vec![0], 0, 0);
        idle.close()?;
        assert_fails(unanswered.wait(), Aborted, "");
        world.close()?;
        assert_fails(buckets.begin(Terms::sum_of(1)), State, "destroyed");
    }

    2, fn an_abort_carries_its_reason(world) {
        let side = world.split(Some(0), 0)?.unwrap();
        world.barrier()?;
        if world.rank() == 0 {
            side.abort("no\0data")?;
        }
        assert_fails(side.barrier(), Aborted, "data");
        world.barrier()?;
    }

    2, fn a_call_has_its_own_timeout(world) {
        let side = world.split(Some(0), 0)?.unwrap();
        world.barrier()?;
        if world.rank() == 0 {
            assert_fails(side.with_timeout(Duration::from_millis(50)).barrier(), Timeout, "0.05");
        }
        world.barrier()?;
    }

    2, fn the_interrupt_flag_ends_waits(world) {
        static FLAG: AtomicBool = AtomicBool::new(false);
        let side = join("side", |options| options.interrupt_flag(&FLAG))?;
        world.barrier()?;
        if world.rank() == 0 {
            FLAG.store(true, Ordering::Relaxed);
            assert_fails(side.start_recv(vec![0], 1, 0).wait(), Interrupted, "goes on");
            assert_fails(side.barrier(), Interrupted, "interrupted");
        }
        world.barrier()?;
    }
}
