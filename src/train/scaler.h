/* The loss scaler. `function` is the exported function's name, for messages. */
#ifndef DDP_TRAIN_SCALER_H
#define DDP_TRAIN_SCALER_H

#include "ddp_abi.h"

struct ddp_scaler {
    double scale;           /* a float32 value, as are the floor and a finite ceiling */
    ddp_scaler_state state; /* with no zero that stands for a default */
};

/* scaler.c */
void scaler_fill_defaults(ddp_scaler_state *state);

/* Checks every field, and only then changes *self. */
ddp_status scaler_assign(ddp_scaler *self, ddp_scaler wanted, const char *function);
ddp_status scaler_update(ddp_scaler *self, const ddp_statistics *statistics);

/* scaler_format.c: the saved form, which docs/mixed-precision.md describes. */
enum { SCALER_SAVED_BYTES = 88 };
void scaler_save(const ddp_scaler *self, unsigned char out[SCALER_SAVED_BYTES]);
ddp_status scaler_load(ddp_scaler *self, const unsigned char *in, size_t bytes);

#endif
