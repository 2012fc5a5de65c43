use std::sync::mpsc;
use std::{fs, io};

use libddp::ErrorKind::{Argument, System};
use libddp::tensors::{self, Tensor, TensorMut};
use libddp::{
    Bf16, Communicator, Element, LogLevel, Op, Result, Sampler, Scaler, ScalerState, Store,
};

use crate::job::{assert_fails, folder};

#[test]
fn the_library_describes_itself() -> Result<()> {
    assert!(libddp::version() >= libddp::Version::NEEDED);
    let info = libddp::info()?;
    assert!(info.available_kernels.contains(&info.kernels));
    assert!(libddp::settings()?.iter().any(|setting| setting.name == "LIBDDP_TIMEOUT"));
    assert_eq!((Bf16::DTYPE.to_string().as_str(), Bf16::DTYPE.size()), ("bfloat16", 2));
    Ok(())
}

#[test]
fn tensors_are_cast_and_added() -> Result<()> {
    let (single, mut half) = ([1.0_f32, -2.0], [Bf16(0); 2]);
    let (input, output) = ([Tensor::new(&single)], &mut [TensorMut::new(&mut half)]);
    assert_eq!(tensors::copy(&input, output, 2.0)?.max_abs(), 4.0);
    tensors::add(&input, output, 1.0)?;
    assert_fails(tensors::copy(&[], output, 1.0), Argument, "0 inputs and 1 outputs");
    assert_fails(tensors::add(&[Tensor::new(&[1.0_f32])], output, 1.0), Argument, "same count");
    assert_eq!(half, [Bf16(0x4040), Bf16(0xc0c0)]);
    Ok(())
}

#[test]
fn a_scaler_is_saved_and_loaded() -> Result<()> {
    let state = ScalerState { growth_interval: 2, struct_size: usize::MAX, ..Default::default() };
    let (mut first, mut second) = (Scaler::with_state(4.0, state)?, Scaler::new(1.0)?);
    first.update(&Default::default())?;
    second.load(&first.save()?)?;
    assert_eq!(second.state()?.good_steps, 1);
    second.update(&Default::default())?;
    assert_eq!(second.scale(), 8.0);
    assert_fails(second.load(b"?"), Argument, "");
    assert_fails(second.set_state(-1.0, state), Argument, "scale");
    Ok(())
}

struct Broken {
    panics: bool,
}

impl Store for Broken {
    fn set(&mut self, key: &str, _: &[u8]) -> io::Result<()> {
        self.get(key).map(drop)
    }

    fn get(&mut self, _: &str) -> io::Result<Option<Vec<u8>>> {
        assert!(!self.panics, "on purpose");
        Err(io::Error::other("disk full"))
    }
}

#[test]
fn a_store_that_fails_or_panics_is_an_error() {
    for (panics, part) in [(false, "disk full"), (true, "panicked")] {
        let result = Communicator::builder().rank(1, 2).store(&mut Broken { panics }).join();
        assert_fails(result, System, part);
    }
    assert_fails(Communicator::builder().token("a\0b").join(), Argument, "NUL");
}

on_ranks! {
    2, fn a_rank_knows_what_it_has_done(world) {
        let before = world.counters()?.operations;
        world.with_label("loss").allreduce(&mut [1.0_f32; 5], Op::Sum)?;
        assert_eq!(world.counters()?.operations, before + 1);
        let last = world.history()?.pop().unwrap();
        assert_eq!((&*last.name, &*last.label, last.count), ("allreduce", "loss", 5));
        assert_eq!((last.dtype, last.outcome), (Some(f32::DTYPE), Some(Ok(()))));
        let path = folder().join(format!("{}.json", world.rank()));
        world.write_timeline(&path)?;
        assert!(fs::read_to_string(path).unwrap().contains("allreduce"));
        assert!(world.failure()?.is_none());

        let own = tensors::statistics(&[Tensor::new(&[[3.0_f32, 4.0][world.rank()]])])?;
        assert_eq!(world.combine_statistics(own)?.norm(), 5.0);
    }

    2, fn the_log_can_be_replaced_and_may_panic(world) {
        let (report, lines) = mpsc::channel();
        libddp::set_log(move |level, line| {
            report.send((level, line.to_owned())).unwrap();
            panic!("on purpose");
        });
        world.barrier()?;
        assert!(world.allreduce(&mut vec![0; world.rank()], Op::Sum).is_err());
        world.close()?;
        libddp::reset_log();
        let lines: Vec<_> = lines.iter().collect();
        assert!(lines.iter().any(|(level, line)| *level == LogLevel::Warning && line.contains("barrier")));
    }
}

#[test]
fn the_sampler_deals_out_the_frozen_order() -> Result<()> {
    let whole = Sampler { count: 10, shuffle: true, seed: 7, epoch: 3, ..Default::default() };
    assert_eq!((whole.steps()?, whole.batch(1, 0)?), (10, vec![8]));
    let rest = Sampler { batch_size: 3, ranks: 2, start: 1, ..whole };
    assert_eq!((rest.steps()?, Sampler { drop_last: true, ..rest }.steps()?), (2, 1));
    assert_eq!((rest.batch(0, 1)?, rest.batch(1, 1)?), (vec![2, 4, 5], vec![7]));
    assert!(Sampler::default().batch(0, 0)?.is_empty());
    assert_fails(rest.batch(0, 2), Argument, "the ranks are 0 to 1");
    Ok(())
}
