/* What users are told when Vulkan falls short, and what `auto` does then.
 *
 * The linker routes the back end's dlsym through this file, which hands out the real driver's functions but
 * for a few that misbehave on request. */
#include <stdlib.h>

#include "backend/harness.h"
#include "backend/vulkan/device.h"
#include "backend/vulkan/layer_settings.h"
#include "checkpoint/draft.h"
#include "engine/memory_plan.h"

/* What the driver pretends. */
typedef struct pretence {
    bool no_loader;
    bool no_devices;
    bool software;
    bool no_int64;
    bool small_heap;
    bool out_of_memory;
    bool discrete; /* with a heap in host memory, and a type of its own memory that the host sees */
    bool cannot_pin;
    bool lost;
    bool wrong_shaders;
    uint32_t moltenvk;      /* its version, or 0 */
    uint32_t driver_update; /* added to the version */
} pretence;

static pretence pretend;
static PFN_vkGetInstanceProcAddr real_find;
static vulkan real;    /* only its functions */
static bool fast_math; /* as MoltenVK would have it, in the last instance */

static VkResult list_extensions(const char *layer, uint32_t *count, VkExtensionProperties *all) {
    VkResult result = ((PFN_vkEnumerateInstanceExtensionProperties)real_find(
        NULL, "vkEnumerateInstanceExtensionProperties"))(layer, count, all);
    if (pretend.moltenvk) all[(*count)++] = (VkExtensionProperties){VK_EXT_LAYER_SETTINGS_EXTENSION_NAME, 2};
    return result;
}

/* Takes MoltenVK's settings out, since the real driver may not know the extension. */
static VkResult create_instance(const VkInstanceCreateInfo *given, const VkAllocationCallbacks *callbacks,
                                VkInstance *out) {
    VkInstanceCreateInfo info = *given;
    fast_math = true;
    if (pretend.moltenvk && info.pNext) {
        assert_string_equal(info.ppEnabledExtensionNames[--info.enabledExtensionCount],
                            "VK_EXT_layer_settings");
        const VkLayerSettingEXT *setting = ((const VkLayerSettingsCreateInfoEXT *)info.pNext)->pSettings;
        if (!strcmp(setting->pLayerName, "MoltenVK") &&
            !strcmp(setting->pSettingName, "MVK_CONFIG_FAST_MATH_ENABLED"))
            fast_math = *(const int32_t *)setting->pValues;
        info.pNext = NULL;
    }
    return ((PFN_vkCreateInstance)real_find(NULL, "vkCreateInstance"))(&info, callbacks, out);
}

static VkResult enumerate(VkInstance instance, uint32_t *count, VkPhysicalDevice *devices) {
    VkResult result = real.vkEnumeratePhysicalDevices(instance, count, devices);
    if (pretend.no_devices) *count = 0;
    return result;
}

static void describe(VkPhysicalDevice device, VkPhysicalDeviceProperties *out) {
    real.vkGetPhysicalDeviceProperties(device, out);
    out->deviceType = pretend.software ? VK_PHYSICAL_DEVICE_TYPE_CPU : VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    if (pretend.discrete) out->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    if (pretend.moltenvk) out->driverVersion = pretend.moltenvk;
    out->driverVersion += pretend.driver_update;
    snprintf(out->deviceName, sizeof out->deviceName,
             pretend.driver_update ? "GPU (LLVM 15, 256 bits)" : "Mock GPU");
}

/* As Intel's drivers do, it names wider subgroups than it runs, and has a fast integer dot product. */
static void describe_more(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *out) {
    real.vkGetPhysicalDeviceProperties2(device, out);
    VkPhysicalDeviceVulkan11Properties *more = out->pNext;
    for (VkBaseOutStructure *part = more->pNext; part; part = part->pNext) {
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES)
            more->subgroupSize *= 4;
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES)
            ((VkPhysicalDeviceShaderIntegerDotProductProperties *)part)
                ->integerDotProduct4x8BitPackedSignedAccelerated = VK_TRUE;
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES && pretend.moltenvk)
            ((VkPhysicalDeviceDriverProperties *)part)->driverID = VK_DRIVER_ID_MOLTENVK;
    }
}

static void list_features(VkPhysicalDevice device, VkPhysicalDeviceFeatures2 *out) {
    real.vkGetPhysicalDeviceFeatures2(device, out);
    if (pretend.no_int64) out->features.shaderInt64 = VK_FALSE;
}

enum { VISIBLE_TYPE, HOST_TYPE };
enum { HEAP_BYTES = 1 << 30 };
static uint32_t real_type; /* that stands for both */
static size_t host_bytes;  /* allocated as HOST_TYPE */

