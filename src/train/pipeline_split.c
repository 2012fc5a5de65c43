/* Cuts a batch into micro-batches, and a model into stages. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "base/status.h"
#include "train/pipeline.h"

int32_t pipeline_split_batch(size_t samples, int32_t most, size_t *bounds) {
    const size_t size = samples / (size_t)most + (samples % (size_t)most != 0);
    int32_t count = 0;
    for (bounds[0] = 0; bounds[count] < samples; count++)
        bounds[count + 1] = samples - bounds[count] > size ? bounds[count] + size : samples;
    return count;
}

/* Dynamic programming over the stages. Each has at least one layer, so a split is told by how many
 * spare layers the stages up to each have taken. Both searches add a stage's costs from its last
 * layer back, and so get the same sums. */
typedef struct search {
    const double *costs;
    size_t stages, spare;
    double *best;   /* by spare layers taken, for the stages so far; infinity if impossible */
    size_t *before; /* by stage and spare layers taken: how many of those went to earlier stages */
} search;

static void restart(const search *self) {
    for (size_t taken = 0; taken <= self->spare; taken++) self->best[taken] = taken ? INFINITY : 0;
}

static double least_dearest_stage(const search *self) {
    restart(self);
    for (size_t stage = 0; stage < self->stages; stage++) {
        for (size_t taken = self->spare + 1; taken-- > 0;) {
            double least = INFINITY;
            double cost = 0;
            for (size_t earlier = taken + 1; earlier-- > 0 && cost < least;) {
                cost += self->costs[stage + earlier];
                const double dearest = cost > self->best[earlier] ? cost : self->best[earlier];
                if (dearest < least) least = dearest;
            }
            self->best[taken] = least;
        }
    }
    return self->best[self->spare];
}

static void find_most_even(const search *self, double limit) {
    restart(self);
    for (size_t stage = 0; stage < self->stages; stage++) {
        for (size_t taken = self->spare + 1; taken-- > 0;) {
            double least = INFINITY;
            double cost = 0;
            for (size_t earlier = taken + 1; earlier-- > 0 && least > 0;) {
                cost += self->costs[stage + earlier];
                if (cost > limit) break;
                const double share = limit > 0 ? cost / limit : 0; /* its square cannot overflow */
                const double squares = self->best[earlier] + share * share;
                if (squares >= least) continue;
                least = squares;
                self->before[stage * (self->spare + 1) + taken] = earlier;
            }
            self->best[taken] = least;
        }
    }
}

ddp_status pipeline_split_layers(const double *costs, size_t layers, size_t stages,
                                 size_t *bounds) {
    const size_t spare = layers - stages;
    const search self = {costs, stages, spare, calloc(spare + 1, sizeof(double)),
                         calloc(spare + 1, stages * sizeof(size_t))};
    ddp_status status = DDP_OK;
    if (self.best && self.before) {
        find_most_even(&self, least_dearest_stage(&self));
        bounds[stages] = layers;
        for (size_t stage = stages, taken = spare; stage-- > 0;) {
            taken = self.before[stage * (spare + 1) + taken];
            bounds[stage] = stage + taken;
        }
    } else {
        status = status_fail_errno(ENOMEM, "Cannot split %zu layers into stages", layers);
    }
    free(self.best);
    free(self.before);
    return status;
}
