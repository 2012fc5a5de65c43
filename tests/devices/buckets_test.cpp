// Bucket sets on a device, against sums in float64.
#include <cmath>
#include <csignal>
#include <numeric>

#include "core/oracle.h"
#include "cuda_double.h"
#include "devices/rig.h"

namespace {

struct Tensor {
    size_t count;
    ddp_dtype dtype = DDP_FLOAT32;
    bool is_registered = false;
};

ddp_buckets_options on_device() {
    ddp_buckets_options options = Set::with_bucket_bytes(1024);
    options.device_type = DDP_DEVICE_CUDA;
    return options;
}

class DeviceSet {
  public:
    DeviceSet(ddp_comm *comm, Lane &lane, const std::vector<Tensor> &tensors,
              const ddp_buckets_options &options = on_device())
        : lane_(lane), tensors_(tensors) {
        REQUIRE_OK(ddp_buckets_create(comm, &options, &owned_.set));
        for (const Tensor &each : tensors) {
            auto tensor = sized<ddp_tensor>();
            const std::string name = "t" + std::to_string(data_.size());
            tensor.name = name.c_str();
            tensor.count = each.count;
            tensor.dtype = each.dtype;
            tensor.device_type = DDP_DEVICE_CUDA;
            if (each.is_registered) tensor.data = lane.allocate(bytes(data_.size()));
            data_.push_back(tensor.data);
            REQUIRE_OK(ddp_buckets_declare(*this, &tensor, nullptr));
        }
        REQUIRE_OK(ddp_buckets_commit(*this));
        REQUIRE_OK(ddp_buckets_set_stream(*this, lane.stream()));
        for (size_t i = 0; i < data_.size(); i++) {
            if (!data_[i]) data_[i] = Set::region(*this, static_cast<int>(i)).data;
        }
    }
    operator ddp_buckets *() const { return owned_.set; }
    void *data(int index) const { return data_[index]; }

    void produce_seeded(int index, uint64_t seed, int rank) {
        Bytes bits(bytes(index));
        oracle::fill(bits.data(), tensors_[index].count, tensors_[index].dtype, seed, rank);
        lane_.put(data_[index], bits);
        REQUIRE_OK(ddp_buckets_ready(*this, index));
    }
    void produce(int index, float value) {
        lane_.put(data_[index], Floats(tensors_[index].count, value));
        REQUIRE_OK(ddp_buckets_ready(*this, index));
    }
    std::vector<double> values(int index) const {
        const Bytes bits = lane_.get<unsigned char>(data_[index], bytes(index));
        const ddp_dtype dtype = tensors_[index].dtype;
        std::vector<double> all(tensors_[index].count);
        for (size_t i = 0; i < all.size(); i++)
            all[i] = oracle::to_double(oracle::bits_at(bits.data(), i, dtype), dtype);
        return all;
    }
    bool holds(int index, double value) const {
        return values(index) == std::vector<double>(tensors_[index].count, value);
    }
    // Every tensor gets the value.
    void step(float value, double loss_scale = 1) {
        REQUIRE_OK(ddp_buckets_begin(*this, 1, 1, loss_scale));
        for (int i = static_cast<int>(data_.size()) - 1; i >= 0; i--) produce(i, value);
        REQUIRE_OK(ddp_buckets_finish(*this, nullptr));
    }

