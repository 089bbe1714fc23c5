/* `mach devices`: the devices that can run a model, beginning with the one that `--device auto` takes. */
#include <stdio.h>

#include "backend/backend.h"
#include "base/progress.h"
#include "cli/command.h"

mach_status command_devices(const cli_options *options, mach_error *err) {
    static const char *const names[] = {"cuda", "vulkan", "cpu"};
    device_info found[1 + COUNT_OF(names)];
    TRY(backend_probe("auto", &found[0], err));
    size_t count = 1;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        count +=
            strcmp(names[i], found[0].device) != 0 && backend_probe(names[i], &found[count], NULL) == MACH_OK;

    fputs(options->json ? "{\"devices\":[" : "DEVICE       FREE\n", stdout);
    for (const device_info *d = found; d < found + count; d++)
        if (options->json)
            printf("%s{\"name\":\"%s\",\"free_bytes\":%zu}", d > found ? "," : "", d->device, d->memory_free);
        else
            printf("%-7s %9s\n", d->device, bytes_text(d->memory_free).text);
    if (options->json) puts("]}");
    return MACH_OK;
}
