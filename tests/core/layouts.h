// Runs a test body on simulated hosts, between which traffic goes over loopback.
//
// A layout has a letter for each rank, which names its host: "aaa" is one host, "abc" is three, and
// "abab" is two whose ranks alternate. "_latency" or "_bandwidth" may follow, to force an
// algorithm, or "_relays" for the second through relays.
#ifndef DDP_TESTS_CORE_LAYOUTS_H
#define DDP_TESTS_CORE_LAYOUTS_H

#include "core/harness.h"

// A communicator of any origin that is destroyed at the end of its scope. May be null.
class OwnedComm {
  public:
    explicit OwnedComm(ddp_comm *comm) : comm_(comm) {}
    OwnedComm(OwnedComm &&other) noexcept : comm_(other.comm_) { other.comm_ = nullptr; }
    ~OwnedComm() { destroy(); }
    operator ddp_comm *() const { return comm_; }
    void destroy();

  private:
    ddp_comm *comm_;
};

OwnedComm create();
OwnedComm split(ddp_comm *comm, int colour, int key);
OwnedComm duplicate(ddp_comm *comm);
OwnedComm subset(ddp_comm *comm, const std::vector<int32_t> &ranks);

// Before ddp_comm_create: every `host_ranks` consecutive ranks become a host.
void simulate_hosts(int host_ranks);

int ranks_in(const std::string &layout);

// The body gets the communicator that was created, if LIBDDP_HOST_RANKS alone gives the layout, and
// otherwise one that is split from a larger job.
void run_layout(const std::string &layout, const std::function<void(OwnedComm &, int rank)> &body,
                const ProcessOptions &options = {});

// A test suite whose parameter is a layout: INSTANTIATE_LAYOUTS(Suite, "aa", "ab").
class LayoutTest : public testing::TestWithParam<const char *> {
  protected:
    static int size() { return ranks_in(GetParam()); }
    static void run(const std::function<void(OwnedComm &, int rank)> &body,
                    const ProcessOptions &options = {}) {
        run_layout(GetParam(), body, options);
    }
};

std::string name_of_layout(const testing::TestParamInfo<const char *> &layout);

#define INSTANTIATE_LAYOUTS(suite, ...)                                                            \
    INSTANTIATE_TEST_SUITE_P(                                                                      \
        Layouts, suite, testing::ValuesIn(std::vector<const char *>{__VA_ARGS__}), name_of_layout)

// A group that is destroyed at the end of its scope.
class Group {
  public:
    explicit Group(ddp_comm *comm) { REQUIRE_OK(ddp_group_create(comm, &options_.group)); }
    ~Group() { ddp_group_destroy(options_.group); }
    Group(const Group &) = delete;
    Group &operator=(const Group &) = delete;
    operator ddp_group *() const { return options_.group; }
    const ddp_call_options *options() const { return &options_; }
    ddp_status submit(ddp_work **work = nullptr) const {
        return ddp_group_submit(options_.group, work);
    }

  private:
    ddp_call_options options_ = sized<ddp_call_options>();
};

// Work handles that are awaited together.
class Pending {
  public:
    ddp_work **add() { return &works_.emplace_back(); }
    void expect_all(ddp_status expected = DDP_OK, const std::vector<std::string> &parts = {});

  private:
    std::vector<ddp_work *> works_;
};

using Bytes = std::vector<unsigned char>;

// Bytes that differ for each seed and at each offset.
Bytes pattern(uint64_t seed, size_t bytes);

ddp_status send_bytes(ddp_comm *comm, const Bytes &in, int to, int tag, ddp_work **work = nullptr);
ddp_status recv_bytes(ddp_comm *comm, Bytes &out, int from, int tag, ddp_work **work = nullptr);

ddp_failure failure_report(ddp_comm *comm);
ddp_counters counters_of(ddp_comm *comm);
ddp_call_options label_option(const char *label);

// Runs the library's exit handler, and then neither UCX's destructors nor a check for leaks.
[[noreturn]] void exit_without_destroying();

// Such as "rank 2", as messages have it.
std::string rank_name(int rank);

// Collective. Fails unless a small allreduce gives the right sum.
void expect_usable(ddp_comm *comm);

// Collective. Every rank's value, in rank order.
std::vector<int64_t> gather_values(ddp_comm *comm, int64_t own);

#endif