  private:
    size_t bytes(size_t index) const {
        return tensors_[index].count * ddp_dtype_size(tensors_[index].dtype);
    }
    struct Owned {
        ddp_buckets *set = nullptr;
        ~Owned() { ddp_buckets_destroy(set); }
    } owned_;
    Lane &lane_;
    std::vector<Tensor> tensors_;
    std::vector<void *> data_;
};

ddp_statistics statistics_of(ddp_buckets *set) {
    auto found = sized<ddp_statistics>();
    REQUIRE_OK(ddp_buckets_statistics(set, &found));
    return found;
}

// The mean of 1 to n.
float mean_of_ranks(int size) { return static_cast<float>(size + 1) / 2; }

class DeviceSteps : public WayTest {};
INSTANTIATE_WAYS(DeviceSteps, "nccl", "staged", "alone", "three", "hosts");

TEST_P(DeviceSteps, AShardedSetPublishesWhatEachRankMakesOfItsShard) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        ddp_buckets_options options = on_device();
        options.strategy = DDP_STRATEGY_SHARDED;
        const std::vector<Tensor> tensors = {{300}, {7}, {1001}};
        DeviceSet set(comm, lane, tensors, options);
        for (int step = 1; step <= 2; step++) {
            set.step(static_cast<float>(step * (rank + 1)));
            auto built_in = sized<ddp_optimizer>();
            built_in.kind = DDP_SGD;
            EXPECT_TRUE(fails_with(ddp_buckets_update(set, &built_in, 1, nullptr, nullptr),
                                   DDP_ERROR_UNSUPPORTED, {"ddp_buckets_shard"}));
            for (int index = 0; index < 3; index++) {
                auto own = sized<ddp_shard>();
                REQUIRE_OK(ddp_buckets_shard(set, index, &own));
                if (own.count == 0) continue;
                Floats values = lane.get<float>(own.gradient, own.count);
                for (size_t i = 0; i < own.count; i++) values[i] += own.offset + i;
                lane.put(own.parameter, values);
            }
            ddp_work *work = nullptr;
            REQUIRE_OK(ddp_buckets_update(set, nullptr, 0, nullptr, step == 2 ? &work : nullptr));
            if (work) REQUIRE_OK(wait_and_release(work));
            for (int index = 0; index < 3; index++) {
                auto whole = sized<ddp_region>();
                REQUIRE_OK(ddp_buckets_parameter(set, index, &whole));
                const Floats got = lane.get<float>(whole.data, whole.count);
                for (size_t i = 0; i < got.size(); i++)
                    ASSERT_NEAR(got[i], step * mean_of_ranks(size()) + i, 1e-3) << index;
            }
        }
    });
}

TEST_P(DeviceSteps, GiveTheWeightedMeanAndItsStatistics) {
    const std::vector<Tensor> tensors = {{300},
                                         {7, DDP_FLOAT32, true},
                                         {0},
                                         {90, DDP_FLOAT16},
                                         {33, DDP_BFLOAT16, true},
                                         {5000},
                                         {50, DDP_FLOAT64},
                                         {11, DDP_FLOAT16, true}};
    const int count = static_cast<int>(tensors.size());
    run([&](OwnedComm &comm, Lane &lane, int rank) {
        DeviceSet set(comm, lane, tensors);
        for (int step = 0; step < 6; step++) {
            // Equal weights, unequal ones, and a rank that counts for nothing.
            const auto weight = [&](int of) {
                return step % 3 == 0 ? 2 : step % 3 == 1 ? of + 1 : of == 1 ? 0 : 3;
            };
            const auto is_used = [&](int index, int of) {
                return step < 3 || (index != 1 && (index + of + step) % 3 != 0);
            };
            const double scale = step % 2 ? 8 : 1;
            REQUIRE_OK(
                ddp_buckets_begin(set, weight(rank), weight(rank), weight(rank) ? scale : 3));
            for (int i = 0; i < count; i++) {
                const int index = (i * 3 + rank + step) % count;
                if (is_used(index, rank)) set.produce_seeded(index, step * 100 + index, rank);
            }
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));

            double total = 0;
            for (int of = 0; of < size(); of++) total += weight(of);
            double squares = 0;
            for (int index = 0; index < count; index++) {
                const ddp_dtype dtype = tensors[index].dtype;
                const double kept = dtype == DDP_FLOAT16 ? scale : 1;
                const std::vector<double> got = set.values(index);
                for (size_t i = 0; i < got.size(); i++) {
                    double exact = 0;
                    for (int of = 0; of < size(); of++) {
                        const uint64_t bits = oracle::input_bits(dtype, step * 100 + index, of, i);
                        if (is_used(index, of))
                            exact += weight(of) * oracle::to_double(bits, dtype);
                    }
                    const double rounding = std::ldexp(8, -oracle::format_of(dtype).fraction_bits);
                    ASSERT_NEAR(got[i] / kept * scale, exact / total, rounding)
                        << step << " " << index;
                    squares += got[i] / kept * got[i] / kept;
                }
                expect_same_on_all_ranks(comm, got.data(), got.size() * sizeof got[0]);
            }
            const ddp_step_result result = Set::result(set);
            EXPECT_NEAR(result.sum_of_squares, squares, 1e-6 * squares);
            expect_same_on_all_ranks(comm, &result.sum_of_squares, 2 * sizeof(double));
            EXPECT_EQ(result.not_finite, 0);
            EXPECT_EQ(std::count(result.unused, result.unused + result.unused_count, 1), step >= 3);
        }
    });
}