static void list_discrete_memory(VkPhysicalDeviceMemoryProperties2 *out) {
    const VkMemoryPropertyFlags visible =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    real_type = 0;
    while ((out->memoryProperties.memoryTypes[real_type].propertyFlags & visible) != visible) real_type++;
    out->memoryProperties = (VkPhysicalDeviceMemoryProperties){
        .memoryTypeCount = 2,
        .memoryTypes = {[VISIBLE_TYPE] = {visible | VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0},
                        [HOST_TYPE] = {visible, 1}},
        .memoryHeapCount = 2,
        .memoryHeaps = {{HEAP_BYTES, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}, {HEAP_BYTES, 0}}};
    VkPhysicalDeviceMemoryBudgetPropertiesEXT *budget = out->pNext;
    for (int i = 0; budget && i < 2; i++) budget->heapBudget[i] = budget->heapUsage[i] + HEAP_BYTES;
}

static void list_needs(VkDevice device, VkBuffer of, VkMemoryRequirements *out) {
    real.vkGetBufferMemoryRequirements(device, of, out);
    if (pretend.discrete) out->memoryTypeBits = 1 << VISIBLE_TYPE | 1 << HOST_TYPE;
}

static void list_memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2 *out) {
    real.vkGetPhysicalDeviceMemoryProperties2(device, out);
    if (pretend.discrete) list_discrete_memory(out);
    if (!pretend.small_heap) return;
    VkPhysicalDeviceMemoryBudgetPropertiesEXT *budget = out->pNext;
    out->memoryProperties.memoryHeapCount = 1;
    out->memoryProperties.memoryHeaps[0].size = DRIVER_RESERVE + 10000000;
    if (budget) budget->heapBudget[0] = budget->heapUsage[0] + out->memoryProperties.memoryHeaps[0].size;
}

static VkResult allocate_memory(VkDevice device, const VkMemoryAllocateInfo *info,
                                const VkAllocationCallbacks *callbacks, VkDeviceMemory *out) {
    const bool in_host = pretend.discrete && info->memoryTypeIndex == HOST_TYPE;
    if (pretend.out_of_memory || (in_host && pretend.cannot_pin)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    if (in_host) host_bytes += info->allocationSize;
    VkMemoryAllocateInfo passed = *info;
    if (pretend.discrete) passed.memoryTypeIndex = real_type;
    return real.vkAllocateMemory(device, &passed, callbacks, out);
}

static VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo *info, VkFence fence) {
    return pretend.lost ? VK_ERROR_DEVICE_LOST : real.vkQueueSubmit(queue, count, info, fence);
}

/* DeltaNet's norm gets a wrong epsilon, as from a driver that miscompiles one shader. */
static void push(VkCommandBuffer commands, VkPipelineLayout layout, VkShaderStageFlags stages,
                 uint32_t offset, uint32_t size, const void *values) {
    deltanet_args wrong;
    if (pretend.wrong_shaders && size == sizeof wrong) {
        wrong = *(const deltanet_args *)values;
        if (wrong.epsilon == 1e-6F) wrong.epsilon = 1;
        values = &wrong;
    }
    real.vkCmdPushConstants(commands, layout, stages, offset, size, values);
}

