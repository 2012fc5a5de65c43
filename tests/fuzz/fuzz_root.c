/* Rank 0's whole side of a join. Each guest is a flag for "local", a 16-bit length and its bytes.
 */
#include "fuzz.h"
#include "scripted_network.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    for (size_t at = 3; at <= size; at += 3) {
        size_t length = data[at - 2] | (size_t)data[at - 1] << 8;
        if (length > size - at) length = size - at;
        script_add_rank(data + at, length, data[at - 3] & 1);
        at += length;
    }
    fuzz_join(0, exchange_as_root);
    return 0;
}
