#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void text_copy(char *target, size_t capacity, const char *source) {
    size_t length = strnlen(source, capacity - 1);
    memcpy(target, source, length);
    target[length] = '\0';
}

static size_t without_partial_character(const char *text, size_t length) {
    size_t start = length;
    while (start > 0 && ((unsigned char)text[start - 1] & 0xC0) == 0x80) start--;
    if (start == 0) return length;
    unsigned char lead = (unsigned char)text[start - 1];
    size_t needed = 1U + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0);
    return length - (start - 1) < needed ? start - 1 : length;
}

void text_copy_printable(char *target, size_t capacity, const char *source) {
    text_copy(target, capacity, source);
    target[without_partial_character(target, strlen(target))] = '\0';
    for (char *at = target; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == 0x7F) *at = '?';
    }
}

void text_append(char *target, size_t capacity, const char *format, ...) {
    size_t used = strlen(target);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(target + used, capacity - used, format, arguments);
    va_end(arguments);
}

void text_append_ranks(char *target, size_t capacity, const bool *chosen, int size) {
    enum { MOST_RUNS = 12 }; /* leaves room in a message for the remedy */
    int count = 0;
    for (int rank = 0; rank < size; rank++) count += chosen[rank];
    text_append(target, capacity, count == 1 ? "rank" : "ranks");

    int runs = 0;
    for (int first = 0; first < size; first++) {
        if (!chosen[first]) continue;
        if (runs == MOST_RUNS) {
            text_append(target, capacity, " and %d more", count);
            return;
        }
        int last = first;
        while (last + 1 < size && chosen[last + 1]) last++;
        text_append(target, capacity, runs++ ? ", %d" : " %d", first);
        if (last > first) text_append(target, capacity, "-%d", last);
        count -= last - first + 1;
        first = last;
    }
}

bool text_to_integer(const char *text, int64_t least, int64_t most, int64_t *value) {
    if (text[0] != '-' && (text[0] < '0' || text[0] > '9')) return false;
    char *end = NULL;
    errno = 0;
    long long parsed = strtoll(text, &end, 10);
    if (errno != 0 || *end != '\0' || parsed < least || parsed > most) return false;
    *value = parsed;
    return true;
}
