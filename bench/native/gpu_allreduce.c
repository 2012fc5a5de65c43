/* A float32 sum on a GPU, through libddp and through NCCL called directly in the same mode. Prints
 * the slowest rank's median microseconds for each size and manner. */
#include <string.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "base/status.h"
#include "engine/nccl/library.h"
#include "kernels/cuda/gpu.h"
#include "require.h"

enum { MOST_ROUNDS = 201, FEWEST_ROUNDS = 7, CALLS_IN_A_ROW = 20 };
#define SECONDS_PER_CASE 0.35

typedef struct {
    ddp_comm *comm;
    nccl_handle direct;
    gpu *device;
    gpu_stream stream, side;
    gpu_event *event;
    float *in, *out;
    size_t count;
    bool is_async; /* the sum runs on another stream, for which the caller's then waits */
} bench;

/* For the inner layers, which are linked in and have their own message. */
static void require(ddp_status status) {
    if (status == DDP_OK) return;
    fprintf(stderr, "%s\n", status_message());
    exit(1);
}

static void settle(nccl_handle comm, nccl_result result) {
    while (result == NCCL_IN_PROGRESS) nccl.CommGetAsyncError(comm, &result);
    require(nccl_check(result, "run the benchmark"));
}

static void follow(const bench *self, gpu_stream follower, gpu_stream leader) {
    require(gpu_event_record(self->device, self->event, leader));
    require(gpu_stream_wait(self->device, follower, self->event));
}

static void sum_directly(const bench *self) {
    if (self->is_async) follow(self, self->side, self->stream);
    settle(self->direct, nccl.AllReduce(self->in, self->out, self->count, NCCL_FLOAT32, NCCL_SUM,
                                        self->direct, self->is_async ? self->side : self->stream));
    if (self->is_async) follow(self, self->stream, self->side);
}

static void sum_with_libddp(const bench *self) {
    const ddp_call_options options = {.struct_size = sizeof options,
                                      .device_type = DDP_DEVICE_CUDA,
                                      .device_index = gpu_index(self->device),
                                      .stream = self->stream};
    ddp_work *work = NULL;
    require_ok(ddp_allreduce(self->comm, self->in, self->out, self->count, DDP_FLOAT32, DDP_SUM,
                             &options, self->is_async ? &work : NULL));
    if (!work) return;
    require_ok(ddp_work_wait_on_stream(work, self->stream));
    ddp_work_release(work);
}

static void (*const contenders[])(const bench *) = {sum_with_libddp, sum_directly};

static double time_calls(const bench *self, int contender, int calls) {
    require_ok(ddp_barrier(self->comm, NULL, NULL));
    double start = clock_now();
    for (int i = 0; i < calls; i++) contenders[contender](self);
    require(gpu_stream_synchronize(self->device, self->stream));
    double seconds = clock_now() - start;
    require_ok(ddp_allreduce(self->comm, &seconds, &seconds, 1, DDP_FLOAT64, DDP_MAX, NULL, NULL));
    return seconds;
}

static float value_at(size_t index, int rank) { return (float)(index % 251 + (size_t)rank); }

static void check(const bench *self, int contender, float *scratch) {
    size_t bytes = self->count * sizeof *scratch;
    require(gpu_zero(self->device, self->out, bytes, self->stream));
    contenders[contender](self);
    require(gpu_copy(self->device, scratch, self->out, bytes, self->stream));
    require(gpu_stream_synchronize(self->device, self->stream));
    for (size_t i = 0; i < self->count; i++) {
        float expected = 0;
        for (int rank = 0; rank < ddp_comm_size(self->comm); rank++) expected += value_at(i, rank);
        if (scratch[i] != expected) require(status_fail(DDP_ERROR_MISMATCH, "A sum is wrong."));
    }
}

static int compare(const void *one, const void *other) {
    double difference = *(const double *)one - *(const double *)other;
    return (difference > 0) - (difference < 0);
}

