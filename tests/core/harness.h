// What the tests of the public ABI have in common.
#ifndef DDP_TESTS_CORE_HARNESS_H
#define DDP_TESTS_CORE_HARNESS_H

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "ddp_abi.h"
#include "support/processes.h"

// Throws, so that it also ends a rank from within a helper.
#define REQUIRE_OK(call) require_ok((call), #call, __LINE__)

inline void require_ok(ddp_status status, const char *call, int line) {
    if (status == DDP_OK) return;
    throw std::runtime_error("line " + std::to_string(line) + ": " + call + " gave " +
                             ddp_status_name(status) + ": " + ddp_last_error());
}

// EXPECT_TRUE(fails_with(call, status, {parts of the message}))
inline testing::AssertionResult fails_with(ddp_status status, ddp_status expected,
                                           const std::vector<std::string> &parts) {
    const std::string message = ddp_last_error();
    if (status != expected) {
        return testing::AssertionFailure() << "gave " << ddp_status_name(status) << ": " << message;
    }
    for (const std::string &part : parts) {
        if (contains(message, part)) continue;
        return testing::AssertionFailure() << "no \"" << part << "\" in: " << message;
    }
    return testing::AssertionSuccess();
}

template <typename Struct> Struct sized() {
    Struct made{};
    made.struct_size = sizeof made;
    return made;
}

// A communicator that is destroyed at the end of its scope.
class Comm {
  public:
    explicit Comm(const ddp_comm_options *options = nullptr) {
        REQUIRE_OK(ddp_comm_create(options, &comm_));
    }
    ~Comm() { destroy(); }
    Comm(const Comm &) = delete;
    Comm &operator=(const Comm &) = delete;
    operator ddp_comm *() const { return comm_; }
    void destroy() {
        EXPECT_EQ(ddp_comm_destroy(comm_), DDP_OK);
        comm_ = nullptr;
    }

  private:
    ddp_comm *comm_ = nullptr;
};

inline void run_ranks(int size, const std::function<void(Comm &, int rank)> &body,
                      const ProcessOptions &options = {}) {
    run_processes(
        size,
        [&](int rank) {
            Comm comm;
            body(comm, rank);
        },
        options);
}

// Bytes in shared or in private memory.
class Buffer {
  public:
    Buffer(ddp_comm *comm, size_t bytes, bool shared) : private_(shared ? 0 : bytes + 1) {
        if (shared) REQUIRE_OK(ddp_mem_alloc(comm, bytes, nullptr, &shared_));
    }
    ~Buffer() { EXPECT_EQ(ddp_mem_free(shared_), DDP_OK); }
    Buffer(const Buffer &) = delete;
    Buffer &operator=(const Buffer &) = delete;
    template <typename T = unsigned char> T *data() {
        return static_cast<T *>(shared_ ? shared_ : private_.data());
    }

  private:
    void *shared_ = nullptr;
    std::vector<unsigned char> private_;
};

inline ddp_status sum(ddp_comm *comm, float *values, size_t count, ddp_work **work = nullptr) {
    return ddp_allreduce(comm, values, values, count, DDP_FLOAT32, DDP_SUM, nullptr, work);
}

inline ddp_status barrier(ddp_comm *comm) { return ddp_barrier(comm, nullptr, nullptr); }

inline ddp_status wait_and_release(ddp_work *work) {
    const ddp_status status = ddp_work_wait(work, -1);
    ddp_work_release(work);
    return status;
}

// Fails unless every rank passes the same bytes.
inline void expect_same_on_all_ranks(ddp_comm *comm, const void *data, size_t bytes) {
    const size_t own = std::hash<std::string_view>()({static_cast<const char *>(data), bytes});
    std::vector<size_t> all(ddp_comm_size(comm));
    REQUIRE_OK(ddp_allgather(comm, &own, all.data(), sizeof own, DDP_UINT8, nullptr, nullptr));
    EXPECT_EQ(all, std::vector<size_t>(all.size(), own));
}

// A committed set of float32 tensors, named t0, t1, ...
class Set {
  public:
    Set(ddp_comm *comm, const std::vector<size_t> &counts,
        ddp_buckets_options options = with_bucket_bytes(4096))
        : counts_(counts) {
        REQUIRE_OK(ddp_buckets_create(comm, &options, &set_));
        for (size_t i = 0; i < counts.size(); i++) {
            REQUIRE_OK(declare(set_, "t" + std::to_string(i), counts[i], DDP_FLOAT32));
        }
        REQUIRE_OK(ddp_buckets_commit(set_));
    }
    ~Set() { destroy(); }
    Set(const Set &) = delete;
    Set &operator=(const Set &) = delete;
    operator ddp_buckets *() const { return set_; }
    void destroy() {
        EXPECT_EQ(ddp_buckets_destroy(set_), DDP_OK);
        set_ = nullptr;
    }

    static ddp_buckets_options with_bucket_bytes(size_t bytes) {
        auto options = sized<ddp_buckets_options>();
        options.bucket_bytes = bytes;
        return options;
    }
    static ddp_status declare(ddp_buckets *set, const std::string &name, size_t count,
                              ddp_dtype dtype, void *data = nullptr) {
        auto tensor = sized<ddp_tensor>();
        tensor.name = name.c_str();
        tensor.count = count;
        tensor.dtype = dtype;
        tensor.data = data;
        return ddp_buckets_declare(set, &tensor, nullptr);
    }
    static ddp_region region(ddp_buckets *set, int index) {
        auto found = sized<ddp_region>();
        REQUIRE_OK(ddp_buckets_gradient(set, index, &found));
        return found;
    }
    static ddp_step_result result(ddp_buckets *set) {
        auto found = sized<ddp_step_result>();
        REQUIRE_OK(ddp_buckets_result(set, &found));
        return found;
    }

    float *data(int index) const { return static_cast<float *>(region(set_, index).data); }
    void produce(int index, float value) const {
        std::fill_n(data(index), counts_[index], value);
        REQUIRE_OK(ddp_buckets_ready(set_, index));
    }
    bool holds(int index, float value) const {
        const float *first = data(index);
        return std::all_of(first, first + counts_[index], [&](float x) { return x == value; });
    }

  private:
    ddp_buckets *set_ = nullptr;
    std::vector<size_t> counts_;
};

inline ddp_call_options timeout_option(double seconds) {
    auto options = sized<ddp_call_options>();
    options.timeout_seconds = seconds;
    return options;
}

#endif
