// Bad input gives a status and a message that names it, and the process lives on.
#include <cmath>
#include <cstring>

#include "core/harness.h"

namespace {

testing::AssertionResult refused(ddp_status status, const std::string &part) {
    return fails_with(status, DDP_ERROR_ARGUMENT, {part});
}

testing::AssertionResult out_of_order(ddp_status status, const std::string &part) {
    return fails_with(status, DDP_ERROR_STATE, {part});
}

TEST(Arguments, NullHandles) {
    void *data = nullptr;
    ddp_buckets *set = nullptr;
    EXPECT_TRUE(refused(ddp_comm_create(nullptr, nullptr), "ddp_comm_create: comm is null"));
    EXPECT_TRUE(refused(sum(nullptr, nullptr, 0), "ddp_allreduce: comm is null"));
    EXPECT_TRUE(
        refused(ddp_broadcast(nullptr, &set, &set, 1, DDP_INT8, 0, nullptr, nullptr), "comm"));
    EXPECT_TRUE(refused(ddp_allgather(nullptr, &set, &set, 1, DDP_INT8, nullptr, nullptr), "comm"));
    EXPECT_TRUE(refused(barrier(nullptr), "comm"));
    EXPECT_TRUE(refused(ddp_comm_abort(nullptr, nullptr), "comm"));
    EXPECT_TRUE(refused(ddp_comm_refuse(nullptr, nullptr), "comm"));
    EXPECT_TRUE(refused(ddp_comm_failure(nullptr, nullptr), "comm"));
    EXPECT_TRUE(refused(ddp_comm_counters(nullptr, nullptr), "comm"));
    EXPECT_TRUE(refused(ddp_mem_alloc(nullptr, 1, nullptr, &data), "comm"));
    EXPECT_TRUE(refused(ddp_buckets_create(nullptr, nullptr, &set), "comm"));
    EXPECT_TRUE(refused(ddp_work_test(nullptr), "work"));
    EXPECT_TRUE(refused(ddp_work_wait(nullptr, 1), "work"));
    EXPECT_TRUE(refused(ddp_work_on_complete(nullptr, nullptr, nullptr), "work"));
    EXPECT_TRUE(refused(ddp_buckets_declare(nullptr, nullptr, nullptr), "buckets is null"));
    EXPECT_TRUE(refused(ddp_buckets_commit(nullptr), "buckets is null"));
    EXPECT_TRUE(refused(ddp_buckets_gradient(nullptr, 0, nullptr), "buckets is null"));
    EXPECT_TRUE(refused(ddp_buckets_bucket(nullptr, 0, nullptr), "buckets is null"));
    EXPECT_TRUE(refused(ddp_buckets_begin(nullptr, 1, 1, 1), "buckets is null"));
    EXPECT_TRUE(refused(ddp_buckets_ready(nullptr, 0), "buckets is null"));
    EXPECT_TRUE(refused(ddp_buckets_finish(nullptr, nullptr), "buckets is null"));
    EXPECT_TRUE(refused(ddp_buckets_cancel(nullptr, nullptr), "buckets is null"));
    EXPECT_TRUE(refused(ddp_buckets_result(nullptr, nullptr), "buckets is null"));
    EXPECT_TRUE(refused(ddp_get_info(nullptr), "info"));
    EXPECT_TRUE(refused(ddp_get_setting(0, nullptr), "setting"));
    EXPECT_TRUE(refused(ddp_get_setting(ddp_setting_count(), nullptr), "index"));
    EXPECT_EQ(ddp_comm_rank(nullptr), -1);
    EXPECT_EQ(ddp_comm_size(nullptr), -1);
    EXPECT_EQ(ddp_buckets_count(nullptr), -1);
    EXPECT_EQ(ddp_comm_destroy(nullptr), DDP_OK);
    EXPECT_EQ(ddp_work_release(nullptr), DDP_OK);
    EXPECT_EQ(ddp_buckets_destroy(nullptr), DDP_OK);
    EXPECT_EQ(ddp_mem_free(nullptr), DDP_OK);
}

TEST(Arguments, NamesOfConstants) {
    for (ddp_status status = DDP_OK; status <= DDP_ERROR_FORKED; status++) {
        EXPECT_PRED2(contains, ddp_status_name(status), "DDP_");
    }
    EXPECT_STREQ(ddp_status_name(DDP_ERROR_PEER_LOST), "DDP_ERROR_PEER_LOST");
    EXPECT_STREQ(ddp_status_name(-1), "unknown status");
    EXPECT_STREQ(ddp_dtype_name(DDP_BFLOAT16), "bfloat16");
    for (const ddp_dtype unknown : {-1, 0, DDP_INT64 + 1}) {
        EXPECT_EQ(ddp_dtype_name(unknown), nullptr);
        EXPECT_EQ(ddp_dtype_size(unknown), 0U);
    }
}

TEST(Arguments, CallsThatEveryRankGetsWrongHarmNothing) {
    run_ranks(2, [](Comm &comm, int) {
        float data[8] = {1};
        const auto reduce = [&](const void *in, void *out, size_t count, ddp_dtype dtype,
                                ddp_op op) {
            return ddp_allreduce(comm, in, out, count, dtype, op, nullptr, nullptr);
        };
        EXPECT_TRUE(refused(reduce(nullptr, data, 1, DDP_FLOAT32, DDP_SUM), "in is null"));
        EXPECT_TRUE(refused(reduce(data, nullptr, 1, DDP_FLOAT32, DDP_SUM), "out is null"));
        EXPECT_TRUE(refused(reduce(data, data, 1, 256 + DDP_FLOAT32, DDP_SUM), "dtype 257"));
        EXPECT_TRUE(refused(reduce(data, data, 1, DDP_FLOAT32, 0), "op 0"));
        EXPECT_TRUE(refused(reduce(data, data, SIZE_MAX / 4 + 2, DDP_FLOAT32, DDP_SUM), "count"));
        EXPECT_TRUE(refused(reduce(data, data, SIZE_MAX, DDP_INT8, DDP_SUM), "count"));
        EXPECT_TRUE(refused(reduce(data, data + 1, 2, DDP_FLOAT32, DDP_SUM), "overlap"));
        EXPECT_TRUE(refused(reduce(data + 1, data, 2, DDP_FLOAT32, DDP_SUM), "overlap"));
        EXPECT_TRUE(
            refused(ddp_broadcast(comm, data, data, 1, DDP_INT8, 2, nullptr, nullptr), "root 2"));
        EXPECT_TRUE(refused(ddp_allgather(comm, data + 1, data, 2, DDP_INT32, nullptr, nullptr),
                            "overlap"));
        EXPECT_TRUE(refused(
            ddp_allgather(comm, data, data, SIZE_MAX / 3, DDP_INT8, nullptr, nullptr), "count"));

        auto options = sized<ddp_call_options>();
        options.timeout_seconds = NAN;
        EXPECT_TRUE(refused(ddp_barrier(comm, &options, nullptr), "timeout_seconds"));
        options = sized<ddp_call_options>();
        options.stream = data;
        EXPECT_TRUE(refused(ddp_barrier(comm, &options, nullptr), "stream"));
        options.device_type = 2;
        EXPECT_TRUE(fails_with(ddp_barrier(comm, &options, nullptr), DDP_ERROR_UNSUPPORTED,
                               {"device_type"}));

        EXPECT_EQ(sum(comm, data, 1), DDP_OK);
        EXPECT_EQ(data[0], 2);
    });
}

TEST(Arguments, ARefusedCallKeepsItsPlaceSoThatNoCallPairsWithTheWrongOne) {
    for (const bool by_binding : {false, true}) {
        run_ranks(2, [&](Comm &comm, int rank) {
            float value = 1;
            if (rank == 1 && by_binding) REQUIRE_OK(ddp_comm_refuse(comm, "in is null"));
            if (rank == 1 && !by_binding) EXPECT_TRUE(refused(sum(comm, nullptr, 1), "in is null"));
            EXPECT_TRUE(fails_with(sum(comm, &value, 1), DDP_ERROR_MISMATCH,
                                   {"#1", "rank 1", "refused", "in is null"}));
        });
    }
}

TEST(Arguments, StructsOfOtherVersions) {
    run_ranks(1, [](Comm &comm, int) {
        struct {
            ddp_call_options known;
            uint64_t future;
        } larger{};
        EXPECT_TRUE(refused(ddp_barrier(comm, &larger.known, nullptr), "struct_size is 0"));
        larger.known.struct_size = sizeof larger;
        EXPECT_EQ(ddp_barrier(comm, &larger.known, nullptr), DDP_OK);
        larger.future = 1;
        EXPECT_TRUE(fails_with(ddp_barrier(comm, &larger.known, nullptr), DDP_ERROR_UNSUPPORTED,
                               {"upgrade"}));
        larger.known.timeout_seconds = -1;
        larger.known.struct_size = offsetof(ddp_call_options, timeout_seconds);
        EXPECT_EQ(ddp_barrier(comm, &larger.known, nullptr), DDP_OK);

        auto newer = sized<ddp_comm_options>();
        newer.set = 2;
        ddp_comm *none = nullptr;
        EXPECT_TRUE(
            fails_with(ddp_comm_create(&newer, &none), DDP_ERROR_UNSUPPORTED, {"set is 0x2"}));

        struct {
            ddp_counters known;
            uint64_t future;
        } counters{};
        counters.known.struct_size = offsetof(ddp_counters, bytes_read);
        counters.known.bytes_read = counters.future = 77;
        REQUIRE_OK(ddp_comm_counters(comm, &counters.known));
        EXPECT_EQ(counters.known.struct_size, offsetof(ddp_counters, bytes_read));
        EXPECT_EQ(counters.known.operations, 4U);
        EXPECT_EQ(counters.known.bytes_read, 77U);
        counters.known.struct_size = sizeof counters;
        REQUIRE_OK(ddp_comm_counters(comm, &counters.known));
        EXPECT_EQ(counters.future, 0U);
    });
}

TEST(Arguments, BucketCallsOutOfOrderOrRange) {
    run_ranks(2, [](Comm &comm, int) {
        ddp_buckets *set = nullptr;
        auto region = sized<ddp_region>();
        auto result = sized<ddp_step_result>();
        REQUIRE_OK(ddp_buckets_create(comm, nullptr, &set));
        EXPECT_TRUE(refused(ddp_buckets_declare(set, nullptr, nullptr), "tensor is null"));
        EXPECT_TRUE(refused(Set::declare(set, "w", 1, DDP_INT32), "int32"));
        EXPECT_TRUE(refused(Set::declare(set, "w", 1, 0), "dtype 0"));
        EXPECT_TRUE(refused(Set::declare(set, "w", SIZE_MAX, DDP_FLOAT32), "count"));
        EXPECT_TRUE(refused(Set::declare(set, std::string(5000, 'x'), 1, DDP_FLOAT32), "name"));
        REQUIRE_OK(Set::declare(set, "weight", 4, DDP_FLOAT32));
        EXPECT_TRUE(out_of_order(ddp_buckets_begin(set, 1, 1, 1), "ddp_buckets_commit"));
        EXPECT_TRUE(out_of_order(ddp_buckets_ready(set, 0), "ddp_buckets_commit"));
        EXPECT_TRUE(out_of_order(ddp_buckets_finish(set, nullptr), "ddp_buckets_commit"));
        EXPECT_TRUE(out_of_order(ddp_buckets_gradient(set, 0, &region), "ddp_buckets_commit"));

        REQUIRE_OK(ddp_buckets_commit(set));
        EXPECT_TRUE(out_of_order(ddp_buckets_commit(set), "already committed"));
        EXPECT_TRUE(out_of_order(Set::declare(set, "late", 1, DDP_FLOAT32), "new set"));
        EXPECT_TRUE(out_of_order(ddp_buckets_ready(set, 0), "ddp_buckets_begin"));
        EXPECT_TRUE(out_of_order(ddp_buckets_cancel(set, nullptr), "ddp_buckets_begin"));
        EXPECT_TRUE(out_of_order(ddp_buckets_result(set, &result), "ddp_buckets_finish"));
        EXPECT_TRUE(refused(ddp_buckets_gradient(set, 1, &region), "index 1"));
        EXPECT_TRUE(refused(ddp_buckets_bucket(set, -1, &region), "index -1"));
        EXPECT_TRUE(refused(ddp_buckets_begin(set, -1, 1, 1), "weight is -1"));
        EXPECT_TRUE(refused(ddp_buckets_begin(set, 1, NAN, 1), "multiplier"));
        EXPECT_TRUE(refused(ddp_buckets_begin(set, 1, 1, 0), "loss_scale"));

        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        EXPECT_TRUE(out_of_order(ddp_buckets_begin(set, 1, 1, 1), "a step is open"));
        EXPECT_TRUE(refused(ddp_buckets_ready(set, 1), "index 1"));
        REQUIRE_OK(ddp_buckets_ready(set, 0));
        EXPECT_TRUE(out_of_order(ddp_buckets_ready(set, 0), "(\"weight\") is already ready"));
        EXPECT_EQ(ddp_buckets_finish(set, nullptr), DDP_OK);
        EXPECT_EQ(ddp_buckets_destroy(set), DDP_OK);
    });
}

TEST(Arguments, MalformedSettings) {
    const char *const cases[][2] = {
        {"LIBDDP_TIMEOUT", "ten"},     {"LIBDDP_TIMEOUT", "0"},
        {"LIBDDP_TIMEOUT", "-5"},      {"LIBDDP_TIMEOUT", "nan"},
        {"LIBDDP_TIMEOUT", "5m"},      {"LIBDDP_TIMEOUT", "1,5"},
        {"LIBDDP_SPIN", "-1"},         {"LIBDDP_LATE_WARNING", "1e999"},
        {"LIBDDP_BUCKET_BYTES", "0"},  {"LIBDDP_BUCKET_BYTES", "M"},
        {"LIBDDP_BUCKET_BYTES", "8T"}, {"LIBDDP_BUCKET_BYTES", "99999999999G"},
        {"LIBDDP_LOG", "loud"},        {"LIBDDP_KERNELS", "mmx"},
    };
    run_processes(1, [&](int) {
        for (const auto &[name, value] : cases) {
            setenv(name, value, 1);
            ddp_comm *comm = nullptr;
            EXPECT_TRUE(
                fails_with(ddp_comm_create(nullptr, &comm), DDP_ERROR_SETTING, {name, value}));
            EXPECT_EQ(comm, nullptr);
            setenv(name, "", 1);
        }
        setenv("LIBDDP_TIMEOUTS", "5", 1);
        setenv("LIBDDP_BUCKET_BYTES", "2K", 1);
        std::string log;
        ddp_set_log_callback([](void *user, ddp_log_level,
                                const char *text) { *static_cast<std::string *>(user) += text; },
                             &log);
        const Comm comm;
        EXPECT_PRED2(contains, log, "LIBDDP_TIMEOUTS is not a setting");
        EXPECT_EQ(ddp_buckets_count(Set(comm, {256, 256, 256}, sized<ddp_buckets_options>())), 2);
    });
}

} // namespace