class DeviceSets : public WayTest {};
INSTANTIATE_WAYS(DeviceSets, "nccl", "staged");

TEST_P(DeviceSets, ClipAndNameWhatIsNotFinite) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        DeviceSet set(comm, lane, {{300}, {100, DDP_FLOAT32, true}});
        set.step(4 * static_cast<float>(2 * rank + 1), 4);
        REQUIRE_OK(ddp_buckets_clip(set, DDP_CLIP_NORM_2, 100, nullptr));
        EXPECT_TRUE(set.holds(0, 2));
        REQUIRE_OK(ddp_buckets_clip(set, DDP_CLIP_NORM_2, 10, nullptr));
        EXPECT_NEAR(set.values(1)[0], 0.5, 1e-6);
        EXPECT_NEAR(statistics_of(set).sum_of_squares, 100, 1e-3);
        ddp_statistics given = statistics_of(set);
        REQUIRE_OK(ddp_buckets_clip(set, DDP_CLIP_VALUE, 0.25, &given));
        EXPECT_TRUE(set.holds(0, 0.25) && set.holds(1, 0.25));
        EXPECT_EQ(Set::result(set).sum_of_squares, 1600);

        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        set.produce(0, 7);
        set.produce(1, rank == 1 ? INFINITY : 1);
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        REQUIRE_OK(ddp_buckets_clip(set, DDP_CLIP_VALUE, 1, nullptr));
        EXPECT_TRUE(set.holds(0, 7));
        EXPECT_STREQ(statistics_of(set).name, "t1");
        EXPECT_EQ(Set::result(set).not_finite, 1);
    });
}

TEST_P(DeviceSets, CancelReachesEveryRankAndTheNextStepIsRight) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        DeviceSet set(comm, lane, {{300}, {300}, {300}});
        for (const int produced : {0, 1, 3}) {
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            for (int i = 0; i < (rank == 1 ? produced : 3); i++) set.produce(2 - i, 9);
            EXPECT_EQ(rank == 1 ? ddp_buckets_cancel(set, nullptr)
                                : ddp_buckets_finish(set, nullptr),
                      rank == 1 ? DDP_OK : DDP_CANCELLED);
            set.step(static_cast<float>(rank + 1));
            for (int i = 0; i < 3; i++) EXPECT_TRUE(set.holds(i, 1.5));
        }
    });
}

TEST_P(DeviceSets, AHookRunsOnceItsBucketHoldsTheResult) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        struct Seen {
            Lane *reader;
            DeviceSet *set;
            Floats values;
        };
        Lane reader;
        Seen seen{&reader, nullptr, Floats(2)};
        ddp_buckets_options options = on_device();
        options.on_bucket_user = &seen;
        options.on_bucket = [](void *user, int32_t bucket) {
            Seen &self = *static_cast<Seen *>(user);
            gpu_enter(self.reader->device());
            self.values[bucket] = self.reader->get<float>(self.set->data(1 - bucket), 1)[0];
            gpu_leave(self.reader->device());
        };
        DeviceSet set(comm, lane, {{300}, {300}}, options);
        seen.set = &set;
        set.step(static_cast<float>(rank + 1));
        EXPECT_EQ(seen.values, Floats(2, 1.5));
    });
}

