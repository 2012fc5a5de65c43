/* The subcommands. Each takes the arguments after its name, null-terminated, and returns the
 * process's exit code. */
#ifndef DDP_CLI_COMMANDS_H
#define DDP_CLI_COMMANDS_H

int command_run(char **arguments);
int command_serve(char **arguments);
int command_bench(char **arguments);
int command_doctor(char **arguments);
int command_info(char **arguments);

#endif
