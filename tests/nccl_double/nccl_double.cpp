// The double's entry points, and the rules that it holds its caller to.
#include "nccl_double.h"

#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "cuda_double.h"
#include "transfers.h"

using namespace nccl_double;

struct nccl_handle_target {
    Team team;
    int device = 0;
    bool is_connected = false;
    std::map<std::string, int> uses;
    std::thread job;
    std::atomic<bool> is_busy = false;
    std::atomic<int> kernels = 0; // that are enqueued and not through
    std::set<void *> registered;
};

namespace {

struct Process {
    std::mutex mutex;
    nccl_double_census census{};
    std::string words;
    void (*before_init)() = nullptr;
    std::map<int, int> launched, finished; // by device
};

Process &process() {
    static auto *const made = new Process;
    return *made;
}

template <typename Function> auto locked(Function run) {
    const std::lock_guard<std::mutex> held(process().mutex);
    return run(process());
}

void require(bool holds, const char *rule) {
    if (holds) return;
    std::fprintf(stderr, "the double of NCCL: %s\n", rule);
    std::abort();
}

struct Group {
    int depth = 0;
    nccl_handle comm = nullptr;
    void *stream = nullptr;
    std::vector<Operation> operations;
};

Group &group() {
    thread_local Group own;
    return own;
}

void require_ready(nccl_handle comm) {
    require(!comm->job.joinable(), "a call came before the last was polled to success");
}

nccl_result start_job(nccl_handle comm, const std::function<void()> &run) {
    require_ready(comm);
    comm->is_busy = true;
    comm->job = std::thread([=] {
        nap();
        run();
        comm->is_busy = false;
    });
    return NCCL_IN_PROGRESS;
}

nccl_result add(nccl_handle comm, void *stream, Operation operation) {
    require(group().depth > 0, "only groups are known");
    require(cuda_double_current_device() == comm->device, "another device is current");
    std::string series = "all";
    if (operation.kind >= SEND) {
        const bool sends = operation.kind == SEND;
        series = std::to_string(sends ? comm->team.rank : operation.peer) + "to" +
                 std::to_string(sends ? operation.peer : comm->team.rank);
    }
    const int number = comm->uses[series + (operation.kind == SEND ? " out" : "")]++;
    operation.name = series + "." + std::to_string(number);
    group().comm = comm;
    group().stream = stream;
    group().operations.push_back(operation);
    return NCCL_OK;
}

struct Kernel {
    nccl_handle comm;
    std::vector<Operation> operations;
    int ticket;
};

void run_kernel(void *user) {
    const std::unique_ptr<Kernel> kernel(static_cast<Kernel *>(user));
    const int device = kernel->comm->device;
    while (locked([&](Process &self) { return self.finished[device]; }) != kernel->ticket) nap();
    kernel->comm->team.run(kernel->operations);
    locked([&](Process &self) { self.finished[device]++; });
    kernel->comm->kernels--;
}

void launch(const Group &whole) {
    nccl_handle comm = whole.comm;
    if (whole.operations[0].kind < SEND && !comm->is_connected) {
        comm->is_connected = comm->team.meet("connected");
        if (!comm->is_connected) return;
    }
    comm->kernels++;
    const int ticket = locked([&](Process &self) {
        self.census.launches++;
        self.census.last_stream = whole.stream;
        return self.launched[comm->device]++;
    });
    cuda_double_enqueue(comm->device, whole.stream, run_kernel,
                        new Kernel{comm, whole.operations, ticket});
}

void end(nccl_handle comm) {
    if (comm->job.joinable()) comm->job.join();
    while (comm->kernels > 0 && !cuda_double_has_faulted(comm->device)) nap();
    locked([&](Process &self) {
        self.census.communicators--;
        self.census.registrations -= static_cast<int>(comm->registered.size());
    });
    if (comm->kernels == 0) delete comm;
}

} // namespace

