/* The C rank of the job that check.py describes. */
#include <ddp_abi.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SAMPLES = 50, INPUTS = 3, HIDDEN = 8, STEPS = 200, TENSORS = 4, LARGEST = HIDDEN * INPUTS };

static const char *const names[TENSORS] = {"hidden.weight", "hidden.bias", "output.weight",
                                           "output.bias"};
static const int counts[TENSORS] = {LARGEST, HIDDEN, HIDDEN, 1};
static double parameters[TENSORS][LARGEST];
static double *gradients[TENSORS];

static void check(ddp_status status) {
    if (status == DDP_OK) return;
    (void)fprintf(stderr, "%s\n", ddp_last_error());
    exit(1);
}

static double noise(int64_t k) { return (double)((k * k * 31 + k * 17 + 7) % 101 - 50) / 64; }

/* Adds a sample's gradient, and returns its loss. */
static double learn(int sample) {
    double x[INPUTS];
    for (int i = 0; i < INPUTS; i++) x[i] = noise(1000 + INPUTS * sample + i);
    double h[HIDDEN];
    double output = parameters[3][0];
    for (int j = 0; j < HIDDEN; j++) {
        double sum = parameters[1][j];
        for (int i = 0; i < INPUTS; i++) sum += parameters[0][j * INPUTS + i] * x[i];
        h[j] = sum > 0 ? sum : 0;
        output += parameters[2][j] * h[j];
    }
    double miss = output - (x[0] * x[1] + x[2]);
    gradients[3][0] += miss;
    for (int j = 0; j < HIDDEN; j++) {
        gradients[2][j] += miss * h[j];
        double slope = h[j] > 0 ? miss * parameters[2][j] : 0;
        gradients[1][j] += slope;
        for (int i = 0; i < INPUTS; i++) gradients[0][j * INPUTS + i] += slope * x[i];
    }
    return miss * miss / 2;
}

static ddp_buckets *prepare(ddp_comm *comm) {
    const ddp_buckets_options options = {.struct_size = sizeof options, .bucket_bytes = 128};
    ddp_buckets *buckets = NULL;
    check(ddp_buckets_create(comm, &options, &buckets));
    for (int t = 0; t < TENSORS; t++) {
        size_t count = (size_t)counts[t];
        for (int e = 0; ddp_comm_rank(comm) == 0 && e < counts[t]; e++)
            parameters[t][e] = noise(100 * t + e);
        check(ddp_broadcast(comm, parameters[t], parameters[t], count, DDP_FLOAT64, 0, NULL, NULL));
        const ddp_tensor tensor = {
            .struct_size = sizeof tensor, .name = names[t], .count = count, .dtype = DDP_FLOAT64};
        check(ddp_buckets_declare(buckets, &tensor, NULL));
    }
    check(ddp_buckets_commit(buckets));
    for (int t = 0; t < TENSORS; t++) {
        ddp_region region = {.struct_size = sizeof region};
        check(ddp_buckets_gradient(buckets, t, &region));
        gradients[t] = region.data;
    }
    return buckets;
}

/* Returns the mean loss of all ranks' samples. */
static double step(ddp_comm *comm, ddp_buckets *buckets) {
    int rank = ddp_comm_rank(comm);
    int size = ddp_comm_size(comm);
    int own_samples = (SAMPLES - rank + size - 1) / size;
    check(ddp_buckets_begin(buckets, own_samples, 1, 1));
    for (int t = 0; t < TENSORS; t++) {
        for (int e = 0; e < counts[t]; e++) gradients[t][e] = 0;
    }
    double loss = 0;
    for (int sample = rank; sample < SAMPLES; sample += size) loss += learn(sample);
    for (int t = TENSORS - 1; t >= 0; t--) check(ddp_buckets_ready(buckets, t));
    check(ddp_buckets_finish(buckets, NULL));
    for (int t = 0; t < TENSORS; t++) {
        for (int e = 0; e < counts[t]; e++) parameters[t][e] -= 0.25 * gradients[t][e];
    }
    check(ddp_allreduce(comm, &loss, &loss, 1, DDP_FLOAT64, DDP_SUM, NULL, NULL));
    return loss / (double)SAMPLES;
}

static void print_bits(double value) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    printf(" %016" PRIx64, bits);
}

int main(void) {
    ddp_comm *comm = NULL;
    check(ddp_comm_create(NULL, &comm));
    ddp_buckets *buckets = prepare(comm);
    double losses[STEPS];
    for (int number = 0; number < STEPS; number++) losses[number] = step(comm, buckets);

    printf("c %d", ddp_comm_rank(comm));
    print_bits(losses[0]);
    print_bits(losses[STEPS - 1]);
    for (int t = 0; t < TENSORS; t++) {
        for (int e = 0; e < counts[t]; e++) print_bits(parameters[t][e]);
    }
    printf("\n");
    check(ddp_buckets_destroy(buckets));
    check(ddp_comm_destroy(comm));
    return 0;
}
