//! A chain of layers `x -> tanh(w x)`, trained as a pipeline and by one process.

use std::collections::VecDeque;

use libddp::ErrorKind::Argument;
use libddp::pipeline::{self, Action, Schedule};
use libddp::{Communicator, Result};

use crate::job::assert_fails;

const INPUTS: [f64; 11] = [-1.0, 0.3, 0.9, -0.4, 0.1, 1.5, -2.0, 0.7, 0.2, -0.8, 1.1];
const WEIGHTS: [f64; 5] = [0.9, -1.2, 0.7, 1.4, -0.8];

fn run_layers(weights: &[f64], input: f64) -> f64 {
    weights.iter().fold(input, |x, weight| (weight * x).tanh())
}

/// Adds to the weights' gradients, and returns the input's.
fn pull_back(weights: &[f64], input: f64, mut gradient: f64, sums: &mut [f64]) -> f64 {
    for layer in (0..weights.len()).rev() {
        let x = run_layers(&weights[..layer], input);
        gradient *= 1.0 - (weights[layer] * x).tanh().powi(2);
        sums[layer] += gradient * x;
        gradient *= weights[layer];
    }
    gradient
}

/// Of the mean squared distance from half the input.
fn loss_gradient(output: f64, sample: usize) -> f64 {
    2.0 * (output - INPUTS[sample] / 2.0) / INPUTS.len() as f64
}

fn stage_gradients(world: &Communicator, schedule: Schedule, own: &[f64]) -> Result<Vec<f64>> {
    let (stage, last) = (world.rank(), world.size() - 1);
    let rows = pipeline::split_batch(INPUTS.len(), 4)?;
    let (mut activations, mut gradients) = (VecDeque::new(), VecDeque::new());
    let (mut held, mut sends, mut result) = (VecDeque::new(), Vec::new(), Vec::new());
    let mut sums = vec![0.0; own.len()];
    for action in schedule.actions(world.size(), stage, rows.len())? {
        match action {
            Action::RecvActivation(i) => {
                activations.push_back(world.start_recv(vec![0.0; rows[i].len()], stage - 1, 0));
            }
            Action::RecvGradient(i) => {
                gradients.push_back(world.start_recv(vec![0.0; rows[i].len()], stage + 1, 0));
            }
            Action::SendActivation(_) => sends.push(world.start_send(result.clone(), stage + 1, 0)),
            Action::SendGradient(_) => sends.push(world.start_send(result.clone(), stage - 1, 0)),
            Action::Forward(i) => {
                let inputs = match activations.pop_front() {
                    Some(work) => work.wait()?,
                    None => INPUTS[rows[i].clone()].to_vec(),
                };
                result = inputs.iter().map(|&x| run_layers(own, x)).collect();
                held.push_back((inputs, result.clone()));
            }
            Action::Backward(i) => {
                let (inputs, outputs) = held.pop_front().unwrap();
                let seeds = if stage == last {
                    outputs.iter().zip(rows[i].clone()).map(|(&y, n)| loss_gradient(y, n)).collect()
                } else {
                    gradients.pop_front().unwrap().wait()?
                };
                let pairs = inputs.into_iter().zip(seeds);
                result = pairs.map(|(x, seed)| pull_back(own, x, seed, &mut sums)).collect();
            }
        }
    }
    sends.into_iter().try_for_each(|work| work.wait().map(drop))?;
    Ok(sums)
}

fn descend(weights: &mut [f64], gradients: &[f64]) {
    weights.iter_mut().zip(gradients).for_each(|(weight, gradient)| *weight -= 0.1 * gradient);
}

on_ranks! {
    3, fn three_stages_follow_one_process(world) {
        let stages = pipeline::split_layers(&[2.0, 1.0, 1.0, 1.0, 1.0], world.size())?;
        assert_eq!(stages, [0..1, 1..3, 3..5]);
        let layers = stages[world.rank()].clone();
        let (mut own, mut whole) = (WEIGHTS[layers.clone()].to_vec(), WEIGHTS);
        for step in 0..100 {
            let schedule = [Schedule::OneFOneB, Schedule::GPipe][step % 2];
            let gradients = stage_gradients(&world, schedule, &own)?;
            descend(&mut own, &gradients);
            let mut sums = [0.0; 5];
            for (sample, x) in INPUTS.into_iter().enumerate() {
                pull_back(&whole, x, loss_gradient(run_layers(&whole, x), sample), &mut sums);
            }
            descend(&mut whole, &sums);
        }
        assert_ne!(own, WEIGHTS[layers.clone()]);
        assert_eq!(own, whole[layers]);
    }
}

#[test]
fn impossible_pipelines_are_refused() {
    assert_fails(pipeline::split_layers(&[1.0], 2), Argument, "2 stages but only 1 layers");
    assert_fails(pipeline::split_batch(5, 0), Argument, "micro-batches is 0");
    assert_fails(pipeline::split_batch(5, usize::MAX), Argument, "Give at most");
    assert_fails(Schedule::Forward.actions(2, 2, 1), Argument, "from 0 to 1");
    assert_eq!(Schedule::Forward.actions(1, 0, 1), Ok(vec![Action::Forward(0)]));
    assert_eq!(pipeline::split_batch(0, 3), Ok(vec![]));
}
