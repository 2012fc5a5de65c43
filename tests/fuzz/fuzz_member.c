/* Another rank's whole side of a join. The input is what rank 0 sends. */
#include "fuzz.h"
#include "scripted_network.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    script_add_rank(data, size, true);
    fuzz_join(1, exchange_as_member);
    return 0;
}
