/* What the command says. */
#ifndef DDP_CLI_MESSAGES_H
#define DDP_CLI_MESSAGES_H

#include <stddef.h>

enum { EXIT_USAGE = 2 };

/* Names the speaker of later messages, such as "ddp run". */
void messages_set_speaker(const char *name);

/* One line on standard error, in one write, with control characters made harmless. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Likewise, on standard output and without the speaker. */
void show(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Complains and exits with 1. */
_Noreturn void give_up(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Complains, points to --help and exits with EXIT_USAGE. */
_Noreturn void usage_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Zeroed memory for free(); gives up if there is none. */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));

/* Replaces control characters, which could forge a line or drive the terminal. */
void make_printable(char *text);

#endif
