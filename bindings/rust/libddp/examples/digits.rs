//! Learns to read scikit-learn's handwritten digits, on any number of ranks.
//!
//!     ddp run -n 2 digits .venv/lib/python3*/site-packages/sklearn/datasets/data/digits.csv.gz

use std::error::Error;
use std::process::Command;

use libddp::tensors::Tensor;
use libddp::{Communicator, Op, Terms};

const PIXELS: usize = 64;
const HIDDEN: usize = 32;
const CLASSES: usize = 10;
const HELD_OUT: usize = 360;
const EPOCHS: usize = 10;
/// Over all ranks, so that their number does not change what is learned.
const BATCH: usize = 32;
const LEARNING_RATE: f32 = 0.3;

struct Digit {
    pixels: Vec<f32>,
    label: usize,
}

/// Each line has 64 pixels from 0 to 16, then the digit.
fn load(path: &str) -> Result<Vec<Digit>, Box<dyn Error>> {
    let unpacked = Command::new("gzip").args(["-dcf", "--", path]).output()?;
    if !unpacked.status.success() {
        return Err(String::from_utf8_lossy(&unpacked.stderr).trim().into());
    }
    let mut digits = Vec::new();
    for line in String::from_utf8_lossy(&unpacked.stdout).lines() {
        let numbers = line.split(',').map(str::parse).collect::<Result<Vec<u8>, _>>();
        match numbers.unwrap_or_default().split_last() {
            Some((&label, pixels)) if pixels.len() == PIXELS && usize::from(label) < CLASSES => {
                let pixels = pixels.iter().map(|&pixel| f32::from(pixel) / 16.0).collect();
                digits.push(Digit { pixels, label: label.into() });
            }
            _ => return Err(format!("{path} has a line that is not 64 pixels and a digit").into()),
        }
    }
    if digits.len() <= HELD_OUT {
        return Err(format!("{path} needs more than {HELD_OUT} digits").into());
    }
    Ok(digits)
}

/// All ranks draw the same numbers.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in 1..items.len() {
            items.swap(last, self.below(last + 1));
        }
    }

    /// A row for each output: its weights, then its bias.
    fn layer(&mut self, inputs: usize, outputs: usize) -> Vec<f32> {
        let bound = (3.0 / inputs as f32).sqrt();
        let draw = |_| (self.below(2001) as f32 / 1000.0 - 1.0) * bound;
        (0..(inputs + 1) * outputs).map(draw).collect()
    }
}

fn forward(layer: &[f32], input: &[f32]) -> Vec<f32> {
    let output = |row: &[f32]| row.iter().zip(input).fold(row[input.len()], |y, (w, x)| y + w * x);
    layer.chunks(input.len() + 1).map(output).collect()
}

/// Adds to a layer's gradient, given the slope of the loss at its outputs.
fn accumulate(gradient: &mut [f32], input: &[f32], slopes: &[f32]) {
    for (row, slope) in gradient.chunks_mut(input.len() + 1).zip(slopes) {
        row.iter_mut().zip(input).for_each(|(sum, x)| *sum += slope * x);
        row[input.len()] += slope;
    }
}

/// The hidden layer's outputs, and the probability of each class.
fn predict([first, second]: &[Vec<f32>; 2], digit: &Digit) -> (Vec<f32>, Vec<f32>) {
    let hidden: Vec<_> = forward(first, &digit.pixels).iter().map(|y| y.max(0.0)).collect();
    let scores = forward(second, &hidden);
    let best = scores.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = scores.iter().map(|score| (score - best).exp()).sum();
    (hidden, scores.iter().map(|score| (score - best).exp() / total).collect())
}

fn backward(layers: &[Vec<f32>; 2], digit: &Digit, gradients: &mut [&mut [f32]; 2]) {
    let (hidden, mut slopes) = predict(layers, digit);
    slopes[digit.label] -= 1.0; // of the cross-entropy
    accumulate(gradients[1], &hidden, &slopes);
    let pass_back = |unit: usize| -> f32 {
        let rows = layers[1].chunks(HIDDEN + 1).zip(&slopes);
        if hidden[unit] > 0.0 { rows.map(|(row, slope)| row[unit] * slope).sum() } else { 0.0 }
    };
    accumulate(gradients[0], &digit.pixels, &(0..HIDDEN).map(pass_back).collect::<Vec<_>>());
}

fn share<'a>(world: &Communicator, all: &'a [Digit]) -> impl Iterator<Item = &'a Digit> {
    all.iter().skip(world.rank()).step_by(world.size())
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("give the path of scikit-learn's digits.csv.gz")?;
    let mut digits = load(&path)?;
    let mut random = Random(0);
    random.shuffle(&mut digits);
    let (test, train) = digits.split_at_mut(HELD_OUT);
    let mut layers = [random.layer(PIXELS, HIDDEN), random.layer(HIDDEN, CLASSES)];

    let world = Communicator::new()?;
    let mut builder = world.buckets();
    let gradients =
        [builder.declare("hidden", layers[0].len()), builder.declare("output", layers[1].len())];
    let mut buckets = builder.commit()?;

    for _ in 0..EPOCHS {
        random.shuffle(train);
        for batch in train.chunks(BATCH) {
            buckets.begin(Terms::sum_of(share(&world, batch).count()))?; // shares may differ
            let mut sums = buckets.gradients_mut(gradients)?;
            sums.iter_mut().for_each(|sum| sum.fill(0.0));
            share(&world, batch).for_each(|digit| backward(&layers, digit, &mut sums));
            buckets.ready(gradients[1])?;
            buckets.ready(gradients[0])?;
            buckets.finish()?;
            for (layer, gradient) in layers.iter_mut().zip(gradients) {
                for (weight, slope) in layer.iter_mut().zip(buckets.gradient(gradient)?) {
                    *weight -= LEARNING_RATE * slope;
                }
            }
        }
    }
    world.check_replicas(&[Tensor::new(&layers[0]), Tensor::new(&layers[1])])?;

    let is_right = |digit: &&Digit| {
        let (_, chances) = predict(&layers, digit);
        chances.iter().all(|&chance| chance <= chances[digit.label])
    };
    let mut right = [share(&world, test).filter(is_right).count() as i32];
    world.allreduce(&mut right, Op::Sum)?;
    if world.rank() == 0 {
        let percent = 100.0 * f64::from(right[0]) / HELD_OUT as f64;
        println!("test accuracy: {percent:.1}% (ranks: {})", world.size());
    }
    Ok(())
}
