/* What the host chooses for GPUs that CI lacks: the shapes of cooperative matrices, and attention's passes.
 * The devices are made up, after what drivers report. */
#include "backend/gpu/attention.h"
#include "backend/harness.h"
#include "backend/vulkan/cooperative.h"
#include "vulkan_shaders.h"

enum { AMD = 0x1002, INTEL = 0x8086, NVIDIA = 0x10DE };

typedef struct made_up {
    uint32_t vendor;
    VkDriverId driver;
    uint subgroup;
    uint workgroup_kb;
    matrix_shape integer;
    matrix_shape half;
    uint tile_queries; /* expected; 0 if it should do without the matrices */
} made_up;

static const made_up *device;

static void list_features(VkPhysicalDevice physical, VkPhysicalDeviceFeatures2 *out) {
    (void)physical;
    VkPhysicalDeviceVulkan12Features *f12 = out->pNext;
    VkPhysicalDeviceVulkan11Features *f11 = f12->pNext;
    VkPhysicalDeviceSubgroupSizeControlFeatures *sizes = f11->pNext;
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR *matrices = sizes->pNext;
    f12->shaderFloat16 = f12->shaderInt8 = f12->vulkanMemoryModel = f12->vulkanMemoryModelDeviceScope =
        VK_TRUE;
    f11->storageBuffer16BitAccess = sizes->subgroupSizeControl = sizes->computeFullSubgroups = VK_TRUE;
    matrices->cooperativeMatrix = VK_TRUE;
}

static void describe(VkPhysicalDevice physical, VkPhysicalDeviceProperties2 *out) {
    (void)physical;
    VkPhysicalDeviceDriverProperties *driver = out->pNext;
    VkPhysicalDeviceShaderIntegerDotProductProperties *dot = driver->pNext;
    VkPhysicalDeviceSubgroupSizeControlProperties *sizes = dot->pNext;
    driver->driverID = device->driver;
    sizes->requiredSubgroupSizeStages = VK_SHADER_STAGE_COMPUTE_BIT;
}

/* The device's two shapes, and larger ones that saturate or have other sums. */
static VkResult list_shapes(VkPhysicalDevice physical, uint32_t *count,
                            VkCooperativeMatrixPropertiesKHR *all) {
    (void)physical;
    const matrix_shape shapes[] = {device->integer, device->half, {16, 16, 32}, {16, 16, 16}};
    *count = COUNT_OF(shapes);
    for (uint32_t i = 0; i < *count; i++) {
        VkComponentTypeKHR operand = i % 2 ? VK_COMPONENT_TYPE_FLOAT16_KHR : VK_COMPONENT_TYPE_SINT8_KHR;
        VkComponentTypeKHR sum = i == 3  ? operand
                                 : i % 2 ? VK_COMPONENT_TYPE_FLOAT32_KHR
                                         : VK_COMPONENT_TYPE_SINT32_KHR;
        all[i] = (VkCooperativeMatrixPropertiesKHR){.MSize = shapes[i].m,
                                                    .NSize = shapes[i].n,
                                                    .KSize = shapes[i].k,
                                                    .AType = operand,
                                                    .BType = operand,
                                                    .CType = sum,
                                                    .ResultType = sum,
                                                    .saturatingAccumulation = i == 2,
                                                    .scope = VK_SCOPE_SUBGROUP_KHR};
    }
    return VK_SUCCESS;
}

