// The state of the test double: devices, their memory and their streams.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "cuda_double.h"
#include "kernels/cuda/driver_api.h"

namespace cuda_double {

using Lock = std::unique_lock<std::mutex>;
using Work = std::function<void()>;

struct Stream {
    int device = 0, priority = 0;
    std::deque<Work> queue;
    std::condition_variable has_news;
    uint64_t submitted = 0, finished = 0;
    bool is_running = false, is_held = false, is_capturing = false, is_destroyed = false;
};

// A place in a stream, or none.
struct Event {
    int device = 0;
    std::shared_ptr<Stream> stream;
    uint64_t place = 0;
};

struct Allocation {
    int device;
    size_t bytes;
    char *view;
    bool is_pinned;
};

// Its address is its context.
struct Device {
    std::string name;
    int retains = 0;
    bool has_faulted = false;
    size_t allocated_bytes = 0, most_bytes = size_t{16} << 30;
    std::shared_ptr<Stream> default_stream = std::make_shared<Stream>();
};

// Every member needs the lock.
struct Machine {
    std::mutex mutex;
    std::condition_variable has_progressed;
    std::vector<Device> devices;
    std::map<uintptr_t, Allocation> allocations;
    std::map<void *, std::shared_ptr<Stream>> streams;
    std::map<void *, std::unique_ptr<Event>> events;
    std::set<std::shared_ptr<Stream>> running_streams;
    int lag_microseconds = 0;

    std::vector<cuda_double_call> record;
    std::map<std::string, size_t, std::less<>> call_counts;
    struct {
        std::string name;
        size_t countdown = 0;
        cuda_result result = DRIVER_OK;
    } failure;

    Machine();

    void *allocate(int device, size_t bytes, bool is_pinned);
    bool free(const void *data);
    const std::pair<const uintptr_t, Allocation> *find(uintptr_t address) const;
    char *view(uintptr_t address, size_t bytes) const;

    void *create_stream(int device, int priority);
    bool destroy_stream(void *handle);
    std::shared_ptr<Stream> stream(int device, void *handle) const;
    void enqueue(const std::shared_ptr<Stream> &stream, Work work);
    void await(Lock &lock, const Event &event);
    void await_device(Lock &lock, int device);
    void fault(int device);

  private:
    void run(const std::shared_ptr<Stream> &stream);
};

Machine &machine();

// The indices of the devices whose contexts this thread has pushed.
std::vector<int> &context_stack();
inline int current_device() { return context_stack().empty() ? -1 : context_stack().back(); }

inline Event end_of(const std::shared_ptr<Stream> &stream) {
    return {stream->device, stream, stream->submitted};
}

// For work in a stream, which holds no lock: the host's view of memory that `device` may touch. If
// there is none, the device faults and this gives null.
char *reach(int device, const void *data, size_t bytes);

} // namespace cuda_double
