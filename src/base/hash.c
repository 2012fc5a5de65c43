#include "base/hash.h"

enum { LANES = 4, STRIDE = LANES * sizeof(uint64_t) };

uint64_t hash_block(const void *data, size_t bytes) {
    const char *at = data;
    uint64_t lanes[LANES] = {1, 2, 3, bytes};
    size_t done = 0;
    for (; bytes - done >= STRIDE; done += STRIDE) {
        for (size_t lane = 0; lane < LANES; lane++) {
            uint64_t word;
            memcpy(&word, at + done + lane * sizeof word, sizeof word);
            lanes[lane] = hash_word(lanes[lane], word);
        }
    }
    uint64_t hash = done < bytes ? hash_bytes(HASH_START, at + done, bytes - done) : HASH_START;
    for (size_t lane = 0; lane < LANES; lane++) hash = hash_word(hash_word(hash, lanes[lane]), 0);
    return hash;
}
