// A user's reduction in place of the library's.
#include <atomic>

#include "precision/support.h"

namespace {

// Takes the maximum, so that its results cannot be mistaken for the library's.
struct Maximum {
    OwnedComm comm;
    std::atomic<int> calls{0};
    bool fails = false;

    explicit Maximum(ddp_comm *of) : comm(duplicate(of)) {}

    ddp_buckets_options options() {
        auto made = Set::with_bucket_bytes(64);
        made.reduce = [](void *user, const ddp_region *bucket) -> ddp_status {
            auto *self = static_cast<Maximum *>(user);
            self->calls++;
            if (self->fails) return DDP_ERROR_RESOURCE;
            return ddp_allreduce(self->comm, bucket->data, bucket->data, bucket->count,
                                 bucket->dtype, DDP_MAX, nullptr, nullptr);
        };
        made.reduce_user = this;
        made.reduce_comm = comm;
        return made;
    }
};

class OwnReduction : public LayoutTest {};
INSTANTIATE_LAYOUTS(OwnReduction, "aaa", "aab");

TEST_P(OwnReduction, ItGetsEachRanksTermAndItsResultHasTheStatistics) {
    run([](OwnedComm &comm, int rank) {
        Maximum maximum(comm);
        std::atomic<int> hooks{0};
        auto options = maximum.options();
        options.on_bucket = [](void *user, int32_t) { ++*static_cast<std::atomic<int> *>(user); };
        options.on_bucket_user = &hooks;
        const Set set(comm, {16, 16, 16}, options);
        for (int step = 1; step <= 20; step++) {
            // Weights 0, 2 and 2, and a scale of 4: each term is an eighth of its gradient.
            REQUIRE_OK(ddp_buckets_begin(set, rank ? 2 : 0, rank ? 2 : 0, 4));
            for (int i = 0; i < 3; i++) {
                const int index = (i + rank + step) % 3;
                if (index != 1 || rank != 2) set.produce(index, rank ? 8.0F * rank * step : NAN);
            }
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            EXPECT_TRUE(set.holds(0, 2 * step) && set.holds(1, step) && set.holds(2, 2 * step));
            EXPECT_EQ(statistics_of(set).sum_of_squares, 16 * 9 * step * step);
            EXPECT_EQ(hooks, 3 * step);
        }
    });
}

TEST_P(OwnReduction, ACancelledStepRunsItEquallyOftenEverywhere) {
    run([](OwnedComm &comm, int rank) {
        Maximum maximum(comm);
        const Set set(comm, {16, 16}, maximum.options());
        REQUIRE_OK(ddp_buckets_begin(set, 1, 3, 1));
        set.produce(1, 1);
        if (rank == 1)
            EXPECT_EQ(ddp_buckets_cancel(set, nullptr), DDP_OK);
        else
            EXPECT_EQ(ddp_buckets_finish(set, nullptr), DDP_CANCELLED);
        EXPECT_EQ(maximum.calls, 1);
        REQUIRE_OK(ddp_buckets_begin(set, 1, 3, 1));
        set.produce(0, rank);
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        EXPECT_TRUE(set.holds(0, 2) && set.holds(1, 0));
    });
}

TEST_P(OwnReduction, TwoSetsMayLaunchInOppositeOrders) {
    run([](OwnedComm &comm, int rank) {
        Maximum one(comm), other(comm);
        const Set first(comm, {16}, one.options()), second(comm, {16}, other.options());
        for (int step = 0; step < 20; step++) {
            for (const Set *set : {rank ? &first : &second, rank ? &second : &first}) {
                REQUIRE_OK(ddp_buckets_begin(*set, 1, 3, 1));
                set->produce(0, rank + step);
            }
            Pending pending;
            for (const Set *set : {&first, &second})
                REQUIRE_OK(ddp_buckets_finish(*set, pending.add()));
            pending.expect_all();
            EXPECT_TRUE(first.holds(0, 2 + step) && second.holds(0, 2 + step));
        }
    });
}

TEST_P(OwnReduction, ItsFailureOnOneRankLeavesNoOtherWaitingInIt) {
    const Latch all_have_failed(size());
    run([&](OwnedComm &comm, int rank) {
        Maximum maximum(comm);
        maximum.fails = rank == 1;
        const Set set(comm, {16, 16}, maximum.options());
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        EXPECT_NE(ddp_buckets_finish(set, nullptr), DDP_OK);
        for (const char *part : {"rank 1", "user's reduction of bucket 0", "DDP_ERROR_RESOURCE"})
            EXPECT_PRED2(contains, ddp_last_error(), part);
        all_have_failed.count_down();
        all_have_failed.wait();
    });
}

TEST_P(OwnReduction, HandlesMayBeDestroyedInAnyOrderInMidStep) {
    run([](OwnedComm &comm, int rank) {
        Maximum maximum(comm);
        OwnedComm own = duplicate(comm);
        auto options = maximum.options();
        ddp_buckets *refused = nullptr;
        EXPECT_TRUE(fails_with(ddp_buckets_create(maximum.comm, &options, &refused),
                               DDP_ERROR_ARGUMENT, {"reduce_comm"}));
        Set set(own, {16, 16}, options);
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        REQUIRE_OK(barrier(comm));
        ddp_work *work = nullptr;
        const ddp_status status = ddp_buckets_finish(set, &work);
        if (rank == 0) own.destroy();
        if (rank == 1) set.destroy();
        if (status == DDP_OK) EXPECT_NE(wait_and_release(work), DDP_PENDING);
        set.destroy();
        expect_usable(comm);
    });
}

} // namespace
