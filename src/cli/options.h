/* Command-line options. Every function here exits through usage_error on bad input. */
#ifndef DDP_CLI_OPTIONS_H
#define DDP_CLI_OPTIONS_H

#include <stdbool.h>

typedef struct cli_option {
    const char *name;        /* "--ranks" */
    char letter;             /* 'n', or 0 */
    const char *placeholder; /* "N"; null for a flag */
    const char *meaning;
    const char *value; /* the default or null, until parsing; a flag that is given gets "" */
} cli_option;

/* For an option that users know from elsewhere. */
typedef struct cli_hint {
    const char *word, *advice;
} cli_hint;

typedef struct cli_syntax {
    const char *introduction;
    const char *closing;
    cli_option *options;
    int option_count;
    bool takes_operands;
    const cli_hint *hints; /* null, or ended by one without a word */
} cli_syntax;

/* Fills in the values and returns the operands, which start at the first word that is no option.
 * Exits after --help. */
char **options_parse(const cli_syntax *syntax, char **arguments);

long option_integer(const cli_option *option, long least, long most);
double option_seconds(const cli_option *option);

/* The index of the value among the null-terminated choices. */
int option_choice(const cli_option *option, const char *const *choices);

#endif
