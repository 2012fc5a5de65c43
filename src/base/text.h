/* Bounded strings. Each function truncates, and leaves its target terminated. */
#ifndef DDP_BASE_TEXT_H
#define DDP_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Reads at most capacity - 1 bytes, so the source may be a peer's unterminated field. */
void text_copy(char *target, size_t capacity, const char *source);

/* As text_copy, with control characters replaced: for text from users or peers that is shown in a
 * message. Never ends in the middle of a UTF-8 character. */
void text_copy_printable(char *target, size_t capacity, const char *source);

void text_append(char *target, size_t capacity, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Appends "rank 3" or "ranks 0-2, 5" for the entries of `chosen` that are true. */
void text_append_ranks(char *target, size_t capacity, const bool *chosen, int size);

/* A decimal integer that fills the whole text and lies in [least, most]. */
bool text_to_integer(const char *text, int64_t least, int64_t most, int64_t *value);

#endif
