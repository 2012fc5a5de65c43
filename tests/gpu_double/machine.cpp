#include "machine.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <thread>

namespace cuda_double {
namespace {

constexpr size_t alignment = 256;
constexpr int garbage = 0xA5;

// With a gap behind it, so that no allocation ends where another begins.
size_t reserved_bytes(size_t bytes) { return bytes + getpagesize(); }

} // namespace

Machine::Machine() {
    const char *given = getenv("CUDA_DOUBLE_DEVICES");
    std::istringstream names(given ? given : "gpu0,gpu1");
    for (std::string name; std::getline(names, name, ',') && name != "none";) {
        Device &device = devices.emplace_back();
        device.name = name;
        device.default_stream->device = static_cast<int>(devices.size()) - 1;
    }
}

// Never destroyed, since the streams' threads outlive main.
Machine &machine() {
    static Machine &only = *new Machine;
    return only;
}

std::vector<int> &context_stack() {
    // Nor is this: libddp makes calls from exit handlers, after the thread's destructors.
    static std::mutex mutex;
    static auto &all = *new std::deque<std::vector<int>>;
    thread_local std::vector<int> *own = nullptr;
    if (!own) {
        Lock lock(mutex);
        own = &all.emplace_back();
    }
    return *own;
}

void *Machine::allocate(int device, size_t bytes, bool is_pinned) {
    void *view = nullptr;
    if (posix_memalign(&view, alignment, bytes) != 0) return nullptr;
    void *address = is_pinned ? view
                              : mmap(nullptr, reserved_bytes(bytes), PROT_NONE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED) {
        ::free(view);
        return nullptr;
    }
    memset(view, garbage, bytes);
    allocations[reinterpret_cast<uintptr_t>(address)] = {device, bytes, static_cast<char *>(view),
                                                         is_pinned};
    if (!is_pinned) devices[device].allocated_bytes += bytes;
    return address;
}

bool Machine::free(const void *data) {
    auto found = allocations.find(reinterpret_cast<uintptr_t>(data));
    if (found == allocations.end()) return false;
    const Allocation &allocation = found->second;
    if (!allocation.is_pinned) {
        munmap(const_cast<void *>(data), reserved_bytes(allocation.bytes));
        devices[allocation.device].allocated_bytes -= allocation.bytes;
    }
    ::free(allocation.view);
    allocations.erase(found);
    return true;
}

const std::pair<const uintptr_t, Allocation> *Machine::find(uintptr_t address) const {
    auto found = allocations.upper_bound(address);
    if (found == allocations.begin()) return nullptr;
    --found;
    return address - found->first < found->second.bytes ? &*found : nullptr;
}

char *Machine::view(uintptr_t address, size_t bytes) const {
    const auto *found = find(address);
    if (!found) return nullptr;
    size_t offset = address - found->first;
    return bytes <= found->second.bytes - offset ? found->second.view + offset : nullptr;
}

char *reach(int device, const void *data, size_t bytes) {
    Machine &all = machine();
    Lock lock(all.mutex);
    auto address = reinterpret_cast<uintptr_t>(data);
    const auto *found = all.find(address);
    char *view = all.view(address, bytes);
    if (view && (found->second.is_pinned || found->second.device == device)) return view;
    fprintf(stderr, "CUDA double: device %d faults on %zu bytes at %p\n", device, bytes, data);
    all.fault(device);
    return nullptr;
}

void *Machine::create_stream(int device, int priority) {
    auto created = std::make_shared<Stream>();
    created->device = device;
    created->priority = priority;
    streams[created.get()] = created;
    return created.get();
}

bool Machine::destroy_stream(void *handle) {
    auto found = streams.find(handle);
    if (found == streams.end()) return false;
    found->second->is_destroyed = true;
    found->second->has_news.notify_one();
    streams.erase(found);
    return true;
}

std::shared_ptr<Stream> Machine::stream(int device, void *handle) const {
    if (reinterpret_cast<uintptr_t>(handle) <= DRIVER_STREAM_PER_THREAD)
        return device < 0 ? nullptr : devices.at(device).default_stream;
    auto found = streams.find(handle);
    return found == streams.end() ? nullptr : found->second;
}

void Machine::run(const std::shared_ptr<Stream> &stream) {
    Lock lock(mutex);
    while (true) {
        stream->has_news.wait(
            lock, [&] { return stream->queue.empty() ? stream->is_destroyed : !stream->is_held; });
        if (stream->queue.empty()) break;
        Work work = std::move(stream->queue.front());
        stream->queue.pop_front();
        bool is_dropped = devices[stream->device].has_faulted;
        int lag = lag_microseconds;
        lock.unlock();
        if (lag > 0) usleep(lag);
        if (!is_dropped) work();
        work = nullptr;
        lock.lock();
        stream->finished++;
        has_progressed.notify_all();
    }
    running_streams.erase(stream);
}

void Machine::enqueue(const std::shared_ptr<Stream> &stream, Work work) {
    stream->queue.push_back(std::move(work));
    stream->submitted++;
    stream->has_news.notify_one();
    if (stream->is_running) return;
    stream->is_running = true;
    running_streams.insert(stream);
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([this, stream] { run(stream); }).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void Machine::await(Lock &lock, const Event &event) {
    has_progressed.wait(lock, [&] {
        return !event.stream || event.stream->finished >= event.place ||
               devices[event.device].has_faulted;
    });
}

void Machine::await_device(Lock &lock, int device) {
    std::vector<Event> ends;
    for (const auto &each : running_streams)
        if (each->device == device) ends.push_back(end_of(each));
    for (const Event &end : ends) await(lock, end);
}

void Machine::fault(int device) {
    devices.at(device).has_faulted = true;
    has_progressed.notify_all();
}

} // namespace cuda_double
