/* A custom call for XLA that only copies its leaves: the least that any library's call costs. */
#include <string.h>

#include "../../adapters/jax/handlers/xla_api.h"

xla_error *copy_leaves(const xla_frame *frame);

/* Its one attribute has each leaf's bytes. */
xla_error *copy_leaves(const xla_frame *frame) {
    if (frame->extensions && frame->extensions->type == XLA_EXTENSION_METADATA) {
        xla_metadata *answer = ((xla_metadata_extension *)frame->extensions)->metadata;
        answer->version =
            (xla_version){sizeof(xla_version), NULL, XLA_VERSION_MAJOR, XLA_VERSION_MINOR};
        answer->traits = 0;
        return NULL;
    }
    const xla_array *sizes = frame->attributes.values[0];
    const int64_t *bytes = sizes->data;
    for (size_t i = 0; i < sizes->count; i++)
        memcpy(frame->results.buffers[i]->data, frame->operands.buffers[i]->data, (size_t)bytes[i]);
    return NULL;
}
