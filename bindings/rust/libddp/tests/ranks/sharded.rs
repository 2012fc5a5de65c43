use libddp::ErrorKind::{Argument, Mismatch, State};
use libddp::{Buckets, Communicator, Gradient, Optimizer, OptimizerState, Result, Strategy, Terms};

use crate::job::assert_fails;
use crate::work::block_on;

/// Two tensors of ones, of which each rank owns a part.
fn model(world: &Communicator, strategy: Strategy) -> Result<(Buckets, [Gradient<f64>; 2])> {
    let mut builder = world.buckets().strategy(strategy);
    let tensors = [builder.declare("weight", 37), builder.declare("bias", 3)];
    let mut buckets = builder.commit()?;
    for tensor in tensors {
        buckets.parameter_mut(tensor)?.fill(1.0);
    }
    Ok((buckets, tensors))
}

/// The mean gradient is 2 everywhere.
fn step(world: &Communicator, buckets: &mut Buckets, tensors: [Gradient<f64>; 2]) -> Result<()> {
    buckets.begin(Terms::mean_of(1))?;
    for tensor in tensors {
        buckets.gradient_mut(tensor)?.fill([1.0, 3.0][world.rank()]);
        buckets.ready(tensor)?;
    }
    buckets.finish_without_result()
}

on_ranks! {
    2, fn groups_have_their_own_optimizers_and_state_moves_between_sets(world) {
        let (mut buckets, tensors @ [weight, bias]) = model(&world, Strategy::Sharded)?;
        let groups =
            [Optimizer::adamw(0.5).weight_decay(0.5).epsilon(0.0), Optimizer::sgd(0.25).momentum(0.5)];
        step(&world, &mut buckets, tensors)?;
        let mut buckets = block_on(buckets.start_update(&groups, Some))?;
        assert!(buckets.parameter(weight)?.iter().all(|value| (value - 0.25).abs() < 1e-12));
        let state = buckets.gather_state(bias)?;
        let (master, first_moment, second_moment) = (vec![0.5; 3], vec![2.0; 3], vec![0.0; 3]);
        assert_eq!(state, OptimizerState { updates: 1, master, first_moment, second_moment });
        assert!((1..2 * 37 * 8).contains(&buckets.state_bytes()));

        let (mut resumed, tensors @ [weight, bias]) = model(&world, Strategy::ShardedGradients)?;
        assert_fails(resumed.load_state(weight, &state), Argument, "3 values for a tensor of 37");
        resumed.load_state(bias, &state)?;
        step(&world, &mut resumed, tensors)?;
        resumed.update_groups(&groups, |index| (index == bias.index()).then_some(1))?;
        assert_eq!(resumed.parameter(bias)?, [0.5 - 0.25 * 3.0; 3]);
        assert_eq!(resumed.parameter(weight)?, [1.0; 37]);
    }

    2, fn an_own_optimizer_updates_the_shards(world) {
        let (mut buckets, tensors @ [weight, _]) = model(&world, Strategy::Sharded)?;
        step(&world, &mut buckets, tensors)?;
        let own = buckets.shard(weight)?;
        for (place, (value, gradient)) in own.parameter.iter_mut().zip(own.gradient).enumerate() {
            *value = gradient * (own.offset + place) as f64;
        }
        buckets.publish()?;
        assert!(buckets.parameter(weight)?.iter().copied().eq((0..37).map(|i| 2.0 * f64::from(i))));

        buckets.begin(Terms::mean_of(1))?;
        buckets.ready(weight)?;
        assert_fails(buckets.shard(weight), State, "Finish the step");
        buckets.finish()?;
        let rate = [0.1, 0.2][world.rank()];
        assert_fails(buckets.update(Optimizer::sgd(rate)), Mismatch, "learning rate");
    }
}
