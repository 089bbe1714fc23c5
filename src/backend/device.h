/* The device table: every kind of device that Mach knows, in order of preference, and what each can do. Other
 * code asks a device for a capability, and never for its name.
 *
 * To add a device, write its `probe` and `open`, give it a row in device.c, and add its name to DEVICE_NAMES.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"

#define DEVICE_NAMES                                                                                         \
    "auto|cpu|cuda|metal|vulkan|reference" /* for help texts; a test holds it to the table                   \
                                            */

struct backend;
struct backend_options;

typedef struct device_type device_type;

/* A device of this machine, as a probe found it. */
typedef struct device_info {
    const device_type *type;
    char hardware[96]; /* for people: "NVIDIA H100 80GB HBM3" */
    char driver[96];   /* for people: its version, or the CPU's instruction set */
    /* Differs wherever the device could round differently, so it names the hardware and the driver's exact
     * version. The disk cache is keyed by it. */
    char arithmetic_id[384];
    size_t memory_free;
    size_t driver_bytes;   /* that a GPU's driver takes for this process, besides memory_free */
    size_t pinnable_bytes; /* of host memory that a GPU could read weights from: see placement.h */
    bool shares_host_memory;
    bool is_capped; /* memory_free is less than is free, at the user's wish */
} device_info;

typedef struct device_query {
    bool by_name;    /* the user chose this device, so a software renderer will do */
    const char *isa; /* of the CPU's kernels; NULL for the best */
} device_query;

struct device_type {
    const char *name;  /* as users type it: "cuda" */
    const char *label; /* in a sentence: "CUDA" */

    /* Fills all of `out` but its type, or fails with MACH_ERR_NOT_FOUND and the reason. */
    mach_status (*probe)(const device_query *query, device_info *out, mach_err *err);

    /* Makes a back end that has only its `ops`. backend_create goes on to measure a model with it, which
     * takes no device memory, and so serves as the estimate. `options` has its defaults filled in. */
    mach_status (*open)(const struct backend_options *options, struct backend **out, mach_err *err);

    const char *build_needs; /* what to install, if this build lacks the two functions above */

    /* Whether the machine has hardware for it, whatever the build and the drivers. NULL if only a probe can
     * tell. */
    bool (*has_hardware)(void);
    const char *hardware; /* after "this machine has no": "NVIDIA GPU" */

    bool is_gpu;
    bool is_reference;       /* slow and exact: `auto` never takes it */
    bool copies_weights;     /* once it is loaded, a step reads nothing from the mapped files */
    bool embeds_on_host;     /* a GPU for which the host looks tokens up, so that it holds no embedding */
    bool draft_pays;         /* a draft model is measured to speed decoding up, so it is worth a download */
    bool encodes_trellis;    /* it has kernels for the converter's search and matmuls */
    size_t kv_element_bytes; /* of the KV cache */
};

extern const device_type device_table[];
extern const int device_count;

/* Looks for a device of one type. */
mach_status device_type_probe(const device_type *type, const device_query *query, device_info *out,
                              mach_err *err);

/* The device as a process finds it that may take `bytes` of a GPU, its driver's share included. 0 is no cap.
 */
device_info device_capped(const device_info *device, size_t bytes);

/* For a probe: the host's free memory, less what must stay pageable. */
size_t device_pinnable_memory(void);

/* Below, `name` is a device's, or "auto" or NULL for the best that this machine has. An unknown name, like an
 * absent device, fails with MACH_ERR_NOT_FOUND. */

/* Sets `*out` to NULL for "auto". */
mach_status device_find(const char *name, const device_type **out, mach_err *err);

mach_status device_probe(const char *name, device_info *out, mach_err *err);

typedef struct device_choice {
    const char *name;
    const char *isa;         /* as in device_query */
    const device_type *lost; /* NULL, or a GPU that failed in use: `auto` then begins after it */
} device_choice;

/* Calls `attempt` on the named device; or on each that `auto` may take, best first, until a call succeeds.
 * The log says why a device was passed over. The failure returned is the last. */
typedef mach_status device_attempt(void *context, const device_info *device, mach_err *err);
mach_status device_choose(device_choice choice, device_attempt *attempt, void *context, mach_err *err);

/* The devices that `auto` may take, best first, and how many they are. The CPU is always the last. */
enum { MAX_DEVICE_TYPES = 8 };
int device_list(device_info out[MAX_DEVICE_TYPES]);
