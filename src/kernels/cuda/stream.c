/* Streams, events, and what takes a place in a stream without a kernel of ours. */
#include "base/status.h"
#include "kernels/cuda/device.h"

ddp_status gpu_check_stream(gpu *self, gpu_stream stream, const char *function) {
    int capture = DRIVER_CAPTURE_NONE;
    cuda_result result = driver.cuStreamIsCapturing(stream, &capture);
    if (result == DRIVER_CAPTURE_IMPLICIT ||
        (result == DRIVER_OK && capture != DRIVER_CAPTURE_NONE)) {
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "%s: the stream is capturing a CUDA graph, and libddp's calls cannot be "
                           "captured. Make this call outside the capture.",
                           function);
    }
    cuda_context *context = self->context;
    if (result == DRIVER_OK && (uintptr_t)stream > DRIVER_STREAM_PER_THREAD)
        result = driver.cuStreamGetCtx(stream, &context);
    if (result == DRIVER_OK && context == self->context) return DDP_OK;
    if (result != DRIVER_OK && result != DRIVER_INVALID_HANDLE)
        return gpu_fail(self, result, "look up a stream");
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: the stream (%p) does not belong to the primary context of CUDA device "
                       "%d. Pass one of that device's streams.",
                       function, stream, self->index);
}

ddp_status gpu_stream_create(gpu *self, gpu_stream *created) {
    int lowest = 0;
    int highest = 0;
    cuda_stream *stream = NULL;
    cuda_result result = driver.cuCtxGetStreamPriorityRange(&lowest, &highest);
    if (result == DRIVER_OK)
        result = driver.cuStreamCreateWithPriority(&stream, DRIVER_STREAM_NON_BLOCKING, highest);
    *created = result == DRIVER_OK ? stream : NULL;
    return gpu_status(self, result, "create a stream");
}

void gpu_stream_destroy(gpu *self, gpu_stream stream) {
    (void)self;
    if (stream) driver.cuStreamDestroy(stream);
}

ddp_status gpu_stream_synchronize(gpu *self, gpu_stream stream) {
    return gpu_status(self, driver.cuStreamSynchronize(stream), "finish a stream's work");
}

ddp_status gpu_event_create(gpu *self, gpu_event **created) {
    cuda_event *event = NULL;
    cuda_result result = driver.cuEventCreate(&event, DRIVER_EVENT_WITHOUT_TIMING);
    *created = result == DRIVER_OK ? (gpu_event *)event : NULL;
    return gpu_status(self, result, "create an event");
}

void gpu_event_destroy(gpu *self, gpu_event *event) {
    (void)self;
    if (event) driver.cuEventDestroy((cuda_event *)event);
}

ddp_status gpu_event_record(gpu *self, gpu_event *event, gpu_stream stream) {
    return gpu_status(self, driver.cuEventRecord((cuda_event *)event, stream), "record an event");
}

ddp_status gpu_event_synchronize(gpu *self, gpu_event *event) {
    return gpu_status(self, driver.cuEventSynchronize((cuda_event *)event), "reach an event");
}

ddp_status gpu_stream_wait(gpu *self, gpu_stream stream, gpu_event *event) {
    return gpu_status(self, driver.cuStreamWaitEvent(stream, (cuda_event *)event, 0),
                      "make a stream wait");
}

ddp_status gpu_copy(gpu *self, void *to, const void *from, size_t bytes, gpu_stream stream) {
    if (bytes == 0) return DDP_OK;
    return gpu_status(self, driver.cuMemcpyAsync(address_of(to), address_of(from), bytes, stream),
                      "copy memory");
}

ddp_status gpu_zero(gpu *self, void *data, size_t bytes, gpu_stream stream) {
    if (bytes == 0) return DDP_OK;
    return gpu_status(self, driver.cuMemsetD8Async(address_of(data), 0, bytes, stream),
                      "zero memory");
}

ddp_status gpu_store(gpu *self, void *word, uint32_t value, gpu_stream stream) {
    return gpu_status(self, driver.cuMemsetD32Async(address_of(word), value, 1, stream),
                      "store a word");
}

ddp_status gpu_mark_set(gpu *self, gpu_mark *mark, uint32_t number, gpu_stream stream) {
    if (!atomic_load_explicit(&self->lacks_stream_writes, memory_order_relaxed)) {
        cuda_result result = driver.cuStreamWriteValue32(stream, (uintptr_t)mark, number, 0);
        if (result != DRIVER_NOT_SUPPORTED) return gpu_status(self, result, "set a mark");
        self->lacks_stream_writes = true;
    }
    return gpu_store(self, (void *)mark, number, stream);
}