TEST_P(DeviceSets, AUsersReductionRunsInTheBucketsStream) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        const OwnedComm theirs = duplicate(comm);
        expect_usable_on(lane, theirs);
        ddp_buckets_options options = on_device();
        options.reduce_user = options.reduce_comm = theirs;
        options.reduce = [](void *user, const ddp_region *bucket) {
            auto call = sized<ddp_call_options>();
            call.device_type = DDP_DEVICE_CUDA;
            call.stream = bucket->stream;
            return ddp_allreduce(static_cast<ddp_comm *>(user), bucket->data, bucket->data,
                                 bucket->count, bucket->dtype, DDP_MAX, &call, nullptr);
        };
        DeviceSet set(comm, lane, {{300}, {300, DDP_FLOAT32, true}}, options);
        set.step(static_cast<float>(4 * (rank + 1)), 2);
        EXPECT_TRUE(set.holds(0, 2) && set.holds(1, 2));
        EXPECT_EQ(Set::result(set).sum_of_squares, 2400);
    });
}

TEST_P(DeviceSets, ErrorFeedbackRecoversWhatCompressionRoundsAway) {
    run([](OwnedComm &comm, Lane &lane, int) {
        const float gradient = 1.001F;
        for (const ddp_dtype wire : {DDP_BFLOAT16, DDP_FLOAT16}) {
            for (const int feedback : {0, 1}) {
                ddp_buckets_options options = on_device();
                options.compression = wire;
                options.error_feedback = feedback;
                DeviceSet set(comm, lane, {{40}}, options);
                const float value = wire == DDP_FLOAT16 ? 1 + (gradient - 1) / 8 : gradient;
                double sum = 0;
                for (int step = 0; step < 16; step++) {
                    if (step == 5) set.step(INFINITY);
                    set.step(value * 64, 64);
                    sum += set.values(0)[39];
                }
                EXPECT_NEAR(sum / 16, feedback ? value : 1, (value - 1) / 3);
            }
        }
    });
}

TEST_P(DeviceSets, ParametersThatDriftApartAreFound) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        DeviceSet set(comm, lane, {{3}, {3}});
        auto tensor = sized<ddp_tensor>();
        tensor.count = 3;
        tensor.dtype = DDP_FLOAT32;
        tensor.device_type = DDP_DEVICE_CUDA;
        for (const int index : {0, 1}) {
            tensor.data = lane.floats(3, static_cast<float>(index * rank));
            REQUIRE_OK(ddp_buckets_watch(set, index, tensor.data, 12));
            EXPECT_EQ(ddp_check_replicas(comm, &tensor, 1), index ? DDP_ERROR_MISMATCH : DDP_OK);
        }
        ddp_status status = DDP_OK;
        for (int step = 0; step < 8 && status == DDP_OK; step++) {
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            status = ddp_buckets_finish(set, nullptr);
            lane.synchronize();
        }
        EXPECT_TRUE(fails_with(status, DDP_ERROR_MISMATCH, {"drifted", "\"t1\""}));
    });
}

TEST_P(DeviceSets, AKilledRankFailsTheStep) {
    run(
        [](OwnedComm &comm, Lane &lane, int rank) {
            DeviceSet set(comm, lane, {{300}, {300}});
            set.step(1);
            REQUIRE_OK(settled(comm, barrier(comm)));
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            set.produce(1, 1);
            barrier(comm);
            if (rank == 1) raise(SIGKILL);
            EXPECT_TRUE(
                fails_with(ddp_buckets_finish(set, nullptr), DDP_ERROR_PEER_LOST, {rank_name(1)}));
        },
        {.killed = {1}});
}