#pragma GCC visibility push(default)
extern "C" {

nccl_double_census nccl_double_count(void) {
    return locked([](Process &self) { return self.census; });
}

void nccl_double_break(int result, const char *words) {
    locked([&](Process &self) { self.words = words; });
    breakage = result;
}

void nccl_double_before_init(void (*run)(void)) { process().before_init = run; }

nccl_result ncclGetVersion(int *version) {
    const char *claimed = std::getenv("NCCL_DOUBLE_VERSION");
    *version = claimed ? std::stoi(claimed) : 22809;
    return NCCL_OK;
}

const char *ncclGetErrorString(nccl_result) { return "an error of the double"; }

const char *ncclGetLastError(nccl_handle) {
    return locked([](Process &self) { return self.words.c_str(); });
}

nccl_result ncclGetUniqueId(nccl_id *id) {
    const char *folder = std::getenv("NCCL_DOUBLE_FOLDER");
    std::snprintf(id->bytes, sizeof id->bytes, "%s/nccl-double-XXXXXX", folder ? folder : "/tmp");
    require(mkdtemp(id->bytes) != nullptr, "cannot make a folder");
    return NCCL_OK;
}

nccl_result ncclCommInitRankConfig(nccl_handle *made, int size, nccl_id id, int rank,
                                   nccl_config *config) {
    require(config->magic == NCCL_SETTINGS_MAGIC && config->blocking == 0, "a bad config");
    nccl_handle comm = *made = new nccl_handle_target;
    comm->team.folder = id.bytes;
    comm->team.rank = rank;
    comm->team.size = size;
    comm->device = cuda_double_current_device();
    require(comm->device >= 0, "no device is current");
    locked([](Process &self) { self.census.communicators++; });
    return start_job(comm, [=] {
        if (process().before_init) process().before_init();
        comm->team.meet("joined");
    });
}

nccl_result ncclCommGetAsyncError(nccl_handle comm, nccl_result *state) {
    *state = breakage;
    if (*state == NCCL_OK && comm->is_busy) *state = NCCL_IN_PROGRESS;
    if (*state == NCCL_OK && comm->job.joinable()) comm->job.join();
    return NCCL_OK;
}

nccl_result ncclCommFinalize(nccl_handle comm) {
    return start_job(comm, [=] { require(comm->kernels == 0, "finalised with a kernel pending"); });
}

nccl_result ncclCommDestroy(nccl_handle comm) {
    require_ready(comm);
    end(comm);
    locked([](Process &self) { self.census.destroys++; });
    return NCCL_OK;
}

nccl_result ncclCommAbort(nccl_handle comm) {
    locked([](Process &self) { self.census.aborts++; });
    comm->team.is_aborted = true;
    end(comm);
    return NCCL_OK;
}

nccl_result ncclGroupStart(void) {
    group().depth++;
    return NCCL_OK;
}

nccl_result ncclGroupEnd(void) {
    if (--group().depth > 0) return NCCL_OK;
    const Group whole = group();
    group() = {};
    return whole.comm ? start_job(whole.comm, [=] { launch(whole); }) : NCCL_OK;
}

nccl_result ncclAllReduce(const void *in, void *out, size_t count, nccl_dtype dtype, nccl_op op,
                          nccl_handle comm, nccl_stream stream) {
    return add(comm, stream, {ALLREDUCE, in, out, count, dtype, op, 0, ""});
}

nccl_result ncclReduce(const void *in, void *out, size_t count, nccl_dtype dtype, nccl_op op,
                       int root, nccl_handle comm, nccl_stream stream) {
    return add(comm, stream, {REDUCE, in, out, count, dtype, op, root, ""});
}

nccl_result ncclReduceScatter(const void *in, void *out, size_t count, nccl_dtype dtype, nccl_op op,
                              nccl_handle comm, nccl_stream stream) {
    return add(comm, stream, {REDUCE_SCATTER, in, out, count, dtype, op, 0, ""});
}

nccl_result ncclBroadcast(const void *in, void *out, size_t count, nccl_dtype dtype, int root,
                          nccl_handle comm, nccl_stream stream) {
    return add(comm, stream, {BROADCAST, in, out, count, dtype, 0, root, ""});
}

nccl_result ncclAllGather(const void *in, void *out, size_t count, nccl_dtype dtype,
                          nccl_handle comm, nccl_stream stream) {
    return add(comm, stream, {ALLGATHER, in, out, count, dtype, 0, 0, ""});
}

nccl_result ncclSend(const void *in, size_t count, nccl_dtype dtype, int peer, nccl_handle comm,
                     nccl_stream stream) {
    return add(comm, stream, {SEND, in, nullptr, count, dtype, 0, peer, ""});
}

nccl_result ncclRecv(void *out, size_t count, nccl_dtype dtype, int peer, nccl_handle comm,
                     nccl_stream stream) {
    return add(comm, stream, {RECEIVE, nullptr, out, count, dtype, 0, peer, ""});
}

// Larger blocks are left to the driver, which may be short of memory.
nccl_result ncclMemAlloc(void **data, size_t bytes) {
    if (bytes > size_t{16} << 20) return 1;
    *data = cuda_double_allocate(cuda_double_current_device(), bytes);
    locked([](Process &self) { self.census.allocations++; });
    return NCCL_OK;
}

nccl_result ncclMemFree(void *data) {
    cuda_double_free(data);
    locked([](Process &self) { self.census.allocations--; });
    return NCCL_OK;
}

nccl_result ncclCommRegister(nccl_handle comm, void *data, size_t, void **registration) {
    require_ready(comm);
    comm->registered.insert(*registration = data);
    locked([](Process &self) { self.census.registrations++; });
    return NCCL_OK;
}

nccl_result ncclCommDeregister(nccl_handle comm, void *registration) {
    require_ready(comm);
    require(comm->registered.erase(registration) == 1, "an unknown registration");
    locked([](Process &self) { self.census.registrations--; });
    return NCCL_OK;
}
}
#pragma GCC visibility pop
