use std::sync::mpsc;

use libddp::ErrorKind::{Aborted, Argument, Cancelled, Mismatch, PeerLost, State, System};
use libddp::tensors::{Clip, Tensor};
use libddp::{Bf16, Buckets, BucketsBuilder, FloatSlice, Gradient, Op, Result, Scaler, Terms};

use crate::job::{assert_fails, die};
use crate::work::block_on;

/// A set of one gradient, in a step in which that is ready.
fn in_step(mut builder: BucketsBuilder, value: f32) -> Result<(Buckets, Gradient<f32>)> {
    let gradient = builder.declare("weight", 1);
    let mut buckets = builder.commit()?;
    buckets.begin(Terms::sum_of(1))?;
    buckets.gradient_mut(gradient)?[0] = value;
    buckets.ready(gradient)?;
    Ok((buckets, gradient))
}

on_ranks! {
    2, fn a_step_gives_the_weighted_mean(world) {
        let (report, reduced) = mpsc::channel();
        let mut builder = world.buckets().on_bucket(move |bucket| report.send(bucket).unwrap());
        let (weight, unused) = (builder.declare::<f32>("weight", 2), builder.declare::<f64>("x", 1));
        let mut buckets = builder.commit()?;
        assert_eq!(buckets.bucket_count(), 2);
        assert_ne!(buckets.bucket_of(weight)?, buckets.bucket_of(unused)?);

        buckets.begin(Terms::mean_of([1, 3][world.rank()]))?;
        buckets.gradient_mut(weight)?.copy_from_slice(&[[0.0, 4.0], [4.0, 4.0]][world.rank()]);
        buckets.ready(weight)?;
        buckets.gradient_mut(unused)?[0] = 9.0;
        let mut buckets = block_on(buckets.start_finish())?;
        let result = buckets.result()?;
        assert_eq!((result.step, result.total_weight, result.norm), (1, 4.0, 5.0));
        assert_eq!((result.unused, result.stop_rank), (vec![unused.index()], None));
        assert_eq!(buckets.gradient(unused)?, [0.0]);
        assert_eq!(reduced.try_iter().count(), 2);
        buckets.clip(Clip::Value(3.5), None)?;
        assert_eq!(buckets.gradient(weight)?, [3.0, 3.5]);
    }

    1, fn gradients_cannot_alias(world) {
        let (mut buckets, own) = in_step(world.buckets().compression::<Bf16>(true), 1.0)?;
        let foreign = world.buckets().declare::<f64>("other", 100);
        assert_fails(buckets.gradient(own), State, "is ready");
        assert_fails(buckets.gradient_mut(own), State, "is ready");
        assert_fails(buckets.residual_mut(own), State, "is ready");
        assert_fails(buckets.ready(own), State, "already ready");
        assert_fails(buckets.begin(Terms::sum_of(1)), State, "a step is open");
        assert_fails(buckets.gradients_mut([own]), State, "is ready");
        buckets.finish()?;
        assert_fails(buckets.ready(own), State, "no step is open");
        assert_fails(buckets.gradients_mut([own, own]), Argument, "twice");
        assert_fails(buckets.gradient(foreign), Argument, "another set");
        assert_fails(buckets.ready(foreign), Argument, "another set");
        assert!(buckets.residual_mut(own)?.is_empty());
    }

    2, fn an_overflow_on_one_rank_backs_every_scaler_off(world) {
        let mut builder = world.buckets();
        let gradient = builder.declare::<f32>("weight", 1);
        let (mut buckets, mut scaler) = (builder.commit()?, Scaler::new(8.0)?);
        for (values, is_finite) in [([1.0, f32::INFINITY], false), ([8.0, 16.0], true)] {
            buckets.begin_with_scaler(Terms::sum_of(1), &scaler)?;
            buckets.gradient_mut(gradient)?[0] = values[world.rank()];
            buckets.ready(gradient)?;
            assert_eq!(buckets.finish()?.is_finite, is_finite);
            let statistics = buckets.statistics()?;
            assert_eq!(statistics.culprit(), (!is_finite).then(|| (0, "weight".into())));
            scaler.update(&statistics)?;
        }
        assert_eq!((scaler.scale(), buckets.gradient(gradient)?[0]), (4.0, 3.0));
    }

    2, fn a_cancelled_step_leaves_the_set_usable(world) {
        let (mut buckets, gradient) = in_step(world.buckets(), 1.0)?;
        if world.rank() == 0 {
            buckets.cancel()?;
        } else {
            assert_fails(buckets.finish(), Cancelled, "Rank 0");
        }
        buckets.gradient_mut(gradient)?[0] = 2.0;
        buckets.begin(Terms::sum_of(1))?;
        buckets.ready(gradient)?;
        assert_eq!(buckets.finish()?.norm, 2.0);
    }

    2, fn different_models_do_not_commit(world) {
        let mut builder = world.buckets();
        builder.declare::<f32>("head", 1 + world.rank());
        assert_fails(builder.commit(), Mismatch, "head");
    }

    2, fn drift_is_found(world) {
        let parameter = [world.rank() as f32];
        let list = [Tensor::new(&parameter).named(c"bias")];
        assert_fails(world.check_replicas(&list), Mismatch, "bias");
        let (mut buckets, _) = in_step(world.buckets(), 1.0)?;
        buckets.finish()?;
        world.barrier()?;
        assert_fails(buckets.begin_watching(Terms::sum_of(1), &[]), Argument, "0 parameters");
        let step = buckets.begin_watching(Terms::sum_of(1), &list).and_then(|()| buckets.finish());
        assert_fails(step, Mismatch, "drifted");
    }

    2, fn a_peer_killed_in_mid_step_is_an_error(world) {
        let (mut buckets, _) = in_step(world.buckets(), 1.0)?;
        if world.rank() == 1 {
            world.recv::<u8>(&mut [], 0, 0)?;
            die();
        }
        _ = world.send::<u8>(&[], 1, 0);
        assert_fails(buckets.finish(), PeerLost, "ank 1");
    }

    2, fn a_set_dropped_in_mid_step_leaves_no_rank_waiting(world) {
        let side = world.split(Some(0), 0)?.unwrap();
        let (mut buckets, _) = in_step(side.buckets(), 1.0)?;
        world.barrier()?;
        if world.rank() == 0 {
            assert_fails(buckets.finish(), Aborted, "destroyed bucket set");
        }
        drop(buckets);
        world.barrier()?;
    }

    2, fn a_set_may_be_dropped_with_its_last_step(world) {
        let (report, alive) = mpsc::channel();
        let hook = move |bucket| report.send(bucket).unwrap();
        let (mut buckets, _) = in_step(world.buckets().on_bucket(hook), 1.0)?;
        if world.rank() == 0 {
            drop(buckets.start_finish());
            world.send::<u8>(&[], 1, 0)?;
            assert_eq!(alive.iter().count(), 1); // ends when the hook is dropped
        } else {
            world.recv::<u8>(&mut [], 0, 0)?;
            assert_eq!(buckets.finish()?.norm, 1.0);
        }
        world.barrier()?;
    }

    2, fn a_reduction_of_ones_own(world) {
        let builder = world.buckets().reduce(world.split(Some(0), 0)?.unwrap(), |comm, bucket| {
            let FloatSlice::F32(values) = bucket else { unreachable!() };
            comm.allreduce(values, Op::Max)
        });
        let (mut buckets, gradient) = in_step(builder, [2.0, 6.0][world.rank()])?;
        buckets.finish()?;
        assert_eq!(buckets.gradient(gradient)?, [3.0]);
    }

    1, fn a_panic_in_a_callback_is_an_error(world) {
        let (mut buckets, _) = in_step(world.buckets().on_bucket(|_| panic!("on purpose")), 1.0)?;
        assert_fails(buckets.finish(), System, "panicked");
        let side = world.split(Some(0), 0)?.unwrap();
        let (mut buckets, _) = in_step(world.buckets().reduce(side, |_, _| panic!("too")), 1.0)?;
        assert_fails(buckets.finish(), System, "panicked");
    }
}