static void measure(const bench *self, int calls, const char *manner) {
    double times[2][MOST_ROUNDS];
    double spent = 0;
    size_t rounds = 0;
    for (; rounds < MOST_ROUNDS && (rounds < FEWEST_ROUNDS || spent < SECONDS_PER_CASE); rounds++) {
        for (size_t turn = 0; turn < 2; turn++) {
            int contender = (int)((rounds + turn) % 2);
            spent += times[contender][rounds] = time_calls(self, contender, calls);
        }
    }
    for (int contender = 0; contender < 2 && ddp_comm_rank(self->comm) == 0; contender++) {
        qsort(times[contender], rounds, sizeof(double), compare);
        printf("%s/%s/%zu %.3f\n", contender ? "nccl" : "libddp", manner,
               self->count * sizeof(float), times[contender][rounds / 2] / calls * 1e6);
    }
}

static void connect_directly(bench *self) {
    nccl_config config = nccl_default_config();
    nccl_id id = {{0}};
    int32_t version = 0;
    require(nccl_load(&version));
    if (ddp_comm_rank(self->comm) == 0) settle(NULL, nccl.GetUniqueId(&id));
    require_ok(ddp_broadcast(self->comm, &id, &id, sizeof id, DDP_UINT8, 0, NULL, NULL));
    nccl_result result = nccl.CommInitRankConfig(&self->direct, ddp_comm_size(self->comm), id,
                                                 ddp_comm_rank(self->comm), &config);
    settle(self->direct, result == NCCL_OK ? NCCL_IN_PROGRESS : result);
}

static void set_up(bench *self, size_t bytes, float *scratch) {
    ddp_device_info info = {.struct_size = sizeof info};
    require_ok(ddp_comm_create(NULL, &self->comm));
    require_ok(ddp_get_device_info(DDP_DEVICE_CUDA, &info));
    int rank = ddp_comm_rank(self->comm);
    int32_t index = info.device_count ? rank % info.device_count : 0;
    if (info.device_count < ddp_comm_size(self->comm)) {
        char host[24];
        snprintf(host, sizeof host, "rank%d", rank);
        setenv("NCCL_HOSTID", host, 1);
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    }
    require(gpu_open(index, "the benchmark", &self->device));
    require(gpu_enter(self->device));
    require_ok(ddp_comm_attach_device(self->comm, DDP_DEVICE_CUDA, index));
    connect_directly(self);
    require(gpu_stream_create(self->device, &self->stream));
    require(gpu_stream_create(self->device, &self->side));
    require(gpu_event_create(self->device, &self->event));
    require(gpu_allocate(self->device, bytes, (void **)&self->in));
    require(gpu_allocate(self->device, bytes, (void **)&self->out));
    for (size_t i = 0; i < bytes / sizeof *scratch; i++) scratch[i] = value_at(i, rank);
    require(gpu_copy(self->device, self->in, scratch, bytes, self->stream));
}

int main(void) {
    const size_t sizes[] = {8, 64 * KIB, MIB, 25 * MIB};
    float *scratch = malloc(25 * MIB);
    bench self = {0};
    if (!scratch) return 1;
    set_up(&self, 25 * MIB, scratch);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        self.count = sizes[i] / sizeof(float);
        for (int is_async = 0; is_async < 2; is_async++) {
            self.is_async = is_async;
            for (int contender = 0; contender < 2; contender++) check(&self, contender, scratch);
            measure(&self, 1, is_async ? "handle" : "stream");
        }
        self.is_async = false;
        if (sizes[i] <= MIB || ddp_comm_size(self.comm) == 1) measure(&self, CALLS_IN_A_ROW, "row");
    }
    require_ok(ddp_comm_synchronize(self.comm));
    require_ok(ddp_barrier(self.comm, NULL, NULL));
    nccl.CommAbort(self.direct);
    ddp_comm_destroy(self.comm);
    free(scratch);
    return 0;
}
