//! The Rust rank of a job whose other ranks are in C, Python and Go. All train one small network,
//! and print the bits of the first loss, the last loss and the parameters.

use libddp::{Communicator, Op, Result, Terms};

const SAMPLES: usize = 50;
const HIDDEN: usize = 8;
const TENSORS: [(&str, usize); 4] = [
    ("hidden.weight", 3 * HIDDEN),
    ("hidden.bias", HIDDEN),
    ("output.weight", HIDDEN),
    ("output.bias", 1),
];

fn noise(k: usize) -> f64 {
    (((k * k * 31 + k * 17 + 7) % 101) as f64 - 50.0) / 64.0
}

/// Adds a sample's gradients, and gives its loss.
fn backward(sample: usize, parameters: &[Vec<f64>; 4], gradients: &mut [&mut [f64]; 4]) -> f64 {
    let ([w, b, v, c], [gw, gb, gv, gc]) = (parameters, gradients);
    let x = [0, 1, 2].map(|i| noise(1000 + 3 * sample + i));
    let h: [f64; HIDDEN] =
        std::array::from_fn(|j| (0..3).fold(b[j], |sum, i| sum + w[j * 3 + i] * x[i]).max(0.0));
    let error = (0..HIDDEN).fold(c[0], |sum, j| sum + v[j] * h[j]) - (x[0] * x[1] + x[2]);
    gc[0] += error;
    for j in (0..HIDDEN).filter(|&j| h[j] > 0.0) {
        gv[j] += error * h[j];
        gb[j] += error * v[j];
        for i in 0..3 {
            gw[j * 3 + i] += error * v[j] * x[i];
        }
    }
    error * error / 2.0
}

fn main() -> Result<()> {
    let world = Communicator::new()?;
    let mut parameters = TENSORS.map(|(_, count)| vec![0.0; count]);
    for (tensor, values) in parameters.iter_mut().enumerate() {
        if world.rank() == 0 {
            *values = (0..values.len()).map(|element| noise(100 * tensor + element)).collect();
        }
        world.broadcast(values, 0)?;
    }
    let mut builder = world.buckets().bucket_bytes(128);
    let gradients = TENSORS.map(|(name, count)| builder.declare::<f64>(name, count));
    let mut buckets = builder.commit()?;

    let samples: Vec<_> = (world.rank()..SAMPLES).step_by(world.size()).collect();
    let mut losses = Vec::new();
    for _ in 0..200 {
        buckets.begin(Terms::sum_of(samples.len()))?;
        let mut sums = buckets.gradients_mut(gradients)?;
        sums.iter_mut().for_each(|sum| sum.fill(0.0));
        let mut loss = [samples.iter().map(|&each| backward(each, &parameters, &mut sums)).sum()];
        for gradient in gradients.into_iter().rev() {
            buckets.ready(gradient)?;
        }
        buckets.finish()?;
        for (values, gradient) in parameters.iter_mut().zip(gradients) {
            for (value, slope) in values.iter_mut().zip(buckets.gradient(gradient)?) {
                *value -= 0.25 * slope;
            }
        }
        world.allreduce::<f64>(&mut loss, Op::Sum)?;
        losses.push(loss[0] / SAMPLES as f64);
    }

    let mut line = format!("rust {}", world.rank());
    for value in [losses[0], losses[losses.len() - 1]].into_iter().chain(parameters.concat()) {
        line += &format!(" {:016x}", value.to_bits());
    }
    // One write, so that the ranks' lines do not mix.
    line.push('\n');
    print!("{line}");
    Ok(())
}
