// Bad arguments to the rooted and variable collectives, messages, groups and derived communicators.
#include "core/layouts.h"

namespace {

#define EXPECT_REFUSED(call, part) EXPECT_TRUE(fails_with(call, DDP_ERROR_ARGUMENT, {part}))

constexpr ddp_dtype i32 = DDP_INT32;
constexpr std::nullptr_t none = nullptr;

TEST(Refusals, NullHandles) {
    const size_t counts[1] = {};
    const int32_t ranks[1] = {};
    ddp_comm *comm = nullptr;
    ddp_group *group = nullptr;
    const char *why = "comm is null";
    EXPECT_REFUSED(ddp_reduce(none, none, none, 0, i32, DDP_SUM, 0, none, none), why);
    EXPECT_REFUSED(ddp_reduce_scatter(none, none, none, 0, i32, DDP_SUM, none, none), why);
    EXPECT_REFUSED(ddp_gather(none, none, none, 0, i32, 0, none, none), why);
    EXPECT_REFUSED(ddp_scatter(none, none, none, 0, i32, 0, none, none), why);
    EXPECT_REFUSED(ddp_alltoall(none, none, none, 0, i32, none, none), why);
    EXPECT_REFUSED(ddp_allgatherv(none, none, none, counts, none, i32, none, none), why);
    EXPECT_REFUSED(ddp_reduce_scatterv(none, none, counts, none, none, i32, DDP_SUM, none, none),
                   why);
    EXPECT_REFUSED(ddp_gatherv(none, none, 0, none, counts, none, i32, 0, none, none), why);
    EXPECT_REFUSED(ddp_scatterv(none, none, counts, none, none, 0, i32, 0, none, none), why);
    EXPECT_REFUSED(ddp_alltoallv(none, none, counts, none, none, counts, none, i32, none, none),
                   why);
    EXPECT_REFUSED(ddp_send(none, none, 0, i32, 0, 0, none, none), why);
    EXPECT_REFUSED(ddp_recv(none, none, 0, i32, 0, 0, none, none, none), why);
    EXPECT_REFUSED(ddp_comm_split(none, 0, 0, &comm), why);
    EXPECT_REFUSED(ddp_comm_subset(none, ranks, 1, &comm), why);
    EXPECT_REFUSED(ddp_group_create(none, &group), why);
    EXPECT_REFUSED(ddp_group_submit(none, none), "group is null");
    EXPECT_EQ(ddp_group_destroy(none), DDP_OK);
    EXPECT_EQ(ddp_comm_host(none, 0), -1);
}

// Every rank is refused each time, so the communicator lives on.
class Refusals : public LayoutTest {};
INSTANTIATE_LAYOUTS(Refusals, "aa", "ab");

TEST_P(Refusals, OfCollectivesWithOneCount) {
    run([](OwnedComm &comm, int rank) {
        int32_t in[8] = {};
        int32_t out[8] = {};
        for (const int root : {-1, 2}) {
            const std::string why = "root " + std::to_string(root);
            EXPECT_REFUSED(ddp_reduce(comm, in, out, 1, i32, DDP_SUM, root, none, none), why);
            EXPECT_REFUSED(ddp_gather(comm, in, out, 1, i32, root, none, none), why);
            EXPECT_REFUSED(ddp_scatter(comm, in, out, 1, i32, root, none, none), why);
        }
        for (ddp_op op = DDP_BIT_AND; op <= DDP_LOGICAL_XOR; op++) {
            EXPECT_REFUSED(ddp_allreduce(comm, in, out, 1, DDP_FLOAT32, op, none, none), "float32");
            EXPECT_REFUSED(ddp_reduce(comm, in, out, 0, DDP_FLOAT16, op, 0, none, none), "float16");
        }
        EXPECT_REFUSED(ddp_reduce_scatter(comm, in, out, 1, i32, 12, none, none), "op 12");
        EXPECT_REFUSED(ddp_alltoall(comm, in, out, 1, 0, none, none), "dtype 0");

        EXPECT_REFUSED(ddp_reduce(comm, in, none, 1, i32, DDP_SUM, rank, none, none),
                       "out is null");
        EXPECT_REFUSED(ddp_gather(comm, in, none, 1, i32, rank, none, none), "out is null");
        EXPECT_REFUSED(ddp_gather(comm, none, out, 1, i32, 0, none, none), "in is null");
        EXPECT_REFUSED(ddp_scatter(comm, none, out, 1, i32, rank, none, none), "in is null");
        EXPECT_REFUSED(ddp_scatter(comm, in, none, 1, i32, 0, none, none), "out is null");

        // Neither apart nor exactly in place.
        int32_t *others = &in[2 - 2 * rank];
        EXPECT_REFUSED(ddp_reduce(comm, in, in + 1, 2, i32, DDP_SUM, rank, none, none), "overlap");
        EXPECT_REFUSED(ddp_reduce_scatter(comm, in, others, 2, i32, DDP_SUM, none, none),
                       "overlap");
        EXPECT_REFUSED(ddp_gather(comm, others, in, 2, i32, rank, none, none), "overlap");
        EXPECT_REFUSED(ddp_scatter(comm, in, others, 2, i32, rank, none, none), "overlap");
        EXPECT_REFUSED(ddp_alltoall(comm, in, in, 2, i32, none, none), "overlap");
        EXPECT_REFUSED(ddp_alltoall(comm, in, in + 3, 2, i32, none, none), "overlap");

        // One block can be addressed, but not one for each rank.
        const size_t huge = size_t{1} << 60;
        EXPECT_REFUSED(ddp_reduce_scatter(comm, in, out, huge, i32, DDP_SUM, none, none), "count");
        EXPECT_REFUSED(ddp_alltoall(comm, in, out, huge, i32, none, none), "count");
        expect_usable(comm);
    });
}

TEST_P(Refusals, OfCollectivesWithACountForEachRank) {
    run([](OwnedComm &comm, int rank) {
        int32_t in[8] = {1, 2};
        int32_t out[8] = {};
        const size_t two[] = {2, 2};
        EXPECT_REFUSED(ddp_allgatherv(comm, in, out, none, none, i32, none, none),
                       "counts is null");
        EXPECT_REFUSED(ddp_reduce_scatterv(comm, in, none, none, out, i32, DDP_SUM, none, none),
                       "counts is null");
        EXPECT_REFUSED(ddp_gatherv(comm, in, 2, out, none, none, i32, rank, none, none),
                       "counts is null");
        EXPECT_REFUSED(ddp_scatterv(comm, in, none, none, out, 2, i32, rank, none, none),
                       "counts is null");
        EXPECT_REFUSED(ddp_alltoallv(comm, in, two, none, out, none, none, i32, none, none),
                       "counts is null");
        EXPECT_REFUSED(ddp_gatherv(comm, in, 2, out, two, none, i32, 2, none, none), "root 2");
        EXPECT_REFUSED(ddp_scatterv(comm, in, two, none, out, 2, i32, -1, none, none), "root -1");
        EXPECT_REFUSED(
            ddp_reduce_scatterv(comm, in, two, none, out, DDP_FLOAT32, DDP_BIT_OR, none, none),
            "float32");
        EXPECT_REFUSED(ddp_allgatherv(comm, none, out, two, none, i32, none, none), "in is null");
        EXPECT_REFUSED(ddp_alltoallv(comm, in, two, none, none, two, none, i32, none, none),
                       "out is null");

        const size_t colliding[] = {1, 0};
        EXPECT_REFUSED(ddp_allgatherv(comm, in, out, two, colliding, i32, none, none), "overlap");
        EXPECT_REFUSED(ddp_gatherv(comm, in, 2, out, two, colliding, i32, rank, none, none),
                       "overlap");
        EXPECT_REFUSED(ddp_alltoallv(comm, in, two, none, out, two, colliding, i32, none, none),
                       "overlap");
        EXPECT_REFUSED(ddp_alltoallv(comm, in, two, none, in, two, none, i32, none, none),
                       "overlap");
        EXPECT_REFUSED(ddp_allgatherv(comm, out + 1, out, two, none, i32, none, none), "overlap");
        EXPECT_REFUSED(ddp_reduce_scatterv(comm, in, two, none, in + 1, i32, DDP_SUM, none, none),
                       "overlap");

        const size_t wrapping[] = {SIZE_MAX, 2};
        const size_t halves[] = {size_t{1} << 60, size_t{1} << 60};
        EXPECT_REFUSED(ddp_allgatherv(comm, in, out, wrapping, none, i32, none, none), "count");
        EXPECT_REFUSED(ddp_allgatherv(comm, in, out, halves, none, i32, none, none), "count");
        EXPECT_REFUSED(ddp_allgatherv(comm, in, out, two, wrapping, i32, none, none), "offset");
        EXPECT_REFUSED(ddp_gatherv(comm, in, SIZE_MAX, out, two, none, i32, 0, none, none),
                       "count");

        // Blocks of `in` may overlap, and an empty block overlaps nothing.
        const size_t zeros[] = {0, 0};
        REQUIRE_OK(ddp_alltoallv(comm, in, two, zeros, out, two, none, i32, none, none));
        EXPECT_TRUE(out[0] == 1 && out[1] == 2 && out[2] == 1 && out[3] == 2);
        const size_t only_second[] = {0, 2};
        EXPECT_EQ(ddp_allgatherv(comm, in, out, only_second, colliding, i32, none, none), DDP_OK);
    });
}

TEST_P(Refusals, OfMessagesHaveNoEffectAlsoOnOneRank) {
    run([](OwnedComm &comm, int rank) {
        int32_t value = 5;
        ddp_message unsized = {};
        auto *work = reinterpret_cast<ddp_work *>(&value);
        if (rank == 0) {
            EXPECT_REFUSED(ddp_send(comm, none, 1, i32, 1, 0, none, &work), "in is null");
            EXPECT_EQ(work, nullptr);
            EXPECT_REFUSED(ddp_send(comm, &value, 1, 99, 1, 0, none, none), "dtype 99");
            EXPECT_REFUSED(ddp_send(comm, &value, SIZE_MAX, i32, 1, 0, none, none), "count");
            EXPECT_REFUSED(ddp_send(comm, &value, 1, i32, 2, 0, none, none), "2");
            EXPECT_REFUSED(ddp_send(comm, &value, 1, i32, DDP_ANY_RANK, 0, none, none), "-1");
            EXPECT_REFUSED(ddp_send(comm, &value, 1, i32, 1, DDP_ANY_TAG, none, none), "tag");
            EXPECT_REFUSED(ddp_recv(comm, none, 1, i32, 1, 0, none, none, none), "out is null");
            EXPECT_REFUSED(ddp_recv(comm, &value, 1, i32, -2, 0, none, none, none), "-2");
            EXPECT_REFUSED(ddp_recv(comm, &value, 1, i32, 2, 0, none, none, none), "2");
            EXPECT_REFUSED(ddp_recv(comm, &value, 1, i32, 1, -2, none, none, none), "tag");
            EXPECT_REFUSED(ddp_recv(comm, &value, 1, i32, 1, 0, &unsized, none, none),
                           "struct_size");
            const ddp_call_options options = timeout_option(-1);
            EXPECT_REFUSED(ddp_send(comm, &value, 1, i32, 1, 0, &options, none), "timeout_seconds");
        }
        expect_usable(comm);

        // A caller's struct may be shorter than the library's.
        ddp_message shorter = {offsetof(ddp_message, count), -5, -5, 77};
        value = 6;
        REQUIRE_OK(rank == 0
                       ? ddp_send(comm, &value, 1, i32, 1, 3, none, none)
                       : ddp_recv(comm, &value, 1, i32, 0, DDP_ANY_TAG, &shorter, none, none));
        EXPECT_EQ(value, 6);
        if (rank == 1) EXPECT_TRUE(shorter.rank == 0 && shorter.tag == 3 && shorter.count == 77);
    });
}

TEST_P(Refusals, OfGroups) {
    run([](OwnedComm &comm, int) {
        EXPECT_REFUSED(ddp_group_create(comm, none), "group is null");
        OwnedComm other = duplicate(comm);
        const Group group(other);
        ddp_work *work = nullptr;
        EXPECT_REFUSED(ddp_barrier(other, group.options(), &work), "work");
        EXPECT_REFUSED(group.submit(), "work");
        EXPECT_REFUSED(ddp_barrier(comm, group.options(), none), "communicator");
        group.submit();
        expect_usable(comm);
        expect_usable(other);

        // Handles may be released in any order.
        REQUIRE_OK(ddp_barrier(other, group.options(), none));
        other.destroy();
        EXPECT_TRUE(fails_with(group.submit(), DDP_ERROR_ABORTED, {"destroy"}));
    });
}

TEST_P(Refusals, OfSplitsAndSubsets) {
    run([](OwnedComm &comm, int rank) {
        ddp_comm *derived = comm;
        EXPECT_REFUSED(ddp_comm_split(comm, -2, 0, &derived), "colour");
        EXPECT_EQ(derived, nullptr);
        EXPECT_REFUSED(ddp_comm_split(comm, 0, 0, none), "derived is null");
        if (rank == 0) {
            const auto derive = [&](const std::vector<int32_t> &ranks, int32_t count) {
                derived = comm;
                const ddp_status status = ddp_comm_subset(comm, ranks.data(), count, &derived);
                EXPECT_EQ(derived, nullptr);
                return status;
            };
            EXPECT_REFUSED(ddp_comm_subset(comm, &rank, 1, none), "derived is null");
            EXPECT_REFUSED(derive({}, 1), "ranks is null");
            EXPECT_REFUSED(derive({0}, 0), "count");
            EXPECT_REFUSED(derive({0}, -1), "count");
            EXPECT_REFUSED(derive({0, 2}, 2), "2");
            EXPECT_REFUSED(derive({0, -1}, 2), "-1");
            EXPECT_REFUSED(derive({0, 0}, 2), "twice");
            EXPECT_REFUSED(derive({1}, 1), "rank");
        }
        EXPECT_EQ(ddp_comm_host(comm, -1), -1);
        EXPECT_EQ(ddp_comm_host(comm, 2), -1);
        expect_usable(subset(comm, {0, 1}));
        expect_usable(comm);
    });
}

} // namespace
