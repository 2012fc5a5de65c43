/* A small network learns to tell three spirals apart, data-parallel, with the C header alone.
 *
 *     ./spirals                  one process
 *     ddp run -n 4 ./spirals     four ranks share each batch, and learn the same network
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ddp_abi.h"

enum { INPUTS = 2, HIDDEN = 32, CLASSES = 3, LAYERS = 3 };
enum { TRAINING_POINTS = 1000, TEST_POINTS = 300, BATCH = 48, EPOCHS = 30 };
static const float learning_rate = 0.2F;

typedef struct {
    float position[INPUTS];
    int label;
} point;

typedef struct {
    const char *name;
    int inputs, outputs;
    float weights[HIDDEN * (HIDDEN + 1)]; /* for each output: a weight per input, then a bias */
    int32_t tensor;
    float *gradient;             /* laid out like the weights, in libddp's bucket */
    float output[BATCH][HIDDEN]; /* for each point of the batch */
    float slope[BATCH][HIDDEN];  /* of the loss, by the output before its activation */
} layer;

static layer network[LAYERS] = {{.name = "input", .inputs = INPUTS, .outputs = HIDDEN},
                                {.name = "hidden", .inputs = HIDDEN, .outputs = HIDDEN},
                                {.name = "output", .inputs = HIDDEN, .outputs = CLASSES}};

static void check(ddp_status status) {
    if (status == DDP_OK) return;
    fprintf(stderr, "spirals: %s\n", ddp_last_error());
    exit(1);
}

/* From -1 to 1. */
static float draw(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (float)(*state >> 40) / (1 << 23) - 1;
}

static void draw_points(point *points, int count, uint64_t seed) {
    for (int i = 0; i < count; i++) {
        int label = i % CLASSES;
        float radius = 1.1F + 0.9F * draw(&seed);
        float angle = 6.2832F * (float)label / CLASSES + 2 * radius + 0.4F * draw(&seed);
        points[i] = (point){{radius * cosf(angle), radius * sinf(angle)}, label};
    }
}

static size_t weight_count(const layer *l) { return (size_t)l->outputs * (l->inputs + 1); }

static const float *input_of(int depth, const point *points, int p) {
    return depth == 0 ? points[p].position : network[depth - 1].output[p];
}

static void forward(const point *points, int count) {
    for (int depth = 0; depth < LAYERS; depth++) {
        layer *l = &network[depth];
        for (int p = 0; p < count; p++) {
            const float *input = input_of(depth, points, p), *row = l->weights;
            for (int o = 0; o < l->outputs; o++, row += l->inputs + 1) {
                float sum = row[l->inputs];
                for (int i = 0; i < l->inputs; i++) sum += row[i] * input[i];
                l->output[p][o] = depth < LAYERS - 1 ? tanhf(sum) : sum;
            }
        }
    }
}

/* Returns the summed cross-entropy, and leaves the slope of its mean in the last layer. */
static double loss_of(const point *points, int count) {
    layer *last = &network[LAYERS - 1];
    double loss = 0;
    for (int p = 0; p < count; p++) {
        float total = 0;
        for (int c = 0; c < CLASSES; c++) total += expf(last->output[p][c]);
        for (int c = 0; c < CLASSES; c++) {
            float chance = expf(last->output[p][c]) / total;
            last->slope[p][c] = (chance - (float)(c == points[p].label)) / (float)count;
        }
        loss += logf(total) - last->output[p][points[p].label];
    }
    return loss;
}

static void compute_gradient(int depth, const point *points, int count) {
    const layer *l = &network[depth];
    /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): prepare_network has set it */
    memset(l->gradient, 0, weight_count(l) * sizeof(float));
    for (int p = 0; p < count; p++) {
        const float *input = input_of(depth, points, p);
        float *row = l->gradient;
        for (int o = 0; o < l->outputs; o++, row += l->inputs + 1) {
            for (int i = 0; i < l->inputs; i++) row[i] += l->slope[p][o] * input[i];
            row[l->inputs] += l->slope[p][o];
        }
    }
}

static void pass_slope_down(const layer *l, layer *below, int count) {
    for (int p = 0; p < count; p++) {
        for (int i = 0; i < l->inputs; i++) {
            float sum = 0, activation = below->output[p][i];
            for (int o = 0; o < l->outputs; o++) {
                sum += l->slope[p][o] * l->weights[o * (l->inputs + 1) + i];
            }
            below->slope[p][i] = sum * (1 - activation * activation);
        }
    }
}

