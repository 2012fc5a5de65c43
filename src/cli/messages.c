#include "messages.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static const char *speaker = "ddp";

void messages_set_speaker(const char *name) { speaker = name; }

void make_printable(char *text) {
    for (; *text; text++) {
        if (iscntrl((unsigned char)*text)) *text = *text == '\n' ? ' ' : '?';
    }
}

__attribute__((format(printf, 1, 0))) static void say(const char *format, va_list values) {
    char line[2048];
    vsnprintf(line, sizeof line, format, values);
    make_printable(line);
    fprintf(stderr, "%s: %s\n", speaker, line);
}

void complain(const char *format, ...) {
    va_list values;
    va_start(values, format);
    say(format, values);
    va_end(values);
}

void show(const char *format, ...) {
    char line[2048];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    make_printable(line);
    puts(line);
    fflush(stdout);
}

void give_up(const char *format, ...) {
    va_list values;
    va_start(values, format);
    say(format, values);
    va_end(values);
    exit(1);
}

void usage_error(const char *format, ...) {
    va_list values;
    va_start(values, format);
    say(format, values);
    va_end(values);
    fprintf(stderr, "See `%s --help`.\n", speaker);
    exit(EXIT_USAGE);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) give_up("there is not enough memory for %zu items of %zu bytes.", count, size);
    return memory;
}
