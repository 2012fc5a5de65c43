#include "control/hmac.h"

#include <stdint.h>
#include <string.h>

enum { BLOCK_BYTES = 64, ROUNDS = 64, WORDS = 8 };

/* The first 32 bits after the point of the first primes' square roots, and of their cube roots. */
static const uint32_t initial_state[WORDS] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                              0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
static const uint32_t round_constants[ROUNDS] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

typedef struct {
    uint32_t state[WORDS];
    uint64_t length;
    unsigned char block[BLOCK_BYTES];
} sha256;

static uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

static void expand_block(const unsigned char *block, uint32_t schedule[ROUNDS]) {
    for (int i = 0; i < BLOCK_BYTES / 4; i++, block += 4) {
        schedule[i] = (uint32_t)block[0] << 24 | (uint32_t)block[1] << 16 |
                      (uint32_t)block[2] << 8 | block[3];
    }
    for (int i = BLOCK_BYTES / 4; i < ROUNDS; i++) {
        uint32_t far = schedule[i - 15], near = schedule[i - 2];
        schedule[i] = schedule[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) +
                      schedule[i - 7] + (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
}

static void compress(sha256 *self) {
    uint32_t schedule[ROUNDS];
    expand_block(self->block, schedule);
    enum { A, B, C, D, E, F, G, H };
    uint32_t v[WORDS];
    memcpy(v, self->state, sizeof v);
    for (int i = 0; i < ROUNDS; i++) {
        uint32_t choice = (v[E] & v[F]) ^ (~v[E] & v[G]);
        uint32_t majority = (v[A] & v[B]) ^ (v[A] & v[C]) ^ (v[B] & v[C]);
        uint32_t first = v[H] + (rotate(v[E], 6) ^ rotate(v[E], 11) ^ rotate(v[E], 25)) + choice +
                         round_constants[i] + schedule[i];
        uint32_t second = (rotate(v[A], 2) ^ rotate(v[A], 13) ^ rotate(v[A], 22)) + majority;
        memmove(v + 1, v, sizeof v - sizeof *v);
        v[E] += first;
        v[A] = first + second;
    }
    for (int i = 0; i < WORDS; i++) self->state[i] += v[i];
}

static void absorb(sha256 *self, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        self->block[self->length++ % BLOCK_BYTES] = ((const unsigned char *)data)[i];
        if (self->length % BLOCK_BYTES == 0) compress(self);
    }
}

static digest hash_two(const void *head, size_t head_bytes, const void *tail, size_t tail_bytes) {
    sha256 self = {0};
    memcpy(self.state, initial_state, sizeof self.state);
    absorb(&self, head, head_bytes);
    absorb(&self, tail, tail_bytes);

    unsigned char bits[8];
    for (int i = 0; i < 8; i++) bits[i] = (unsigned char)(self.length * 8 >> (56 - 8 * i));
    absorb(&self, "\x80", 1);
    while (self.length % BLOCK_BYTES != BLOCK_BYTES - sizeof bits) absorb(&self, "", 1);
    absorb(&self, bits, sizeof bits);

    digest result;
    for (int i = 0; i < DIGEST_BYTES; i++) {
        result.bytes[i] = (unsigned char)(self.state[i / 4] >> (24 - 8 * (i % 4)));
    }
    return result;
}

digest hmac_sha256(const void *key, size_t key_bytes, const void *data, size_t bytes) {
    enum { INNER = 0x36, OUTER = 0x5C };
    unsigned char pad[BLOCK_BYTES] = {0};
    if (key_bytes > BLOCK_BYTES) {
        digest shortened = hash_two(key, key_bytes, NULL, 0);
        memcpy(pad, shortened.bytes, DIGEST_BYTES);
    } else {
        memcpy(pad, key, key_bytes);
    }
    for (int i = 0; i < BLOCK_BYTES; i++) pad[i] ^= INNER;
    digest inner = hash_two(pad, sizeof pad, data, bytes);
    for (int i = 0; i < BLOCK_BYTES; i++) pad[i] ^= INNER ^ OUTER;
    return hash_two(pad, sizeof pad, inner.bytes, DIGEST_BYTES);
}

bool digest_equal(const digest *one, const digest *other) {
    volatile unsigned difference = 0;
    for (int i = 0; i < DIGEST_BYTES; i++) difference |= one->bytes[i] ^ other->bytes[i];
    return difference == 0;
}
