/* Decides whether shaders use cooperative matrices, and in which shapes. */
#include "backend/vulkan/cooperative.h"

#include "vulkan_shaders.h"

enum { MAX_SHAPES = 256, VENDOR_INTEL = 0x8086 };

/* What a driver says of a device, beyond what every device must have. */
typedef struct support {
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices;
    VkPhysicalDeviceSubgroupSizeControlFeatures size_control;
    VkPhysicalDeviceVulkan11Features features11;
    VkPhysicalDeviceVulkan12Features features12;
    VkPhysicalDeviceSubgroupSizeControlProperties sizes;
    VkPhysicalDeviceShaderIntegerDotProductProperties dot;
    VkPhysicalDeviceDriverProperties driver;
} support;

static void query_support(const vulkan *vk, support *s) {
    *s = (support){
        .matrices = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR},
        .size_control = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES,
                         .pNext = &s->matrices},
        .features11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, .pNext = &s->size_control},
        .features12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, .pNext = &s->features11},
        .sizes = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES},
        .dot = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES, .pNext = &s->sizes},
        .driver = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES, .pNext = &s->dot,
                   .driverID = VK_DRIVER_ID_MAX_ENUM}};
    vk->vkGetPhysicalDeviceFeatures2(
        vk->physical,
        &(VkPhysicalDeviceFeatures2){VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &s->features12});
    vk->vkGetPhysicalDeviceProperties2(
        vk->physical,
        &(VkPhysicalDeviceProperties2){VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &s->driver});
}

/* Those that vulkan_start enables for the shaders in shaders/cooperative/. */
static bool has_features(const support *s) {
    const VkPhysicalDeviceVulkan12Features *f = &s->features12;
    return s->matrices.cooperativeMatrix && s->size_control.subgroupSizeControl &&
           s->size_control.computeFullSubgroups &&
           s->sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT &&
           s->features11.storageBuffer16BitAccess && f->shaderFloat16 && f->shaderInt8 &&
           f->vulkanMemoryModel && f->vulkanMemoryModelDeviceScope;
}

/* AMD's own drivers emulate the matrices on GPUs before RDNA 3, which also lack a dot product of mixed signs.
 * Intel's GPUs before Xe2, which have subgroups of 8, are reported to be faster without them. */
static bool is_fast(const vulkan *vk, const support *s) {
    if (s->driver.driverID == VK_DRIVER_ID_AMD_PROPRIETARY ||
        s->driver.driverID == VK_DRIVER_ID_AMD_OPEN_SOURCE)
        return s->dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated;
    return vk->properties.vendorID != VENDOR_INTEL || vk->min_subgroup_size >= 16;
}

/* Whether the shaders can share out their tiles among subgroups of this size. */
static bool fits(matrix_shape s, uint subgroup, uint max_k) {
    return (s.m == 8 || s.m == 16) && (s.n == 8 || s.n == 16) && (s.k == 8 || s.k == 16 || s.k == max_k) &&
           subgroup >= MAX(8, s.m * s.n / 16) && subgroup <= MIN(2 * s.n, s.k * s.n / 8);
}

/* The largest that fits, or all zero. */
static matrix_shape best_shape(const vulkan *vk, const VkCooperativeMatrixPropertiesKHR *all, uint32_t count,
                               VkComponentTypeKHR operand, VkComponentTypeKHR sum, uint max_k) {
    matrix_shape best = {0};
    for (const VkCooperativeMatrixPropertiesKHR *p = all; p < all + count; p++) {
        matrix_shape s = {.m = p->MSize, .n = p->NSize, .k = p->KSize};
        if (p->AType == operand && p->BType == operand && p->CType == sum && p->ResultType == sum &&
            p->scope == VK_SCOPE_SUBGROUP_KHR && !p->saturatingAccumulation &&
            fits(s, vk->min_subgroup_size, max_k) && s.m * s.n * s.k > best.m * best.n * best.k)
            best = s;
    }
    return best;
}

/* The workgroup memory of cooperative_attention, for the largest heads. */
static uint attention_memory(const vulkan *vk, uint queries) {
    enum { FIXED_BYTES = 16896, QUERY_BYTES = 708 };
    uint staged =
        COOPERATIVE_THREADS / vk->min_subgroup_size * vk->half_shape.n * (vk->half_shape.k / 8 | 1) * 16;
    return FIXED_BYTES + queries * QUERY_BYTES + staged;
}

void vulkan_choose_matrices(vulkan *vk) {
    PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)vk->get_proc(
            vk->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    if (!list || !cooperative_gemm_shader.code || !vk->has_integer_dot || !vk->has_size_control) return;
    support s;
    query_support(vk, &s);
    if (!has_features(&s) || !is_fast(vk, &s)) return;

    VkCooperativeMatrixPropertiesKHR all[MAX_SHAPES];
    uint32_t count = MAX_SHAPES;
    for (uint32_t i = 0; i < count; i++)
        all[i] = (VkCooperativeMatrixPropertiesKHR){
            .sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR, .scope = VK_SCOPE_SUBGROUP_KHR};
    if (list(vk->physical, &count, all) < 0) return;
    vk->integer_shape =
        best_shape(vk, all, count, VK_COMPONENT_TYPE_SINT8_KHR, VK_COMPONENT_TYPE_SINT32_KHR, 32);
    vk->half_shape =
        best_shape(vk, all, count, VK_COMPONENT_TYPE_FLOAT16_KHR, VK_COMPONENT_TYPE_FLOAT32_KHR, 16);
    if (!vk->integer_shape.m || !vk->half_shape.m) return;
    uint memory = vk->properties.limits.maxComputeSharedMemorySize;
    vk->use_matrices = attention_memory(vk, MAX_TILE_QUERIES / 2) <= memory;
    vk->large_tile_queries =
        attention_memory(vk, MAX_TILE_QUERIES) <= memory ? MAX_TILE_QUERIES : MAX_TILE_QUERIES / 2;
}
