/* A scaler's saved form. Released versions must stay loadable: a change needs a new version. */
#include <inttypes.h>
#include <string.h>

#include "base/hash.h"
#include "base/status.h"
#include "train/scaler.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the form is little-endian");

typedef struct {
    char magic[4];
    uint32_t version;
    double scale, growth_factor, backoff_factor, min_scale, max_scale;
    int64_t growth_interval, good_steps, overflows;
    int32_t hysteresis, is_static;
    uint64_t checksum; /* of all before it */
} saved;

_Static_assert(sizeof(saved) == SCALER_SAVED_BYTES, "the form has no padding");

enum { VERSION = 1 };
static const char magic[4] = {'D', 'D', 'P', 'S'};
static const char function[] = "ddp_scaler_load";

static uint64_t checksum_of(const saved *form) {
    return hash_bytes(HASH_START, form, offsetof(saved, checksum));
}

void scaler_save(const scaler_values *self, unsigned char out[SCALER_SAVED_BYTES]) {
    const ddp_scaler_state *state = &self->state;
    saved form = {.version = VERSION,
                  .scale = self->scale,
                  .growth_factor = state->growth_factor,
                  .backoff_factor = state->backoff_factor,
                  .min_scale = state->min_scale,
                  .max_scale = state->max_scale,
                  .growth_interval = state->growth_interval,
                  .good_steps = state->good_steps,
                  .overflows = state->overflows,
                  .hysteresis = state->hysteresis,
                  .is_static = state->is_static};
    memcpy(form.magic, magic, sizeof magic);
    form.checksum = checksum_of(&form);
    memcpy(out, &form, sizeof form);
}

static ddp_status check_frame(const saved *form, size_t bytes) {
    if (bytes < offsetof(saved, scale) || memcmp(form->magic, magic, sizeof magic) != 0) {
        return status_fail(
            DDP_ERROR_ARGUMENT,
            "%s: the magic \"DDPS\" and a version are missing. Pass what ddp_scaler_save wrote.",
            function);
    }
    if (form->version != VERSION) {
        return status_fail(
            DDP_ERROR_UNSUPPORTED,
            "%s: version is %" PRIu32
            ", but this libddp reads only %d. Upgrade it, unless the state is damaged.",
            function, form->version, VERSION);
    }
    if (bytes == sizeof *form) return DDP_OK;
    return status_fail(
        DDP_ERROR_ARGUMENT,
        "%s: the length is %zu bytes, but version %d has %zu. Pass all that ddp_scaler_save wrote.",
        function, bytes, VERSION, sizeof *form);
}

ddp_status scaler_load(scaler_values *self, const unsigned char *in, size_t bytes) {
    saved form = {0};
    if (bytes > 0) memcpy(&form, in, bytes < sizeof form ? bytes : sizeof form);
    const scaler_values wanted = {form.scale,
                                  {.struct_size = sizeof wanted.state,
                                   .growth_factor = form.growth_factor,
                                   .backoff_factor = form.backoff_factor,
                                   .min_scale = form.min_scale,
                                   .max_scale = form.max_scale,
                                   .growth_interval = form.growth_interval,
                                   .good_steps = form.good_steps,
                                   .overflows = form.overflows,
                                   .hysteresis = form.hysteresis,
                                   .is_static = form.is_static}};
    /* The fields come before the checksum, since their names say more. */
    scaler_values loaded;
    ddp_status status = check_frame(&form, bytes);
    if (status == DDP_OK) status = scaler_assign(&loaded, wanted, function);
    if (status != DDP_OK) return status;
    if (form.checksum != checksum_of(&form)) {
        return status_fail(
            DDP_ERROR_ARGUMENT,
            "%s: the checksum is wrong, so the state is damaged. Load another checkpoint.",
            function);
    }
    *self = loaded;
    return DDP_OK;
}
