// The functions of the CUDA driver that libddp loads.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "host_kernels.h"
#include "machine.h"

namespace cuda_double {
namespace {

constexpr size_t most_recorded = 1000000;
constexpr int highest_priority = -5;
constexpr cuda_result capture_unsupported = 900;

enum class Needs { nothing, context, healthy_context, context_to_release, nothing_to_release };

// Records a call and holds the lock. `refusal` is what it must return in place of doing its job.
struct Call {
    Machine &all = machine();
    Lock lock{all.mutex};
    int device = current_device();
    cuda_result refusal = DRIVER_OK;

    Call(const char *name, Needs needs, void *handle = nullptr) {
        if (all.record.size() < most_recorded) all.record.push_back({name, device, handle});
        all.call_counts[name]++;
        bool releases = needs == Needs::context_to_release || needs == Needs::nothing_to_release;
        auto &failure = all.failure;
        bool counts =
            !releases && failure.countdown > 0 && (failure.name.empty() || failure.name == name);
        if (counts) failure.countdown--;
        if (counts && failure.countdown == 0) {
            refusal = failure.result;
        } else if (needs != Needs::nothing && needs != Needs::nothing_to_release && device < 0) {
            fprintf(stderr, "CUDA double: %s was called with no current context\n", name);
            refusal = DRIVER_INVALID_CONTEXT;
        } else if (needs == Needs::healthy_context) {
            refusal = health();
        }
    }

    cuda_result health() const {
        return all.devices[device].has_faulted ? DRIVER_ILLEGAL_ADDRESS : DRIVER_OK;
    }

    bool has(cuda_device index) const {
        return index >= 0 && index < static_cast<int>(all.devices.size());
    }

    cuda_context *context_of(int index) const {
        return index < 0 ? nullptr : reinterpret_cast<cuda_context *>(&all.devices[index]);
    }

    Event *event(cuda_event *handle) const {
        auto found = all.events.find(handle);
        return found == all.events.end() ? nullptr : found->second.get();
    }
};

// A call that gives work to one of the current device's streams, or waits for it.
struct StreamCall : Call {
    std::shared_ptr<Stream> stream;

    StreamCall(const char *name, void *handle) : Call(name, Needs::healthy_context, handle) {
        if (refusal) return;
        stream = all.stream(device, handle);
        if (!stream || stream->device != device) {
            refusal = DRIVER_INVALID_HANDLE;
        } else if (stream->is_capturing) {
            refusal = capture_unsupported;
        }
    }

    cuda_result enqueue(Work work) {
        if (!refusal) all.enqueue(stream, std::move(work));
        return refusal;
    }

