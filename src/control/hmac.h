/* SHA-256 (FIPS 180-4) and HMAC over it (RFC 2104). */
#ifndef DDP_CONTROL_HMAC_H
#define DDP_CONTROL_HMAC_H

#include <stdbool.h>
#include <stddef.h>

enum { DIGEST_BYTES = 32 };

typedef struct digest {
    unsigned char bytes[DIGEST_BYTES];
} digest;

digest hmac_sha256(const void *key, size_t key_bytes, const void *data, size_t bytes);

/* Takes the same time wherever they differ. */
bool digest_equal(const digest *one, const digest *other);

#endif
