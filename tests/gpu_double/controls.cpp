#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "machine.h"

using namespace cuda_double;

namespace {

void require(bool holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "CUDA double: %s\n", complaint);
    abort();
}

struct Locked {
    Machine &all = machine();
    Lock lock{all.mutex};

    Machine *operator->() { return &all; }

    std::shared_ptr<Stream> stream(int device, void *handle) {
        auto found = all.stream(device, handle);
        require(found != nullptr, "there is no such stream");
        return found;
    }
};

} // namespace

const char *cuda_double_path() {
    static const char anchor = 0;
    Dl_info place;
    require(dladdr(&anchor, &place) != 0, "cannot find its own file");
    return place.dli_fname;
}

void *cuda_double_allocate(int device, size_t bytes) {
    Locked all;
    require(device >= 0 && device < static_cast<int>(all->devices.size()), "no such device");
    return all->allocate(device, bytes ? bytes : 1, false);
}

void cuda_double_free(void *data) { require(Locked()->free(data), "this was not allocated"); }
void *cuda_double_stream_create(int device) { return Locked()->create_stream(device, 0); }

void cuda_double_stream_destroy(void *stream) {
    require(Locked()->destroy_stream(stream), "there is no such stream");
}

void cuda_double_synchronize(int device, void *stream) {
    Locked all;
    all->await(all.lock, end_of(all.stream(device, stream)));
}

bool cuda_double_is_idle(int device, void *stream) {
    Locked all;
    auto found = all.stream(device, stream);
    return found->finished == found->submitted;
}

void *cuda_double_host_view(const void *data, size_t bytes) {
    return Locked()->view(reinterpret_cast<uintptr_t>(data), bytes);
}

int cuda_double_device_of(const void *data) {
    Locked all;
    const auto *found = all->find(reinterpret_cast<uintptr_t>(data));
    return found && !found->second.is_pinned ? found->second.device : -1;
}

int cuda_double_stream_device(void *stream) {
    auto found = Locked()->stream(current_device(), stream);
    return found ? found->device : -1;
}

int cuda_double_current_device() { return current_device(); }
int cuda_double_stream_priority(void *stream) { return Locked().stream(0, stream)->priority; }

cuda_double_census cuda_double_count_live(int device) {
    Locked all;
    auto counts = [&](int owner) { return device < 0 || owner == device; };
    cuda_double_census live{};
    for (const auto &[address, allocation] : all->allocations) {
        if (!counts(allocation.device)) continue;
        (allocation.is_pinned ? live.pinned_allocations : live.allocations)++;
        if (!allocation.is_pinned) live.allocated_bytes += allocation.bytes;
    }
    for (const auto &[handle, stream] : all->streams) live.streams += counts(stream->device);
    for (const auto &[handle, event] : all->events) live.events += counts(event->device);
    for (size_t i = 0; i < all->devices.size(); i++)
        live.retained_contexts += counts(static_cast<int>(i)) && all->devices[i].retains > 0;
    return live;
}

cuda_double_call cuda_double_recorded_call(size_t index) {
    Locked all;
    return index < all->record.size() ? all->record[index] : cuda_double_call{};
}

size_t cuda_double_count_calls(const char *name) {
    Locked all;
    size_t total = 0;
    for (const auto &[each, count] : all->call_counts)
        if (!name || each == name) total += count;
    return total;
}

void cuda_double_clear_record() {
    Locked all;
    all->record.clear();
    all->call_counts.clear();
}

void cuda_double_enqueue(int device, void *stream, void (*run)(void *user), void *user) {
    Locked all;
    all->enqueue(all.stream(device, stream), [=] { run(user); });
}

void cuda_double_hold(int device, void *stream) { Locked().stream(device, stream)->is_held = true; }

void cuda_double_release(int device, void *stream) {
    Locked all;
    auto found = all.stream(device, stream);
    found->is_held = false;
    found->has_news.notify_one();
}

void cuda_double_set_lag(int microseconds) {
    Locked all;
    all->lag_microseconds = microseconds;
}

void cuda_double_set_capturing(int device, void *stream, bool is_capturing) {
    Locked all;
    all.stream(device, stream)->is_capturing = is_capturing;
}

void cuda_double_limit_memory(int device, size_t bytes) {
    Locked all;
    all->devices.at(device).most_bytes = bytes;
}

void cuda_double_fault(int device) { Locked()->fault(device); }
bool cuda_double_has_faulted(int device) { return Locked()->devices.at(device).has_faulted; }

void cuda_double_fail_call(const char *name, size_t nth, int result) {
    Locked all;
    all->failure = {name ? name : "", nth, result};
}

bool cuda_double_is_failure_pending() { return Locked()->failure.countdown > 0; }