    cuda_result synchronize() {
        if (refusal) return refusal;
        all.await(lock, end_of(stream));
        return health();
    }
};

void *pointer(cuda_address address) { return reinterpret_cast<void *>(address); }

int claimed_version() {
    const char *given = getenv("CUDA_DOUBLE_VERSION");
    return given ? static_cast<int>(strtol(given, nullptr, 10)) : 13000;
}

// ---- Devices and contexts

cuda_result cuInit(unsigned) {
    Call call(__func__, Needs::nothing);
    if (call.refusal) return call.refusal;
    return call.all.devices.empty() ? DRIVER_NO_DEVICE : DRIVER_OK;
}

cuda_result cuGetErrorName(cuda_result result, const char **name) {
    static const std::pair<cuda_result, const char *> names[] = {
        {DRIVER_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE"},
        {DRIVER_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"},
        {DRIVER_NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED"},
        {DRIVER_INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT"},
        {DRIVER_NO_BINARY_FOR_GPU, "CUDA_ERROR_NO_BINARY_FOR_GPU"},
        {DRIVER_INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE"},
        {DRIVER_ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS"},
        {DRIVER_NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED"},
        {capture_unsupported, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"},
    };
    *name = nullptr;
    for (const auto &[each, text] : names)
        if (each == result) *name = text;
    return *name ? DRIVER_OK : DRIVER_INVALID_VALUE;
}

cuda_result cuGetErrorString(cuda_result, const char **text) {
    *text = "from the test double";
    return DRIVER_OK;
}

cuda_result cuDeviceGetCount(int *count) {
    Call call(__func__, Needs::nothing);
    if (!call.refusal) *count = static_cast<int>(call.all.devices.size());
    return call.refusal;
}

cuda_result cuDeviceGet(cuda_device *device, int index) {
    Call call(__func__, Needs::nothing);
    if (!call.has(index)) return DRIVER_INVALID_DEVICE;
    if (!call.refusal) *device = index;
    return call.refusal;
}

cuda_result cuDeviceGetUuid(cuda_uuid *uuid, cuda_device device) {
    Call call(__func__, Needs::nothing);
    if (!call.has(device)) return DRIVER_INVALID_DEVICE;
    *uuid = {};
    call.all.devices[device].name.copy(reinterpret_cast<char *>(uuid->bytes), sizeof uuid->bytes);
    return call.refusal;
}

cuda_result cuDeviceGetAttribute(int *value, int attribute, cuda_device device) {
    Call call(__func__, Needs::nothing);
    if (!call.has(device)) return DRIVER_INVALID_DEVICE;
    if (attribute != DRIVER_DEVICE_MAJOR && attribute != DRIVER_DEVICE_MINOR)
        return DRIVER_INVALID_VALUE;
    *value = attribute == DRIVER_DEVICE_MAJOR ? 9 : 0;
    return call.refusal;
}

cuda_result cuDevicePrimaryCtxRetain(cuda_context **context, cuda_device device) {
    Call call(__func__, Needs::nothing);
    if (call.refusal) return call.refusal;
    if (!call.has(device)) return DRIVER_INVALID_DEVICE;
    call.all.devices[device].retains++;
    *context = call.context_of(device);
    return DRIVER_OK;
}

cuda_result cuDevicePrimaryCtxRelease(cuda_device device) {
    Call call(__func__, Needs::nothing_to_release);
    if (!call.has(device) || call.all.devices[device].retains == 0) return DRIVER_INVALID_CONTEXT;
    call.all.devices[device].retains--;
    return DRIVER_OK;
}

cuda_result cuCtxGetCurrent(cuda_context **context) {
    Call call(__func__, Needs::nothing_to_release);
    *context = call.context_of(call.device);
    return DRIVER_OK;
}

cuda_result cuCtxPushCurrent(cuda_context *context) {
    Call call(__func__, Needs::nothing_to_release);
    for (int index = 0; call.has(index); index++) {
        if (call.context_of(index) != context || call.all.devices[index].retains == 0) continue;
        context_stack().push_back(index);
        return DRIVER_OK;
    }
    return DRIVER_INVALID_CONTEXT;
}

cuda_result cuCtxPopCurrent(cuda_context **context) {
    Call call(__func__, Needs::context_to_release);
    if (call.refusal) return call.refusal;
    *context = call.context_of(call.device);
    context_stack().pop_back();
    return DRIVER_OK;
}

cuda_result cuCtxSynchronize() {
    Call call(__func__, Needs::healthy_context);
    if (call.refusal) return call.refusal;
    call.all.await_device(call.lock, call.device);
    return call.health();
}

cuda_result cuCtxGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    *highest = highest_priority;
    return Call(__func__, Needs::context).refusal;
}

cuda_result cuThreadExchangeStreamCaptureMode(int *mode) {
    thread_local int own = 0;
    std::swap(own, *mode);
    return Call(__func__, Needs::nothing_to_release).refusal;
}

// ---- Memory

cuda_result cuPointerGetAttributes(unsigned count, int *attributes, void **values,
                                   cuda_address address) {
    Call call(__func__, Needs::nothing);
    if (call.refusal) return call.refusal;
    const auto *found = call.all.find(address);
    for (unsigned i = 0; i < count; i++) {
        auto give = [&](auto value) { memcpy(values[i], &value, sizeof value); };
        switch (attributes[i]) {
        case DRIVER_POINTER_MEMORY_TYPE:
            if (found) {
                give(int{found->second.is_pinned ? DRIVER_MEMORY_HOST : DRIVER_MEMORY_DEVICE});
            } else {
                give(0);
            }
            break;
        case DRIVER_POINTER_IS_MANAGED:
            give(0);
            break;
        case DRIVER_POINTER_DEVICE:
            give(found ? found->second.device : -2);
            break;
        case DRIVER_POINTER_RANGE_START:
            if (found) give(cuda_address{found->first});
            break;
        case DRIVER_POINTER_RANGE_BYTES:
            if (found) give(found->second.bytes);
            break;
        default:
            return DRIVER_INVALID_VALUE;
        }
    }
    return DRIVER_OK;
}

size_t free_bytes_of(const Device &device) {
    return device.most_bytes - std::min(device.most_bytes, device.allocated_bytes);
}

cuda_result cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    Call call(__func__, Needs::healthy_context);
    if (call.refusal) return call.refusal;
    *free_bytes = free_bytes_of(call.all.devices[call.device]);
    *total_bytes = call.all.devices[call.device].most_bytes;
    return DRIVER_OK;
}

cuda_result cuMemAlloc(cuda_address *address, size_t bytes) {
    Call call(__func__, Needs::healthy_context);
    if (call.refusal) return call.refusal;
    if (bytes == 0) return DRIVER_INVALID_VALUE;
    if (bytes > free_bytes_of(call.all.devices[call.device])) return DRIVER_OUT_OF_MEMORY;
    *address = reinterpret_cast<uintptr_t>(call.all.allocate(call.device, bytes, false));
    return *address ? DRIVER_OK : DRIVER_OUT_OF_MEMORY;
}

cuda_result cuMemHostAlloc(void **data, size_t bytes, unsigned) {
    Call call(__func__, Needs::healthy_context);
    if (call.refusal) return call.refusal;
    *data = call.all.allocate(call.device, bytes, true);
    return *data ? DRIVER_OK : DRIVER_OUT_OF_MEMORY;
}

cuda_result free_memory(const char *name, void *data, bool is_pinned) {
    Call call(name, Needs::context_to_release);
    if (call.refusal) return call.refusal;
    call.all.await_device(call.lock, call.device);
    const auto *found = call.all.find(reinterpret_cast<uintptr_t>(data));
    if (!found || found->second.is_pinned != is_pinned) return DRIVER_INVALID_VALUE;
    return call.all.free(data) ? DRIVER_OK : DRIVER_INVALID_VALUE;
}

cuda_result cuMemFree(cuda_address address) {
    return free_memory(__func__, pointer(address), false);
}

cuda_result cuMemFreeHost(void *data) { return free_memory(__func__, data, true); }

// As the driver does, it reads pageable memory at once, and waits when it has to write some.
cuda_result cuMemcpyAsync(cuda_address to, cuda_address from, size_t bytes, cuda_stream *stream) {
    StreamCall call(__func__, stream);
    if (call.refusal) return call.refusal;
    bool reads_pageable = !call.all.find(from);
    bool writes_pageable = !call.all.find(to);
    if ((!reads_pageable && !call.all.view(from, bytes)) ||
        (!writes_pageable && !call.all.view(to, bytes)))
        return DRIVER_INVALID_VALUE;
    std::string staged(static_cast<char *>(pointer(from)), reads_pageable ? bytes : 0);
    call.enqueue([=, device = call.device, staged = std::move(staged)] {
        const void *source = reads_pageable ? staged.data() : reach(device, pointer(from), bytes);
        void *target = writes_pageable ? pointer(to) : reach(device, pointer(to), bytes);
        if (source && target) memmove(target, source, bytes);
    });
    return writes_pageable ? call.synchronize() : DRIVER_OK;
}

cuda_result cuMemsetD8Async(cuda_address to, unsigned char value, size_t count,
                            cuda_stream *stream) {
    StreamCall call(__func__, stream);
    if (!call.refusal && !call.all.view(to, count)) return DRIVER_INVALID_VALUE;
    return call.enqueue([=, device = call.device] {
        if (char *target = reach(device, pointer(to), count)) memset(target, value, count);
    });
}

cuda_result store_words(const char *name, cuda_address to, uint32_t value, size_t count,
                        cuda_stream *stream) {
    StreamCall call(name, stream);
    size_t bytes = count * sizeof value;
    if (!call.refusal && (to % sizeof value != 0 || !call.all.view(to, bytes)))
        return DRIVER_INVALID_VALUE;
    return call.enqueue([=, device = call.device] {
        auto *words = reinterpret_cast<uint32_t *>(reach(device, pointer(to), bytes));
        for (size_t i = 0; words && i < count; i++)
            __atomic_store_n(&words[i], value, __ATOMIC_RELEASE);
    });
}

cuda_result cuMemsetD32Async(cuda_address to, unsigned value, size_t count, cuda_stream *stream) {
    return store_words(__func__, to, value, count, stream);
}

cuda_result cuStreamWriteValue32(cuda_stream *stream, cuda_address to, uint32_t value, unsigned) {
    return store_words(__func__, to, value, 1, stream);
}

// ---- Streams and events

cuda_result cuStreamCreateWithPriority(cuda_stream **stream, unsigned flags, int priority) {
    Call call(__func__, Needs::healthy_context);
    if (call.refusal) return call.refusal;
    if (flags != DRIVER_STREAM_NON_BLOCKING) return DRIVER_NOT_SUPPORTED;
    *stream = static_cast<cuda_stream *>(call.all.create_stream(call.device, priority));
    return DRIVER_OK;
}

cuda_result cuStreamDestroy(cuda_stream *stream) {
    Call call(__func__, Needs::context_to_release, stream);
    if (call.refusal) return call.refusal;
    return call.all.destroy_stream(stream) ? DRIVER_OK : DRIVER_INVALID_HANDLE;
}

cuda_result cuStreamGetCtx(cuda_stream *stream, cuda_context **context) {
    Call call(__func__, Needs::context, stream);
    if (call.refusal) return call.refusal;
    auto found = call.all.stream(call.device, stream);
    if (found) *context = call.context_of(found->device);
    return found ? DRIVER_OK : DRIVER_INVALID_HANDLE;
}

cuda_result cuStreamIsCapturing(cuda_stream *stream, int *capture) {
    Call call(__func__, Needs::context, stream);
    if (call.refusal) return call.refusal;
    auto found = call.all.stream(call.device, stream);
    if (found) *capture = found->is_capturing ? DRIVER_CAPTURE_ACTIVE : DRIVER_CAPTURE_NONE;
    return found ? DRIVER_OK : DRIVER_INVALID_HANDLE;
}

cuda_result cuStreamQuery(cuda_stream *stream) {
    StreamCall call(__func__, stream);
    if (call.refusal) return call.refusal;
    return call.stream->finished == call.stream->submitted ? DRIVER_OK : DRIVER_NOT_READY;
}

cuda_result cuStreamSynchronize(cuda_stream *stream) {
    return StreamCall(__func__, stream).synchronize();
}

cuda_result cuStreamWaitEvent(cuda_stream *stream, cuda_event *event, unsigned) {
    StreamCall call(__func__, stream);
    if (!call.event(event)) return DRIVER_INVALID_HANDLE;
    return call.enqueue([awaited = *call.event(event)] {
        Lock lock(machine().mutex);
        machine().await(lock, awaited);
    });
}

cuda_result cuEventCreate(cuda_event **event, unsigned) {
    Call call(__func__, Needs::healthy_context);
    if (call.refusal) return call.refusal;
    auto created = std::make_unique<Event>();
    created->device = call.device;
    *event = reinterpret_cast<cuda_event *>(created.get());
    call.all.events[*event] = std::move(created);
    return DRIVER_OK;
}

cuda_result cuEventDestroy(cuda_event *event) {
    Call call(__func__, Needs::context_to_release);
    if (call.refusal) return call.refusal;
    return call.all.events.erase(event) ? DRIVER_OK : DRIVER_INVALID_HANDLE;
}

cuda_result cuEventRecord(cuda_event *event, cuda_stream *stream) {
    StreamCall call(__func__, stream);
    if (call.refusal) return call.refusal;
    Event *found = call.event(event);
    if (!found || found->device != call.device) return DRIVER_INVALID_HANDLE;
    // A place of its own, so that a held stream does not reach it even if it was idle.
    call.enqueue([] {});
    *found = end_of(call.stream);
    return DRIVER_OK;
}

cuda_result cuEventSynchronize(cuda_event *event) {
    Call call(__func__, Needs::healthy_context);
    if (call.refusal) return call.refusal;
    if (!call.event(event)) return DRIVER_INVALID_HANDLE;
    call.all.await(call.lock, Event(*call.event(event)));
    return call.health();
}

// ---- Kernels

cuda_result cuModuleLoadData(cuda_module **module, const void *image) {
    Call call(__func__, Needs::healthy_context);
    if (call.refusal) return call.refusal;
    *module = reinterpret_cast<cuda_module *>(call.context_of(call.device));
    return image ? DRIVER_OK : DRIVER_INVALID_VALUE;
}

cuda_result cuModuleUnload(cuda_module *) {
    return Call(__func__, Needs::context_to_release).refusal;
}

cuda_result cuModuleGetFunction(cuda_kernel **kernel, cuda_module *, const char *name) {
    Call call(__func__, Needs::healthy_context);
    if (call.refusal) return call.refusal;
    *kernel = reinterpret_cast<cuda_kernel *>(const_cast<HostKernel *>(find_host_kernel(name)));
    return *kernel ? DRIVER_OK : DRIVER_NOT_FOUND;
}

cuda_result cuLaunchKernel(cuda_kernel *kernel, unsigned blocks, unsigned blocks_y,
                           unsigned blocks_z, unsigned threads, unsigned threads_y,
                           unsigned threads_z, unsigned, cuda_stream *stream, void **arguments,
                           void **) {
    StreamCall call(__func__, stream);
    if (call.refusal) return call.refusal;
    if (blocks == 0 || threads == 0 || threads > 1024 ||
        blocks_y * blocks_z * threads_y * threads_z != 1)
        return DRIVER_INVALID_VALUE;
    HostKernel prepare = *reinterpret_cast<HostKernel *>(kernel);
    return call.enqueue(prepare(call.device, blocks, threads, arguments[0]));
}

} // namespace
} // namespace cuda_double

// Tells libddp that this driver needs no fatbin.
extern "C" {
const char *ddp_stand_in_kernels = "The test double runs a host build of the kernels.";
}

void cuda_double_require_fatbin() { ddp_stand_in_kernels = nullptr; }

extern "C" cuda_result cuDriverGetVersion(int *version) {
    *version = cuda_double::claimed_version();
    return DRIVER_OK;
}

extern "C" cuda_result cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t,
                                           int *) {
    using namespace cuda_double;
    cuda_functions typed;
    *found = nullptr;
#define OFFER(function, pinned, parameters)                                                        \
    typed.function = function;                                                                     \
    if (strcmp(name, #function) == 0 && version == (pinned))                                       \
        *found = reinterpret_cast<void *>(typed.function);
    CUDA_FUNCTIONS(OFFER)
    return DRIVER_OK;
}
