#include <stdio.h>

#include "commands.h"
#include "ddp_abi.h"
#include "messages.h"
#include "options.h"

static void print_setting(const ddp_setting *setting) {
    const char *fallback = *setting->default_value ? setting->default_value : "none";
    if (setting->value) {
        char shown[1024];
        snprintf(shown, sizeof shown, "%s", setting->value);
        make_printable(shown);
        printf("  %s = %s (default: %s)\n", setting->name, shown, fallback);
    } else {
        printf("  %s is not set (default: %s)\n", setting->name, fallback);
    }
    printf("      %s\n", setting->meaning);
}

static void print_devices(void) {
    ddp_device_info info = {.struct_size = sizeof info};
    if (ddp_get_device_info(DDP_DEVICE_CUDA, &info) != DDP_OK) give_up("%s", ddp_last_error());
    printf("\nGPUs        %d\n", info.device_count);
    printf("  driver    %s\n  kernels   %s\n  NCCL      %s\n", info.driver, info.kernels,
           info.transport);
}

int command_info(char **arguments) {
    messages_set_speaker("ddp info");
    cli_syntax syntax = {
        .introduction = "Usage: ddp info\n\n"
                        "Shows the library's version, kernels, transports, GPUs and settings.\n"
                        "Exits with 1 if a setting is malformed.\n"};
    options_parse(&syntax, arguments);

    int32_t version = ddp_version();
    printf("version     %d.%d.%d\n", version / 1000000, version / 1000 % 1000, version % 1000);
    ddp_info info = {.struct_size = sizeof info};
    char problem[1024] = "";
    if (ddp_get_info(&info) == DDP_OK) {
        printf("kernels     %s (available: %s)\n", info.kernels, info.available_kernels);
        printf("transports  %s\n", info.transports);
        puts(info.capabilities & DDP_CAPABILITY_UCX
                 ? "UCX         found"
                 : "UCX         not found. Only InfiniBand and RoCE need it: install libucx0, or "
                   "set LIBDDP_UCX_LIBRARY");
        print_devices();
    } else {
        snprintf(problem, sizeof problem, "%s", ddp_last_error());
    }

    puts("\nsettings");
    for (int32_t i = 0; i < ddp_setting_count(); i++) {
        ddp_setting setting = {.struct_size = sizeof setting};
        if (ddp_get_setting(i, &setting) != DDP_OK) give_up("%s", ddp_last_error());
        print_setting(&setting);
    }
    if (!*problem) return 0;
    fflush(stdout);
    complain("%s", problem);
    return 1;
}