static PFN_vkVoidFunction find(VkInstance instance, const char *name) {
    if (!strcmp(name, "vkEnumerateInstanceExtensionProperties")) return (PFN_vkVoidFunction)list_extensions;
    if (!strcmp(name, "vkCreateInstance")) return (PFN_vkVoidFunction)create_instance;
    PFN_vkVoidFunction found = real_find(instance, name);
#define REPLACE(function, replacement)                                                                       \
    if (strcmp(name, #function) == 0)                                                                        \
    return real.function = (PFN_##function)found, (PFN_vkVoidFunction)(replacement)
    REPLACE(vkEnumeratePhysicalDevices, enumerate);
    REPLACE(vkGetPhysicalDeviceProperties, describe);
    REPLACE(vkGetPhysicalDeviceProperties2, describe_more);
    REPLACE(vkGetPhysicalDeviceFeatures2, list_features);
    REPLACE(vkGetPhysicalDeviceMemoryProperties2, list_memory);
    REPLACE(vkGetBufferMemoryRequirements, list_needs);
    REPLACE(vkAllocateMemory, allocate_memory);
    REPLACE(vkQueueSubmit, submit);
    REPLACE(vkCmdPushConstants, push);
    return found;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names */
void *__real_dlsym(void *library, const char *name);
void *__wrap_dlsym(void *library, const char *name) {
    void *found = __real_dlsym(library, name);
    if (strcmp(name, "vkGetInstanceProcAddr") != 0) return found;
    real_find = (PFN_vkGetInstanceProcAddr)found;
    return pretend.no_loader ? NULL : (void *)find;
}

/* Linux always has a GPU to show. */
int __real_access(const char *path, int mode);
int __wrap_access(const char *path, int mode) {
    return strcmp(path, "/dev/dri") == 0 ? 0 : __real_access(path, mode);
}

/* `auto` would prefer Metal, in a build with its emulator. */
mach_status __wrap_metal_probe(const device_query *query, device_info *out, mach_err *err) {
    (void)query, (void)out;
    return FAIL(err, MACH_ERR_NOT_FOUND, "it is hidden");
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */

static checkpoint *pack;
static const backend_options small = {.context = 8, .max_outputs = 1};

static void assert_fails(mach_status got, const mach_err *err, mach_status status, const char *words) {
    assert_int_equal(got, status);
    if (!strstr(err->message, words)) fail_msg("\"%s\" does not say \"%s\"", err->message, words);
}

static bool auto_takes_gpu(void) {
    backend *b = open_backend(&(subject){.device = "auto"}, checkpoint_weights(pack), small);
    bool is_gpu = b->device.type->is_gpu;
    b->ops->close(b);
    return is_gpu;
}

static void assert_refused(const weights *w, mach_status status, const char *words) {
    backend *b;
    mach_err err;
    backend_options options = small;
    options.device = "vulkan";
    assert_fails(backend_open(w, &options, &b, &err), &err, status, words);
    assert_null(b);
}

static void each_shortfall_is_named_and_auto_takes_the_cpu(void **state) {
    static const struct {
        pretence pretend;
        mach_status status;
        const char *words;
    } cases[] = {
        {{.no_loader = true}, MACH_ERR_NOT_FOUND, "there is no driver for Vulkan"},
        {{.no_devices = true}, MACH_ERR_NOT_FOUND, "there is no driver for Vulkan"},
        {{.no_int64 = true}, MACH_ERR_NOT_FOUND, "the Mock GPU lacks 64-bit integers"},
        {{.moltenvk = 10211}, MACH_ERR_NOT_FOUND, "the Mock GPU lacks MoltenVK 1.3"},
        {{.small_heap = true}, MACH_ERR_MEMORY, "the Mock GPU has 0.01 GB free"},
        {{.out_of_memory = true}, MACH_ERR_MEMORY, "the Mock GPU has no memory left"},
        {{.lost = true}, MACH_ERR_DEVICE, "the Mock GPU was reset or lost"},
        {{.wrong_shaders = true}, MACH_ERR_DEVICE, "failed the Vulkan self-test: its logits differ"},
    };
    pretend = (pretence){0};
    subject_of(state);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pretend = cases[i].pretend;
        assert_refused(checkpoint_weights(pack), cases[i].status, cases[i].words);
        assert_false(auto_takes_gpu());
    }
}

static void auto_takes_a_gpu_and_never_software(void **state) {
    pretend = (pretence){0};
    subject_of(state);
    device_info listed[MAX_DEVICE_TYPES];
    assert_true(auto_takes_gpu());
    assert_int_equal(device_list(listed), 2);
    assert_true(listed[0].type->is_gpu);
    pretend.software = true;
    assert_false(auto_takes_gpu());
    assert_int_equal(device_list(listed), 1);
    assert_false(listed[0].type->is_gpu);
}

static void auto_gives_up_a_draft_before_it_gives_up_the_gpu(void **state) {
    pretend = (pretence){0};
    subject_of(state);
    const weights *w = checkpoint_weights(pack);
    draft_model *model;
    MUST(draft_open(TINY_DRAFT, w, DRAFT_QUANT_NONE, &model, &err));
    draft_weights draft = *draft_model_weights(model);
    draft.decoder.config.head_dim -= 2;
    engine_options options = {.backend = {.context = 8, .draft = &draft}, .max_streams = 1};
    engine *e;
    MUST(engine_open(w, &options, &e, &err));
    assert_true(engine_backend(e)->device.type->is_gpu);
    assert_null(engine_backend(e)->draft);
    engine_close(e);

    pretend.small_heap = true; /* for the model too */
    options.backend.draft = draft_model_weights(model);
    MUST(engine_open(w, &options, &e, &err));
    assert_false(engine_backend(e)->device.type->is_gpu);
    assert_non_null(engine_backend(e)->draft);
    engine_close(e);
    draft_close(model);
}

static void a_small_card_leaves_experts_in_the_hosts_heap_if_it_can(void **state) {
    pretend = (pretence){.discrete = true};
    subject_of(state);
    const weights *w = checkpoint_weights(pack);
    engine_options options = {.backend.context = 8, .max_streams = 1, .cache.off = true};
    device_info device;
    model_needs needs;
    MUST(device_probe("vulkan", &device, &err));
    assert_in_range(device.pinnable_bytes, 1, HEAP_BYTES);
    MUST(model_needs_measure(&device, w, &options, &needs, &err));
    options.gpu_memory_bytes =
        device.driver_bytes + needs.alone.load_bytes + sequence_bytes(&needs.alone, 8) - 1;

    engine *e;
    host_bytes = 0;
    MUST(engine_open(w, &options, &e, &err));
    const host_weights host = placement_measure(&engine_backend(e)->placement, &engine_backend(e)->movable);
    assert_int_equal(host.expert_layers, 2);
    assert_int_equal(host.embedding_bytes, matrix_bytes(&w->embedding));
    assert_in_range(host_bytes, host.pinned_bytes, host.pinned_bytes + (1 << 18));
    engine_close(e);

    pretend.cannot_pin = true;
    MUST(engine_open(w, &options, &e, &err));
    assert_false(engine_backend(e)->device.type->is_gpu);
    engine_close(e);
}

static void another_driver_is_another_arithmetic_whatever_the_name(void **state) {
    pretend = (pretence){0};
    const subject *s = subject_of(state);
    device_info found[3];
    for (int i = 0; i < 3; i++) {
        pretend.driver_update = i < 2 ? 1 : 2;
        MUST(device_probe(s->device, &found[i], &err));
    }
    assert_string_equal(found[0].arithmetic_id, found[1].arithmetic_id);
    assert_string_not_equal(found[0].arithmetic_id, found[2].arithmetic_id);
}

static void moltenvk_gets_no_integer_dot_and_no_fast_math(void **state) {
    pretend = (pretence){0};
    subject_of(state);
    for (int metal = 0; metal < 2; metal++) {
        pretend.moltenvk = metal ? 10300 : 0;
        gpu *g;
        MUST(vulkan_create(VULKAN_REAL_GPU, &g, &err));
        assert_int_equal(vulkan_of(g)->use_integer_dot, vulkan_of(g)->has_integer_dot && !metal);
        assert_int_equal(fast_math, !metal);
        vulkan_close(g);
    }
}

static void a_model_that_it_cannot_run_is_refused_by_name(void **state) {
    pretend = (pretence){0};
    subject_of(state);
    weights w = *checkpoint_weights(pack);
    sublayer first = w.sublayers[0];
    codebook book = *first.deltanet.out.trellis.book;
    book.lattice = NULL;
    first.deltanet.out.trellis.book = &book;
    w.sublayers = &first;
    w.sublayer_count = w.config.layers = 1;
    assert_refused(&w, MACH_ERR_UNSUPPORTED, "takes no codebook that is not an integer lattice");
    w.config.key_dim = 64;
    assert_refused(&w, MACH_ERR_UNSUPPORTED, "takes no DeltaNet heads of any size but 128");
}

static void a_full_device_goes_on_and_a_lost_one_does_not(void **state) {
    pretend = (pretence){0};
    backend *b = open_backend(subject_of(state), checkpoint_weights(pack), small);
    mach_err err;
    pretend.out_of_memory = true;
    assert_fails(b->ops->reserve(b, BLOCK_PAGE, 3, &err), &err, MACH_ERR_MEMORY, "to hold more tokens");
    pretend.out_of_memory = false;
    sample_result result;
    int32_t token = 5;
    feed(b, &token, 0, 1, GREEDY_OUTPUT, &result, NULL);
    assert_true(result.token >= 0);

    step_span span = {.rows = 1, .block_table = &(int32_t){0}};
    step s = {.tokens = &token, .spans = &span, .rows = 1, .span_count = 1};
    for (int attempt = 0; attempt < 2; attempt++) {
        pretend.lost = attempt == 0;
        assert_fails(decoder_step(b, &s, NULL, &err), &err, MACH_ERR_DEVICE, "was reset or lost");
    }
    b->ops->close(b);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_shortfall_is_named_and_auto_takes_the_cpu),
        cmocka_unit_test(auto_takes_a_gpu_and_never_software),
        cmocka_unit_test(auto_gives_up_a_draft_before_it_gives_up_the_gpu),
        cmocka_unit_test(a_small_card_leaves_experts_in_the_hosts_heap_if_it_can),
        cmocka_unit_test(another_driver_is_another_arithmetic_whatever_the_name),
        cmocka_unit_test(moltenvk_gets_no_integer_dot_and_no_fast_math),
        cmocka_unit_test(a_model_that_it_cannot_run_is_refused_by_name),
        cmocka_unit_test(a_full_device_goes_on_and_a_lost_one_does_not),
    };
    setenv("CUDA_VISIBLE_DEVICES", "", 1); /* or `auto` would prefer it */
    pack = open_checkpoint(TINY_PACK);
    int status = harness_main_on("vulkan", argc, argv, tests, COUNT_OF(tests));
    checkpoint_close(pack);
    return status;
}