TEST(DeviceBuckets, StepsWithAScalerAndClippingNeverWaitForTheDevice) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int rank) {
        DeviceSet set(comm, lane, {{300}, {300, DDP_FLOAT32, true}});
        ddp_scaler *scaler = nullptr;
        ddp_device_statistics *statistics = nullptr;
        REQUIRE_OK(ddp_scaler_create(8, nullptr, &scaler));
        REQUIRE_OK(ddp_scaler_move(scaler, lane.options(), nullptr));
        REQUIRE_OK(ddp_buckets_device_statistics(set, &statistics));
        set.step(1);
        lane.hold();
        for (const float gradient : {INFINITY, 4 * static_cast<float>(2 * rank + 1)}) {
            REQUIRE_OK(ddp_buckets_begin_with_scaler(set, 1, 1, scaler));
            for (const int index : {1, 0}) set.produce(index, gradient);
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            REQUIRE_OK(ddp_buckets_clip(set, DDP_CLIP_NORM_INFINITY, 100, nullptr));
            REQUIRE_OK(ddp_scaler_update_on_device(scaler, statistics, lane.options()));
            auto result = sized<ddp_step_result>();
            REQUIRE_OK(ddp_buckets_peek(set, &result));
            EXPECT_EQ(std::make_pair(result.total_weight, result.not_finite),
                      std::make_pair(2.0, -1));
        }
        lane.release();
        EXPECT_TRUE(set.holds(0, 2) && set.holds(1, 2));
        EXPECT_EQ(ddp_scaler_scale(scaler), 4);
        ddp_scaler_destroy(scaler);
    });
}

TEST(DeviceBuckets, AStepThatIsAbortedOnTheDeviceIsNotFinite) {
    run_way("nccl",
            [](OwnedComm &comm, Lane &lane, int rank) {
                DeviceSet set(comm, lane, {{300}});
                ddp_device_statistics *statistics = nullptr;
                REQUIRE_OK(ddp_buckets_device_statistics(set, &statistics));
                set.step(1);
                if (rank == 1) lane.hold();
                set.step(1);
                barrier(comm);
                if (rank == 1) raise(SIGKILL);
                EXPECT_EQ(lane.get<ddp_device_statistics>(statistics, 1)[0].not_finite, 1);
                auto result = sized<ddp_step_result>();
                EXPECT_TRUE(fails_with(ddp_buckets_result(set, &result), DDP_ERROR_PEER_LOST,
                                       {rank_name(1)}));
            },
            {.killed = {1}});
}

TEST(DeviceBuckets, GradientsMayComeFromSeveralStreams) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int rank) {
        Lane other;
        DeviceSet set(comm, lane, {{3}, {3}});
        set.step(0);
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        lane.hold();
        set.produce(1, static_cast<float>(rank + 1));
        REQUIRE_OK(ddp_buckets_set_stream(set, other.stream()));
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        sleep_seconds(0.05);
        lane.release();
        EXPECT_EQ(other.get<float>(set.data(1), 3), Floats(3, 1.5));
    });
}

// The double hangs unless all ranks launch in one order. The ranks here fill the buckets of two
// sets at different times, before and after collectives on another communicator.
TEST(DeviceBuckets, AllRanksLaunchInOneOrder) {
    run_way("three", [](OwnedComm &comm, Lane &lane, int rank) {
        const OwnedComm other = duplicate(comm);
        expect_usable_on(lane, other);
        DeviceSet first(comm, lane, {{300}, {300}, {300}});
        DeviceSet second(other, lane, {{300}, {300}, {300}});
        float *sums = lane.floats(1, 0);
        for (uint64_t step = 0; step < 12; step++) {
            int produced[] = {0, 0};
            for (DeviceSet *set : {&first, &second}) REQUIRE_OK(ddp_buckets_begin(*set, 1, 1, 1));
            for (size_t round = 0; round < 4; round++) {
                for (const int which : {0, 1}) {
                    const uint64_t luck = oracle::random_bits(step, rank, 2 * round + which);
                    for (uint64_t n = round == 3 ? 3 : luck % 3; n > 0 && produced[which] < 3; n--)
                        (which ? second : first)
                            .produce(2 - produced[which]++, static_cast<float>(rank + 1));
                    sleep_seconds(static_cast<double>(luck >> 8 & 3) * 0.0005);
                }
                REQUIRE_OK(sum_on(lane, other, sums, 1));
            }
            for (DeviceSet *set : {&first, &second}) REQUIRE_OK(ddp_buckets_finish(*set, nullptr));
            for (int i = 0; i < 3; i++) {
                EXPECT_NEAR(first.values(i)[0], mean_of_ranks(3), 1e-6);
                EXPECT_NEAR(second.values(i)[299], mean_of_ranks(3), 1e-6);
            }
        }
    });
}

