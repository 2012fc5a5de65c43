#include "options.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "messages.h"

static void print_option(const cli_option *option) {
    char letter[] = {'-', option->letter, ',', '\0'};
    char spelling[64];
    snprintf(spelling, sizeof spelling, "%s %s", option->name,
             option->placeholder ? option->placeholder : "");
    printf("  %3s %-21s %s\n", option->letter ? letter : "", spelling, option->meaning);
    if (option->value) printf("%28sDefault: %s\n", "", option->value);
}

_Noreturn static void show_help(const cli_syntax *syntax) {
    printf("%s\nOptions:\n", syntax->introduction);
    for (int i = 0; i < syntax->option_count; i++) print_option(&syntax->options[i]);
    print_option(&(cli_option){.name = "--help", .letter = 'h', .meaning = "Show this text."});
    if (syntax->closing) printf("\n%s", syntax->closing);
    exit(0);
}

/* Finds the option in "--name", "--name=VALUE", "-l" or "-lVALUE". */
static cli_option *find_option(const cli_syntax *syntax, const char *word, const char **attached) {
    size_t name_length = strcspn(word, "=");
    for (int i = 0; i < syntax->option_count; i++) {
        cli_option *option = &syntax->options[i];
        if (strlen(option->name) == name_length && strncmp(word, option->name, name_length) == 0) {
            *attached = word[name_length] ? word + name_length + 1 : NULL;
            return option;
        }
        if (word[1] == option->letter && (!word[2] || isdigit((unsigned char)word[2]))) {
            *attached = word[2] ? word + 2 : NULL;
            return option;
        }
    }
    for (const cli_hint *hint = syntax->hints; hint && hint->word; hint++) {
        if (strlen(hint->word) == name_length && strncmp(word, hint->word, name_length) == 0)
            usage_error("%s is not an option. %s", word, hint->advice);
    }
    usage_error("%s is not an option.", word);
}

char **options_parse(const cli_syntax *syntax, char **arguments) {
    while (*arguments && (*arguments)[0] == '-' && (*arguments)[1]) {
        const char *word = *arguments++;
        if (strcmp(word, "--") == 0) break;
        if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) show_help(syntax);
        const char *value = NULL;
        cli_option *option = find_option(syntax, word, &value);
        if (!option->placeholder) {
            if (value) usage_error("%s takes no value.", option->name);
            value = "";
        } else if (!value) {
            if (!*arguments) usage_error("write %s %s.", word, option->placeholder);
            value = *arguments++;
        }
        option->value = value;
    }
    if (*arguments && !syntax->takes_operands) usage_error("%s is not an option.", *arguments);
    return arguments;
}

long option_integer(const cli_option *option, long least, long most) {
    char *end = NULL;
    errno = 0;
    long number = strtol(option->value, &end, 10);
    if (end == option->value || *end || errno || number < least || number > most) {
        usage_error("%s is \"%s\". Give a whole number from %ld to %ld.", option->name,
                    option->value, least, most);
    }
    return number;
}

double option_seconds(const cli_option *option) {
    char *end = NULL;
    double seconds = strtod(option->value, &end);
    if (end == option->value || *end || !isfinite(seconds) || seconds < 0) {
        usage_error("%s is \"%s\". Give a number of seconds, 0 or more.", option->name,
                    option->value);
    }
    return seconds;
}

int option_choice(const cli_option *option, const char *const *choices) {
    char list[256] = "";
    for (int i = 0; choices[i]; i++) {
        if (strcmp(option->value, choices[i]) == 0) return i;
        size_t used = strlen(list);
        snprintf(list + used, sizeof list - used, "%s%s", i ? ", " : "", choices[i]);
    }
    usage_error("%s is \"%s\". Give one of: %s.", option->name, option->value, list);
}
