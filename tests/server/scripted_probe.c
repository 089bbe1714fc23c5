/* In `mach-scripted`, the commands take the device for the one that MACH_TEST_DEVICE names. The model still
 * runs where --device says.
 *
 * With MACH_TEST_FREE="G C", the machine has a GPU with G bytes free, which is the CPU in all else, and the
 * CPU with C. "G H C" gives it a second GPU. */
#include <stdlib.h>
#include <string.h>

#include "backend/device.h"

enum { MAX_GPUS = 2 };

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names
mach_status __real_device_probe(const char *device, device_info *out, mach_err *err);
int __real_device_list(device_info out[MAX_DEVICE_TYPES]);
mach_status __real_device_choose(device_choice choice, device_attempt *attempt, void *context, mach_err *err);

int __wrap_device_list(device_info out[MAX_DEVICE_TYPES]) {
    static const char *const names[MAX_GPUS][2] = {{"scripted", "Scripted"}, {"second", "Second"}};
    static device_type gpus[MAX_GPUS];
    const int count = __real_device_list(out);
    char *sizes = getenv("MACH_TEST_FREE");
    if (!sizes) return count;
    const device_info cpu = out[count - 1];
    for (int i = 0;; i++) {
        out[i] = cpu;
        out[i].memory_free = strtoull(sizes, &sizes, 10);
        if (!*sizes || i == MAX_GPUS) return i + 1;
        out[i].type = &gpus[i];
        if (gpus[i].name) continue; /* an engine may be reading it */
        gpus[i] = *cpu.type;
        gpus[i].name = names[i][0];
        gpus[i].label = names[i][1];
        gpus[i].is_gpu = true;
    }
}

mach_status __wrap_device_choose(device_choice choice, device_attempt *attempt, void *context,
                                 mach_err *err) {
    if (!getenv("MACH_TEST_FREE")) return __real_device_choose(choice, attempt, context, err);
    device_info devices[MAX_DEVICE_TYPES];
    const int count = __wrap_device_list(devices);
    int first = 0;
    for (int i = 0; i < count; i++) {
        if (choice.name && strcmp(choice.name, devices[i].type->name) == 0)
            return attempt(context, &devices[i], err);
        if (devices[i].type == choice.lost) first = i + 1;
    }
    mach_status status = MACH_ERR_NOT_FOUND;
    for (int i = first; i < count && status != MACH_OK; i++) status = attempt(context, &devices[i], err);
    return status;
}

mach_status __wrap_device_probe(const char *device, device_info *out, mach_err *err) {
    const char *pretended = getenv("MACH_TEST_DEVICE");
    TRY(__real_device_probe(device, out, err));
    return pretended ? device_find(pretended, &out->type, err) : MACH_OK;
}
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)