TEST(DoubledBuckets, AFullBucketIsLaunchedBeforeFinish) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int) {
        DeviceSet set(comm, lane, {{300}, {300}});
        expect_usable_on(lane, comm);
        const int before = NCCL_DOUBLE(count)().launches;
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        set.produce(1, 1);
        while (NCCL_DOUBLE(count)().launches == before) sleep_seconds(0.001);
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        EXPECT_EQ(NCCL_DOUBLE(count)().launches, before + 2);
    });
}

void train_a_little(ddp_comm *comm, Lane &lane, float *values) {
    ddp_buckets_options options = on_device();
    options.compression = DDP_BFLOAT16;
    options.error_feedback = 1;
    DeviceSet set(comm, lane, {{300}}, options);
    EXPECT_EQ(NCCL_DOUBLE(count)().registrations, 1);
    REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 2));
    REQUIRE_OK(ddp_buckets_finish(set, nullptr));
    ddp_work *work = nullptr;
    REQUIRE_OK(sum_on(lane, comm, values, 1, &work));
    REQUIRE_OK(wait_and_release(work));
    REQUIRE_OK(
        ddp_allreduce(comm, values, values, 1, DDP_INT32, DDP_BIT_OR, lane.options(), nullptr));
}

// Fails each call of the driver in turn.
TEST(DoubledBuckets, NothingIsLeftBehindWhicheverCallFails) {
    run_way("alone", [](OwnedComm &comm, Lane &lane, int) {
        float *values = lane.floats(1, 1);
        train_a_little(duplicate(comm), lane, values);
        const cuda_double_census before = cuda_double_count_live(-1);
        int failures = 0;
        for (size_t nth = 1; !cuda_double_is_failure_pending(); nth++) {
            cuda_double_fail_call(nullptr, nth, 1);
            try {
                train_a_little(duplicate(comm), lane, values);
            } catch (const std::runtime_error &) {
                failures++;
            }
            const cuda_double_census after = cuda_double_count_live(-1);
            const nccl_double_census nccl = NCCL_DOUBLE(count)();
            ASSERT_EQ(std::tie(after.allocations, after.streams, after.events),
                      std::tie(before.allocations, before.streams, before.events))
                << "call " << nth;
            ASSERT_LE(after.pinned_allocations, before.pinned_allocations + 1) << "call " << nth;
            ASSERT_EQ(nccl.communicators + nccl.allocations + nccl.registrations, 0)
                << "call " << nth;
        }
        cuda_double_fail_call(nullptr, 0, 0);
        EXPECT_GT(failures, 30);
    });
}

TEST(DoubledBuckets, TooLittleMemoryIsExplainedToEveryRank) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int rank) {
        if (rank == 1) cuda_double_limit_memory(0, 8 << 20);
        try {
            const DeviceSet set(comm, lane, {{5 << 20}});
            ADD_FAILURE() << "the commit succeeded";
        } catch (const std::runtime_error &error) {
            EXPECT_PRED2(contains, error.what(), rank == 1 ? "DDP_ERROR_RESOURCE" : rank_name(1));
            EXPECT_PRED2(contains, error.what(), "CUDA device 0");
        }
    });
}

} // namespace
