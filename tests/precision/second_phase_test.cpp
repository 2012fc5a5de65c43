// What follows a step: overflow and where it came from, clipping, and the same for any tensors.
#include "precision/support.h"

namespace {

class SecondPhase : public LayoutTest {};
INSTANTIATE_LAYOUTS(SecondPhase, "aaa", "aab");

TEST_P(SecondPhase, AStuckScaleNamesTheFirstTensorAndItsRankEverywhere) {
    run([](OwnedComm &comm, int rank) {
        const Set set(comm, {10, 3000, 10});
        auto state = sized<ddp_scaler_state>();
        state.min_scale = 2;
        const Scaler scaler(4, state);
        for (int step = 0; step < 2; step++) {
            // Rank 0 has NaN too, but sits out.
            REQUIRE_OK(ddp_buckets_begin(set, rank > 0, rank > 0, scaler.scale()));
            set.produce(2, rank == 1 ? NAN : 1);
            std::fill_n(set.data(1), 3000, 1);
            if (rank == 2) set.data(1)[2999] = INFINITY;
            REQUIRE_OK(ddp_buckets_ready(set, 1));
            set.produce(0, rank == 0 ? NAN : 1);
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            const ddp_statistics found = statistics_of(set);
            EXPECT_EQ(found.not_finite, 1);
            EXPECT_STREQ(found.name, "t1");
            EXPECT_EQ(found.rank, step == 0 ? -1 : 2);
            REQUIRE_OK(ddp_buckets_clip(set, DDP_CLIP_VALUE, 0, nullptr));
            EXPECT_EQ(set.data(1)[2999], INFINITY);
            const ddp_status status = ddp_scaler_update(scaler, &found);
            if (step == 0)
                EXPECT_EQ(status, DDP_OK);
            else
                EXPECT_TRUE(
                    fails_with(status, DDP_ERROR_NOT_FINITE, {"tensor 1 (\"t1\"), from rank 2"}));
        }
        expect_usable(comm);
    });
}

TEST_P(SecondPhase, ClippingNeedsNoCollectiveAndFollowsItself) {
    run([](OwnedComm &comm, int rank) {
        // Nine values of 4 in the bucket, and one of -5 in the caller's float16: a norm of 13.
        std::vector<uint16_t> half(1);
        ddp_buckets *set = nullptr;
        REQUIRE_OK(ddp_buckets_create(comm, nullptr, &set));
        REQUIRE_OK(Set::declare(set, "wide", 9, DDP_FLOAT32));
        REQUIRE_OK(Set::declare(set, "half", 1, DDP_FLOAT16, half.data()));
        REQUIRE_OK(ddp_buckets_commit(set));
        EXPECT_EQ(ddp_buckets_clip(set, DDP_CLIP_NORM_2, 1, nullptr), DDP_ERROR_STATE);
        float *wide = static_cast<float *>(Set::region(set, 0).data);
        REQUIRE_OK(ddp_buckets_begin(set, rank == 1 ? 2 : 1, rank == 1 ? 2 : 1, 8));
        std::fill_n(wide, 9, 8 * (3 + rank));
        half[0] = 0xd100; // -40
        for (int index : {0, 1}) REQUIRE_OK(ddp_buckets_ready(set, index));
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        EXPECT_EQ(statistics_of(set).sum_of_squares, 169);

        const uint64_t operations = counters_of(comm).operations;
        REQUIRE_OK(ddp_buckets_clip(set, DDP_CLIP_NORM_2, 13.1, nullptr));
        EXPECT_EQ(wide[8], 4);
        REQUIRE_OK(ddp_buckets_clip(set, DDP_CLIP_NORM_2, 6.5, nullptr));
        EXPECT_NEAR(wide[8], 2, 1e-6);
        EXPECT_EQ(half[0], 0xcd00); // -20
        REQUIRE_OK(ddp_buckets_clip(set, DDP_CLIP_NORM_INFINITY, 1.25, nullptr));
        EXPECT_NEAR(wide[8], 1, 1e-6);
        REQUIRE_OK(ddp_buckets_clip(set, DDP_CLIP_VALUE, 1.125, nullptr));
        EXPECT_NEAR(wide[8], 1, 1e-6);
        EXPECT_EQ(half[0], 0xc880); // -9
        EXPECT_EQ(statistics_of(set).max_abs, 1.125);
        EXPECT_EQ(Set::result(set).max_abs, 5);
        EXPECT_EQ(counters_of(comm).operations, operations);
        REQUIRE_OK(ddp_buckets_destroy(set));
    });
}

TEST_P(SecondPhase, ShardsClipByTheWholeNormAndAllSkipIfOneOverflows) {
    run([](OwnedComm &comm, int rank) {
        const float parts[] = {2, 3, 6};
        std::vector<float> shard = {16 * parts[rank]};
        const ddp_tensor tensor = tensor_of(shard, DDP_FLOAT32, "shard");
        auto found = sized<ddp_statistics>();
        REQUIRE_OK(ddp_tensors_scale(&tensor, 1, 1.0 / 16, &found, nullptr));
        REQUIRE_OK(ddp_combine_statistics(comm, &found));
        EXPECT_EQ(found.sum_of_squares, 49);
        EXPECT_EQ(found.max_abs, 6);
        REQUIRE_OK(ddp_tensors_clip(&tensor, 1, DDP_CLIP_NORM_2, 1, &found, nullptr));
        EXPECT_NEAR(shard[0], parts[rank] / 7, 1e-6);

        if (rank == 1) shard[0] = -INFINITY;
        REQUIRE_OK(ddp_tensors_scale(&tensor, 1, 1, &found, nullptr));
        REQUIRE_OK(ddp_combine_statistics(comm, &found));
        EXPECT_EQ(found.not_finite, 1);
        EXPECT_EQ(found.rank, 1);
        EXPECT_STREQ(found.name, "shard");
    });
}

class Float16Mean : public LayoutTest {};
INSTANTIATE_LAYOUTS(Float16Mean, "aaaaaaaa", "aaaabbbb");

TEST_P(Float16Mean, GradientsNear65504DoNotOverflowOn8Ranks) {
    run([](OwnedComm &comm, int rank) {
        for (size_t count : {10, 300000}) {
            // 65504 on even ranks, and two steps of 32 less on odd ones.
            std::vector<uint16_t> gradient(count, rank % 2 ? 0x7bfd : 0x7bff);
            ddp_buckets *set = nullptr;
            REQUIRE_OK(ddp_buckets_create(comm, nullptr, &set));
            REQUIRE_OK(Set::declare(set, "half", count, DDP_FLOAT16, gradient.data()));
            REQUIRE_OK(ddp_buckets_commit(set));
            REQUIRE_OK(ddp_buckets_begin(set, 32, 32, 1024));
            REQUIRE_OK(ddp_buckets_ready(set, 0));
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            EXPECT_TRUE(gradient == std::vector<uint16_t>(count, 0x7bfe));
            EXPECT_EQ(statistics_of(set).max_abs, 65472.0 / 1024);
            REQUIRE_OK(ddp_buckets_destroy(set));
        }
    });
}

TEST(Tensors, BadArgumentsAreRefusedBeforeAnyTensorChanges) {
    std::vector<float> good = {1, 2}, other = {5, 6}, longer(3);
    std::vector<double> doubles(2);
    std::vector<int32_t> integers(2);
    const auto refused = [](ddp_status status, const std::string &part) {
        return fails_with(status, DDP_ERROR_ARGUMENT, {part});
    };
    const ddp_tensor mixed[] = {tensor_of(good), tensor_of(integers, DDP_INT32)};
    EXPECT_TRUE(refused(ddp_tensors_scale(mixed, 2, 2, nullptr, nullptr), "tensors[1] is int32"));
    EXPECT_TRUE(refused(ddp_tensors_scale(mixed, 1, NAN, nullptr, nullptr), "factor"));
    EXPECT_TRUE(refused(ddp_tensors_scale(nullptr, 1, 2, nullptr, nullptr), "tensors is null"));
    ddp_statistics unsized{};
    EXPECT_TRUE(refused(ddp_tensors_scale(mixed, 1, 2, &unsized, nullptr), "struct_size"));

    const ddp_tensor in[] = {tensor_of(other), tensor_of(other)};
    const auto copy_to = [&](const ddp_tensor &second) {
        const ddp_tensor out[] = {tensor_of(good), second};
        return ddp_tensors_copy(in, out, 2, 1, nullptr, nullptr);
    };
    EXPECT_TRUE(refused(copy_to(tensor_of(longer)), "same count"));
    EXPECT_TRUE(refused(copy_to(tensor_of(doubles, DDP_FLOAT64)), "Casts are only"));
    EXPECT_TRUE(refused(copy_to(tensor_of(other)), "overlap"));

    auto found = sized<ddp_statistics>();
    EXPECT_TRUE(refused(ddp_tensors_clip(mixed, 1, 0, 1, &found, nullptr), "kind"));
    EXPECT_TRUE(refused(ddp_tensors_clip(mixed, 1, DDP_CLIP_VALUE, -1, &found, nullptr), "limit"));
    found.sum_of_squares = NAN;
    EXPECT_TRUE(refused(ddp_tensors_clip(mixed, 1, DDP_CLIP_NORM_2, 1, &found, nullptr), "sum_of"));
    auto on_device = sized<ddp_call_options>();
    on_device.device_type = 99;
    EXPECT_EQ(ddp_tensors_scale(mixed, 1, 2, nullptr, &on_device), DDP_ERROR_UNSUPPORTED);
    EXPECT_EQ(good, (std::vector<float>{1, 2}));
    EXPECT_EQ(ddp_tensors_scale(nullptr, 0, 2, &found, nullptr), DDP_OK);
    EXPECT_EQ(found.sum_of_squares, 0);
}

} // namespace