/* Once: all ranks start from rank 0's weights, and get a place in a bucket for each gradient. */
static ddp_buckets *prepare_network(ddp_comm *comm) {
    ddp_buckets *buckets = NULL;
    check(ddp_buckets_create(comm, NULL, &buckets));
    uint64_t seed = 7 + (uint64_t)ddp_comm_rank(comm);
    for (layer *l = network; l < network + LAYERS; l++) {
        size_t count = weight_count(l);
        for (size_t i = 0; i < count; i++)
            l->weights[i] = draw(&seed) * 2 / sqrtf((float)l->inputs);
        check(ddp_broadcast(comm, l->weights, l->weights, count, DDP_FLOAT32, 0, NULL, NULL));
        ddp_tensor tensor = {
            .struct_size = sizeof tensor, .name = l->name, .count = count, .dtype = DDP_FLOAT32};
        check(ddp_buckets_declare(buckets, &tensor, &l->tensor));
    }
    check(ddp_buckets_commit(buckets));
    for (layer *l = network; l < network + LAYERS; l++) {
        ddp_region region = {.struct_size = sizeof region};
        check(ddp_buckets_gradient(buckets, l->tensor, &region));
        l->gradient = region.data;
        /* Should the ranks' weights ever drift apart, a step fails and names the layer. */
        check(ddp_buckets_watch(buckets, l->tensor, l->weights, weight_count(l) * sizeof(float)));
    }
    return buckets;
}

/* One step on this rank's share of a batch. Returns the share's summed loss. */
static double train_on(ddp_buckets *buckets, const point *points, int count) {
    forward(points, count);
    double loss = loss_of(points, count);

    /* Weighted by their sizes, unequal and even empty shares give the whole batch's mean. */
    check(ddp_buckets_begin(buckets, count, count, 1));
    for (int depth = LAYERS - 1; depth >= 0; depth--) {
        compute_gradient(depth, points, count);
        /* A bucket whose gradients are all ready is reduced while the backward pass goes on. */
        check(ddp_buckets_ready(buckets, network[depth].tensor));
        if (depth > 0) pass_slope_down(&network[depth], &network[depth - 1], count);
    }
    check(ddp_buckets_finish(buckets, NULL));

    for (layer *l = network; l < network + LAYERS; l++) {
        for (size_t i = 0; i < weight_count(l); i++)
            l->weights[i] -= learning_rate * l->gradient[i];
    }
    return loss;
}

static double accuracy_on(const point *points, int count) {
    const float *scores = network[LAYERS - 1].output[0];
    int right = 0;
    for (int p = 0; p < count; p++) {
        forward(&points[p], 1);
        int best = 0;
        for (int c = 1; c < CLASSES; c++) best = scores[c] > scores[best] ? c : best;
        right += best == points[p].label;
    }
    return 100.0 * right / count;
}

int main(void) {
    static point training[TRAINING_POINTS], test[TEST_POINTS];
    draw_points(training, TRAINING_POINTS, 1);
    draw_points(test, TEST_POINTS, 2);

    ddp_comm *comm = NULL;
    check(ddp_comm_create(NULL, &comm));
    int rank = ddp_comm_rank(comm), ranks = ddp_comm_size(comm);
    ddp_buckets *buckets = prepare_network(comm);

    for (int epoch = 1; epoch <= EPOCHS; epoch++) {
        double loss = 0;
        for (int start = 0; start < TRAINING_POINTS; start += BATCH) {
            int batch = TRAINING_POINTS - start < BATCH ? TRAINING_POINTS - start : BATCH;
            int first = batch * rank / ranks, end = batch * (rank + 1) / ranks;
            loss += train_on(buckets, training + start + first, end - first);
        }
        check(ddp_allreduce(comm, &loss, &loss, 1, DDP_FLOAT64, DDP_SUM, NULL, NULL));
        if (rank == 0 && epoch % 5 == 0) {
            printf("epoch %2d: loss %.6f\n", epoch, loss / TRAINING_POINTS);
        }
    }
    if (rank == 0) printf("test accuracy: %.1f%%\n", accuracy_on(test, TEST_POINTS));

    check(ddp_buckets_destroy(buckets));
    check(ddp_comm_destroy(comm));
    return 0;
}
