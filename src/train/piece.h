/* A run of one tensor's elements that this process updates, with its state in the built-in
 * optimizers. State is allocated when an optimizer first needs it. */
#ifndef DDP_TRAIN_PIECE_H
#define DDP_TRAIN_PIECE_H

#include "kernels/optimizer.h"

typedef enum { PIECE_MASTER, PIECE_FIRST_MOMENT, PIECE_SECOND_MOMENT, PIECE_ARRAYS } piece_array;

/* The owner zeroes it, and sets the fields down to `parameter`. */
typedef struct optimizer_piece {
    ddp_dtype dtype;
    size_t offset, count; /* in elements of the tensor */
    void *gradient, *parameter;

    int64_t updates;
    bool has_momentum; /* the first moment has been updated or loaded */
    void *arrays[PIECE_ARRAYS];
} optimizer_piece;

static inline ddp_dtype state_dtype(ddp_dtype of_parameter) {
    return of_parameter == DDP_FLOAT64 ? DDP_FLOAT64 : DDP_FLOAT32;
}

static inline void *state_array(const ddp_optimizer_state *state, piece_array which) {
    if (which == PIECE_MASTER) return state->master;
    return which == PIECE_FIRST_MOMENT ? state->first_moment : state->second_moment;
}

/* Allocates what an update with these settings needs, so that it cannot fail. */
ddp_status piece_reserve(optimizer_piece *self, const ddp_optimizer *group);
void piece_update(optimizer_piece *self, const kernel_set *kernels, const ddp_optimizer *group,
                  gradient_treatment treatment);

/* Writes the piece's count of values, of state_dtype. */
void piece_read(optimizer_piece *self, const kernel_set *kernels, piece_array which, void *out);

/* As ddp_buckets_load_state, with arrays that start at the piece. Loading cannot fail once the
 * state has been reserved. */
ddp_status piece_reserve_state(optimizer_piece *self, const ddp_optimizer_state *state);
void piece_load(optimizer_piece *self, const kernel_set *kernels, const ddp_optimizer_state *state);

size_t piece_state_bytes(const optimizer_piece *self);
void piece_free(optimizer_piece *self);

#endif
