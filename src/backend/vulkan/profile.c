/* Times each phase of the queue's work: the shaders between two barriers. */
#include <stdlib.h>

#include "backend/vulkan/device.h"

enum { MAX_PHASES = 8192 /* between two waits */, MAX_KINDS = 64, NAME_BYTES = 128 };

/* All the phases that have the same shaders and grids. */
typedef struct phase_kind {
    char name[NAME_BYTES];
    double nanoseconds;
    long count;
} phase_kind;

typedef struct profile {
    VkQueryPool pool; /* a time before the first phase, and one after each */
    uint64_t times[MAX_PHASES + 1];
    int kind_of[MAX_PHASES]; /* each phase's index in `kinds` */
    int phases;
    char name[NAME_BYTES]; /* of the open phase */
    phase_kind kinds[MAX_KINDS];
    int kind_count;
} profile;

mach_status vulkan_open_profile(vulkan *vk, mach_err *err) {
    if (!vk->properties.limits.timestampComputeAndGraphics)
        return FAIL(err, MACH_ERR_UNSUPPORTED, "the %s has no timestamps", vk->properties.deviceName);
    if (!(vk->profile = calloc(1, sizeof *vk->profile))) return FAIL_MEMORY(err);
    VkQueryPoolCreateInfo info = {VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                  .queryType = VK_QUERY_TYPE_TIMESTAMP, .queryCount = MAX_PHASES + 1};
    mach_status status = vulkan_check(vk, vk->vkCreateQueryPool(vk->device, &info, NULL, &vk->profile->pool),
                                      "keep time", err);
    if (status != MACH_OK) vulkan_close_profile(vk);
    return status;
}

void vulkan_close_profile(vulkan *vk) {
    if (vk->profile) vk->vkDestroyQueryPool(vk->device, vk->profile->pool, NULL);
    free(vk->profile);
    vk->profile = NULL;
}

void vulkan_profile_dispatch(vulkan *vk, VkCommandBuffer commands, const shader *s, grid groups) {
    profile *p = vk->profile;
    size_t used = strlen(p->name);
    if (p->phases == 0 && used == 0) {
        vk->vkCmdResetQueryPool(commands, p->pool, 0, MAX_PHASES + 1);
        vk->vkCmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, p->pool, 0);
    }
    snprintf(p->name + used, NAME_BYTES - used, "%s%s %ux%ux%u", used ? " + " : "", s->name, groups.x,
             groups.y, groups.z);
}

void vulkan_profile_barrier(vulkan *vk, VkCommandBuffer commands) {
    profile *p = vk->profile;
    int kind = 0;
    while (kind < p->kind_count && strcmp(p->kinds[kind].name, p->name) != 0) kind++;
    if (p->name[0] && p->phases < MAX_PHASES && kind < MAX_KINDS) {
        memcpy(p->kinds[kind].name, p->name, NAME_BYTES);
        p->kind_count = MAX(p->kind_count, kind + 1);
        p->kind_of[p->phases++] = kind;
        vk->vkCmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, p->pool, p->phases);
    }
    p->name[0] = 0;
}

void vulkan_profile_collect(vulkan *vk) {
    profile *p = vk->profile;
    if (p->phases > 0 &&
        vk->vkGetQueryPoolResults(vk->device, p->pool, 0, p->phases + 1, sizeof p->times, p->times,
                                  sizeof *p->times, VK_QUERY_RESULT_64_BIT) == VK_SUCCESS)
        for (int i = 0; i < p->phases; i++) {
            phase_kind *kind = &p->kinds[p->kind_of[i]];
            kind->nanoseconds +=
                (double)(p->times[i + 1] - p->times[i]) * vk->properties.limits.timestampPeriod;
            kind->count++;
        }
    p->phases = 0;
}

void vulkan_profile_print(vulkan *vk, FILE *out, int steps) {
    profile *p = vk->profile;
    double total = 0;
    for (int i = 0; i < p->kind_count; i++) total += p->kinds[i].nanoseconds;
    for (const phase_kind *k = p->kinds; k < p->kinds + p->kind_count; k++)
        fprintf(out, "  %5.1f%% %6.0f x %8.1f us  %s\n", 100 * k->nanoseconds / total,
                (double)k->count / steps, k->nanoseconds / 1e3 / (double)MAX(k->count, 1), k->name);
    fprintf(out, "  %.3f ms a step on the GPU\n", total / 1e6 / steps);
}
