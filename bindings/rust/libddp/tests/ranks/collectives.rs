use libddp::{Bf16, Communicator, Element, F16, Message, Op, Result};

/// Rank `rank`'s values: 100 * rank, and counting up.
fn values(rank: usize, count: usize) -> Vec<i64> {
    (0..count).map(|i| (100 * rank + i) as i64).collect()
}

fn reduced<T: Element>(world: &Communicator, by_rank: [T; 3], op: Op) -> Result<T> {
    let mut data = [by_rank[world.rank()]];
    world.allreduce(&mut data, op).map(|()| data[0])
}

on_ranks! {
    3, fn every_type_and_reduction(world) {
        assert_eq!(reduced(&world, [0.5_f32, 1.0, 2.0], Op::Sum)?, 3.5);
        assert_eq!(reduced(&world, [1.0_f64, 2.0, 6.0], Op::Avg)?, 3.0);
        assert_eq!(reduced(&world, [F16(0x3c00); 3], Op::Sum)?, F16(0x4200));
        assert_eq!(reduced(&world, [Bf16(0x3f80); 3], Op::Sum)?, Bf16(0x4040));
        assert_eq!(reduced(&world, [-1_i8, 5, 3], Op::Min)?, -1);
        assert_eq!(reduced(&world, [255_u8, 5, 3], Op::Max)?, 255);
        assert_eq!(reduced(&world, [1_i64 << 40, -3, 2], Op::Prod)?, -6 << 40);
        let ops = [Op::BitAnd, Op::BitOr, Op::BitXor, Op::LogicalAnd, Op::LogicalOr, Op::LogicalXor];
        for (op, expected) in ops.into_iter().zip([[4, 0], [15, 7], [13, 3], [1, 0], [1, 1], [1, 0]]) {
            assert_eq!(reduced(&world, [6_i32, 7, 12], op)?, expected[0], "{op:?}");
            assert_eq!(reduced(&world, [6_i32, 5, 0], op)?, expected[1], "{op:?}");
        }
    }

    3, fn equal_blocks(world) {
        let rank = world.rank();
        let (r, all) = (rank as i64, [0, 1, 100, 101, 200, 201]);
        let (mut two, mut six) = ([0; 2], [0; 6]);
        world.allreduce_into(&values(rank, 2), &mut two, Op::Sum)?;
        assert_eq!(two, [300, 303]);
        world.allgather(&values(rank, 2), &mut six)?;
        assert_eq!(six, all);
        world.reduce_scatter(&values(rank, 6), &mut two, Op::Max)?;
        assert_eq!(two, [200 + 2 * r, 201 + 2 * r]);
        world.alltoall(&values(rank, 6), &mut six)?;
        assert_eq!(six, all.map(|value| value + 2 * r));
        world.scatter(&values(1, if rank == 1 { 6 } else { 0 }), &mut two, 1)?;
        assert_eq!(two, [100 + 2 * r, 101 + 2 * r]);

        let mut data = values(rank, 2);
        world.broadcast(&mut data, 2)?;
        assert_eq!(data, [200, 201]);
        data = values(rank, 2);
        world.reduce(&mut data, Op::Sum, 1)?;
        assert_eq!(data, if rank == 1 { vec![300, 303] } else { values(rank, 2) });
        data = values(rank, 3);
        world.allgather_in_place(&mut data)?;
        assert_eq!(data, [0, 101, 202]);
        data = vec![0; if rank == 2 { 6 } else { 0 }];
        world.gather(&values(rank, 2), &mut data, 2)?;
        assert!(rank != 2 || data == all);
        world.allreduce::<f32>(&mut [], Op::Sum)?;
    }

    3, fn a_count_for_each_rank(world) {
        let (rank, counts) = (world.rank(), [2, 0, 1]);
        let (own, mut three) = (values(rank, counts[rank]), [0; 3]);
        world.allgatherv(&own, &mut three, &counts)?;
        assert_eq!(three, [0, 1, 200]);
        let mut part = vec![0; counts[rank]];
        world.reduce_scatterv(&values(rank, 3), &mut part, &counts, Op::Sum)?;
        assert_eq!(part, [&[300, 303][..], &[], &[306]][rank]);
        let roots_counts = if rank == 1 { &counts[..] } else { &[] };
        world.scatterv(&values(1, roots_counts.len()), &mut part, roots_counts, 1)?;
        assert_eq!(part, [&[100, 101][..], &[], &[102]][rank]);
        let mut gathered = vec![0; roots_counts.len()];
        world.gatherv(&own, &mut gathered, roots_counts, 1)?;
        assert!(rank != 1 || gathered == [0, 1, 200]);
        let mut received = vec![0; 3 * counts[rank]];
        world.alltoallv(&values(rank, 3), &mut received, &counts, &[counts[rank]; 3])?;
        assert_eq!(received, [&[0, 1, 100, 101, 200, 201][..], &[], &[2, 102, 202]][rank]);
    }

    2, fn messages_and_groups(world) {
        let (rank, other) = (world.rank(), 1 - world.rank());
        let (sent, mut received, mut total) = (values(rank, 300_000), vec![0; 300_000], [1.5]);
        let mut group = world.group()?;
        group.send(&sent, other, 4).recv(&mut received, other, 4).allreduce(&mut total, Op::Sum);
        group.submit()?;
        assert!(received == values(other, 300_000) && total == [3.0]);

        if rank == 1 {
            world.send(&[7_u8, 8], 0, 9)?;
        } else {
            let mut room = [0_u8; 3];
            assert_eq!(world.recv_any(&mut room, None, None)?, Message { rank: 1, tag: 9, count: 2 });
            assert_eq!(room, [7, 8, 0]);
        }
        world.barrier()?;
    }

    2, fn shared_memory_starts_zeroed_and_outlives_its_communicator(world) {
        assert!(world.alloc::<f64>(0)?.is_empty());
        let mut shared = world.alloc::<i32>(1 << 18)?;
        assert!(shared.iter().all(|&value| value == 0));
        shared.fill(world.rank() as i32 + 1);
        world.allreduce(&mut shared, Op::Sum)?;
        world.close()?;
        assert!(shared.iter().all(|&value| value == 3));
    }

    3, fn derived_communicators(world) {
        let rank = world.rank();
        let pair = world.split((rank != 1).then_some(5), -(rank as i32))?;
        assert_eq!(pair.is_none(), rank == 1);
        if let Some(pair) = pair {
            assert_eq!([0, 1, 2].map(|rank| pair.job_rank(rank)), [Some(2), Some(0), None]);
            let again = world.subset(&[0, 2])?;
            let mut ranks = [0; 2];
            again.allgather(&[pair.rank() as i32], &mut ranks)?;
            assert_eq!(ranks, [1, 0]);
        }
        assert_eq!((world.host(2), world.host(usize::MAX)), (Some(0), None));
        assert_eq!(world.should_stop()?, None);
        if rank == 2 {
            world.request_stop();
        }
        assert_eq!(world.should_stop()?, Some(2));
    }
}
