use libddp::ErrorKind::{Argument, Mismatch, Setting};
use libddp::{Optimizer, Server, Strategy, Terms};

use crate::job::assert_fails;

on_ranks! {
    2, fn workers_with_unequal_steps_settle_on_the_servers_that_they_name(world) {
        let server = Server::new("127.0.0.1:0")?;
        let strategy = Strategy::ParameterServer { staleness: Some(1) };
        let mut builder = world.buckets().strategy(strategy).servers(&server.address());
        let weight = builder.declare::<f32>("weight", 1000);
        let mut buckets = builder.commit()?;
        for _ in 0..2 + 3 * world.rank() {
            buckets.begin(Terms::mean_of(1))?;
            buckets.gradient_mut(weight)?.fill(1.0);
            buckets.ready(weight)?;
            buckets.finish_without_result()?;
            buckets.update(Optimizer::sgd(1.0))?;
        }
        buckets.settle()?;
        assert_eq!(buckets.parameter(weight)?, [-7.0; 1000]);
        assert!(server.load()?.bytes_received > 7 * 400 * 4);
        if world.rank() == 1 {
            world.abort("it has had enough")?;
            while server.load()?.open_sets > 0 {
                std::thread::yield_now();
            }
            return Ok(());
        }
        while buckets.lost_workers()? != [1] {
            std::thread::yield_now();
        }
    }

    1, fn set_ups_without_a_usable_server_are_refused(world) {
        assert_fails(Server::new("no port"), Argument, "host:port");
        let set = || world.buckets().strategy(Strategy::BytePs);
        assert_fails(set().shared_servers(0).commit(), Setting, "no server");
        let guarded = Server::with_token("127.0.0.1:0", "another job's")?;
        assert_fails(set().servers(&guarded.address()).commit(), Mismatch, "token");
    }
}