static PFN_vkVoidFunction find(VkInstance instance, const char *name) {
    (void)instance;
    assert_string_equal(name, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    return (PFN_vkVoidFunction)list_shapes;
}

static void matrices_take_the_devices_shapes_or_are_left_alone(void **state) {
    (void)state;
    static const made_up devices[] = {
        {NVIDIA, VK_DRIVER_ID_NVIDIA_PROPRIETARY, 32, 48, {16, 16, 32}, {16, 16, 16}, 32},
        {AMD, VK_DRIVER_ID_MESA_RADV, 32, 64, {16, 16, 16}, {16, 16, 16}, 32},
        {INTEL, VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA, 16, 64, {8, 16, 32}, {8, 16, 16}, 32},
        {INTEL, VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA, 16, 48, {8, 16, 32}, {8, 16, 16}, 16},
        {0, VK_DRIVER_ID_MESA_LLVMPIPE, 8, 32, {8, 8, 8}, {8, 8, 8}, 16},
        /* Too little workgroup memory; subgroups that are too wide; an unknown shape; and two that are slow.
         */
        {AMD, VK_DRIVER_ID_MESA_RADV, 32, 32, {16, 16, 16}, {16, 16, 16}, 0},
        {AMD, VK_DRIVER_ID_MESA_RADV, 64, 64, {16, 16, 16}, {16, 16, 16}, 0},
        {NVIDIA, VK_DRIVER_ID_NVIDIA_PROPRIETARY, 32, 48, {16, 16, 32}, {64, 64, 16}, 0},
        {INTEL, VK_DRIVER_ID_INTEL_OPEN_SOURCE_MESA, 8, 64, {8, 8, 32}, {8, 8, 16}, 0},
        {AMD, VK_DRIVER_ID_AMD_PROPRIETARY, 32, 64, {16, 16, 16}, {16, 16, 16}, 0},
    };
    if (!cooperative_gemm_shader.code) {
        print_message("this build's glslang is too old for cooperative matrices\n");
        skip();
    }
    for (device = devices; device < devices + COUNT_OF(devices); device++) {
        vulkan vk = {.vkGetPhysicalDeviceFeatures2 = list_features,
                     .vkGetPhysicalDeviceProperties2 = describe,
                     .get_proc = find,
                     .properties = {.vendorID = device->vendor,
                                    .limits.maxComputeSharedMemorySize = device->workgroup_kb << 10},
                     .min_subgroup_size = device->subgroup,
                     .has_size_control = true,
                     .has_integer_dot = true};
        vulkan_choose_matrices(&vk);
        assert_int_equal(vk.use_matrices ? vk.large_tile_queries : 0, device->tile_queries);
        if (!vk.use_matrices) continue;
        assert_memory_equal(&vk.integer_shape, &device->integer, sizeof device->integer);
        assert_memory_equal(&vk.half_shape, &device->half, sizeof device->half);
    }
}

static void long_spans_are_unsplit_and_deep_ones_take_several_passes(void **state) {
    (void)state;
    enum { ROWS = 512, UNSPLIT = 129 };
    vulkan vk = {.base = {.kernels = &vulkan_kernels, .caps = {.step_rows = ROWS, .unsplit_rows = UNSPLIT}}};
    attention_schedule s;
    MUST(gpu_schedule_open(&s, ROWS, &err));
    gpu_schedule_begin(&s, &vk.base, 256, 8, UNSPLIT, 4 * ROWS);
    gpu_schedule_span(&s, 0, 0, UNSPLIT - 1);
    gpu_schedule_span(&s, 0, 0, UNSPLIT);
    gpu_schedule_span(&s, 0, 64, 1);
    assert_int_equal(s.pass_count, 3);
    assert_int_equal(s.passes[0].partials, 2 * (UNSPLIT - 1));
    assert_int_equal(s.passes[1].partials, 0);
    assert_int_equal(s.passes[2].partials, 2);

    for (uint beyond = 0; beyond < 2; beyond++) {
        gpu_schedule_begin(&s, &vk.base, 256, 8, ROWS, 4 * ROWS);
        gpu_schedule_span(&s, 0, 32768 - ROWS + beyond, ROWS);
        assert_int_equal(s.pass_count, 1 + beyond);
    }
    gpu_schedule_close(&s);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matrices_take_the_devices_shapes_or_are_left_alone),
        cmocka_unit_test(long_spans_are_unsplit_and_deep_ones_take_several_passes),
    };
    return harness_main_on("vulkan", argc, argv, tests, COUNT_OF(tests));
}
