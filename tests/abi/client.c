/* A program of version 1.0, which is built against the recorded headers. It runs on two ranks. */
#include <ddp_abi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void expect(int holds, const char *text) {
    if (holds) return;
    fprintf(stderr, "Expected %s. The last error: %s\n", text, ddp_last_error());
    exit(1);
}

#define EXPECT(condition) expect(condition, #condition)
#define OK(call) EXPECT((call) == DDP_OK)

static void exchange(ddp_comm *comm, int32_t rank) {
    int32_t sum = rank + 1, other = -1;
    ddp_work *work = NULL;
    ddp_call_options options = {.struct_size = sizeof options, .label = "sum"};
    OK(ddp_allreduce(comm, &sum, &sum, 1, DDP_INT32, DDP_SUM, &options, &work));
    OK(ddp_work_wait(work, -1));
    OK(ddp_work_release(work));
    EXPECT(sum == 3);

    ddp_message message = {.struct_size = sizeof message};
    OK(ddp_group_create(comm, &options.group));
    OK(ddp_send(comm, &rank, 1, DDP_INT32, 1 - rank, 7, &options, NULL));
    OK(ddp_recv(comm, &other, 1, DDP_INT32, DDP_ANY_RANK, DDP_ANY_TAG, &message, &options, NULL));
    OK(ddp_group_submit(options.group, NULL));
    OK(ddp_group_destroy(options.group));
    EXPECT(other == 1 - rank && message.rank == other && message.tag == 7 && message.count == 1);
}

static void train(ddp_comm *comm, int32_t rank) {
    ddp_scaler *scaler = NULL;
    ddp_scaler_state state = {.struct_size = sizeof state, .growth_interval = 1};
    OK(ddp_scaler_create(4, &state, &scaler));

    ddp_buckets *buckets = NULL;
    ddp_buckets_options options = {.struct_size = sizeof options, .bucket_bytes = 4096};
    ddp_tensor tensor = {.struct_size = sizeof tensor, .count = 1, .dtype = DDP_FLOAT32};
    ddp_region region = {.struct_size = sizeof region};
    OK(ddp_buckets_create(comm, &options, &buckets));
    OK(ddp_buckets_declare(buckets, &tensor, NULL));
    OK(ddp_buckets_commit(buckets));
    OK(ddp_buckets_gradient(buckets, 0, &region));

    float *gradient = region.data;
    OK(ddp_buckets_begin_with_scaler(buckets, 1, 1, scaler));
    *gradient = rank ? 16.0f : 8.0f;
    OK(ddp_buckets_ready(buckets, 0));
    OK(ddp_buckets_finish(buckets, NULL));
    ddp_step_result result = {.struct_size = sizeof result};
    OK(ddp_buckets_result(buckets, &result));
    EXPECT(*gradient == 3 && result.total_weight == 2 && result.sum_of_squares == 9);

    ddp_statistics statistics = {.struct_size = sizeof statistics};
    OK(ddp_buckets_statistics(buckets, &statistics));
    OK(ddp_scaler_update(scaler, &statistics));
    EXPECT(ddp_scaler_scale(scaler) == 8);
    OK(ddp_buckets_destroy(buckets));
    OK(ddp_scaler_destroy(scaler));
}

/* As from an older header. What lies beyond the struct would be refused if it were read. */
static void use_smaller_structs(ddp_comm *comm) {
    ddp_call_options options;
    memset(&options, 0xff, sizeof options);
    memset(&options, 0, offsetof(ddp_call_options, timeout_seconds));
    options.struct_size = offsetof(ddp_call_options, timeout_seconds);
    OK(ddp_barrier(comm, &options, NULL));

    ddp_counters counters = {.struct_size = offsetof(ddp_counters, bytes_read), .bytes_read = 77};
    OK(ddp_comm_counters(comm, &counters));
    EXPECT(counters.operations > 0 && counters.bytes_read == 77);
}

/* As from a newer header, whose last field lies beyond all that the library knows. */
static void use_larger_structs(ddp_comm *comm) {
    struct {
        ddp_call_options known;
        uint64_t newer[64];
    } options = {.known.struct_size = sizeof options};
    options.newer[63] = 1;
    EXPECT(ddp_barrier(comm, &options.known, NULL) == DDP_ERROR_UNSUPPORTED);
    EXPECT(strstr(ddp_last_error(), "upgrade the library") != NULL);
    options.newer[63] = 0;
    OK(ddp_barrier(comm, &options.known, NULL));

    struct {
        ddp_counters known;
        uint64_t newer[64];
    } counters = {.known.struct_size = sizeof counters, .newer[63] = 77};
    OK(ddp_comm_counters(comm, &counters.known));
    EXPECT(counters.known.operations > 0 && counters.newer[63] == 0);
}

int main(void) {
    EXPECT(ddp_version() / 1000 >= DDP_VERSION_MAJOR * 1000 + DDP_VERSION_MINOR);
    ddp_comm *comm = NULL;
    ddp_comm_options options = {.struct_size = sizeof options, .timeout_seconds = 200};
    OK(ddp_comm_create(&options, &comm));
    EXPECT(ddp_comm_size(comm) == 2);
    exchange(comm, ddp_comm_rank(comm));
    train(comm, ddp_comm_rank(comm));
    use_smaller_structs(comm);
    use_larger_structs(comm);
    OK(ddp_comm_destroy(comm));
    puts("passed");
    return 0;
}
