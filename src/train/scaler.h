/* The loss scaler. `function` is the exported function's name, for messages. */
#ifndef DDP_TRAIN_SCALER_H
#define DDP_TRAIN_SCALER_H

#include "kernels/rules.h"

typedef struct device_scaler device_scaler;

struct ddp_scaler {
    scaler_values values; /* until it is moved */
    device_scaler *moved;
};

/* device_scaler.c: wherever the scaler lies. On a device both wait for its last update. */
ddp_status scaler_read(const ddp_scaler *self, scaler_values *values);
ddp_status scaler_write(ddp_scaler *self, const scaler_values *values);

/* scaler.c */
void scaler_fill_defaults(ddp_scaler_state *state);

/* Checks every field, and only then changes *self. */
ddp_status scaler_assign(scaler_values *self, scaler_values wanted, const char *function);
ddp_status scaler_update(scaler_values *self, const ddp_statistics *statistics);
ddp_status scaler_report_stuck(const scaler_values *self, const ddp_statistics *statistics);

/* In float64, whatever the thread's floating-point mode. */
double scaler_unscale(const scaler_values *self, double factor);

/* scaler_format.c: the saved form, which docs/mixed-precision.md describes. */
enum { SCALER_SAVED_BYTES = 88 };
void scaler_save(const scaler_values *self, unsigned char out[SCALER_SAVED_BYTES]);
ddp_status scaler_load(scaler_values *self, const unsigned char *in, size_t bytes);

#endif
