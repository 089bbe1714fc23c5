/* Opens the Vulkan loader, chooses and starts a device, and explains failures. */
#include "backend/vulkan/device.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "backend/vulkan/cooperative.h"
#include "backend/vulkan/layer_settings.h"
#include "base/platform.h"

enum { MAX_DEVICES = 32, MAX_FAMILIES = 32 };
enum { OLDEST_MOLTENVK = 10300 }; /* 1.3.0, the first in which a specialization constant can size an array */

#define PORTABILITY_SUBSET "VK_KHR_portability_subset" /* which only the provisional header names */

#ifdef __APPLE__
#define INSTALL_DRIVER "run `brew install molten-vk vulkan-loader`"
static const char *const loaders[] = {"libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib",
                                      "/usr/local/lib/libvulkan.1.dylib"};
#else
#define INSTALL_DRIVER "install your GPU's, such as mesa-vulkan-drivers"
static const char *const loaders[] = {"libvulkan.so.1"};
#endif

mach_status vulkan_check(const vulkan *vk, VkResult result, const char *action, mach_err *err) {
    const char *name = vk->properties.deviceName;
    switch (result) {
    case VK_SUCCESS: return MACH_OK;
    case VK_ERROR_OUT_OF_HOST_MEMORY:
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
    case VK_ERROR_TOO_MANY_OBJECTS:
        return FAIL(err, MACH_ERR_MEMORY, "the %s has no memory left to %s; close other programs that use it",
                    name, action);
    case VK_ERROR_DEVICE_LOST:
        return FAIL(err, MACH_ERR_DEVICE,
                    "the %s was reset or lost while trying to %s; start again, or use the CPU", name, action);
    default:
        return FAIL(err, MACH_ERR_DEVICE,
                    "the %s failed to %s (Vulkan error %d); update its driver, or use the CPU", name, action,
                    (int)result);
    }
}

static mach_status no_driver(mach_err *err) {
    return FAIL(err, MACH_ERR_NOT_FOUND,
                "there is no driver for Vulkan 1.2; " INSTALL_DRIVER ", or use the CPU");
}

/* Asks the loader if `list` is its function, and vk->physical if it is NULL. */
static bool has_extension(const vulkan *vk, PFN_vkEnumerateInstanceExtensionProperties list,
                          const char *name) {
    enum { MAX_EXTENSIONS = 1024 };
    VkExtensionProperties *all = calloc(MAX_EXTENSIONS, sizeof *all);
    uint32_t count = MAX_EXTENSIONS;
    bool found = false;
    if (all && (list ? list(NULL, &count, all)
                     : vk->vkEnumerateDeviceExtensionProperties(vk->physical, NULL, &count, all)) >= 0)
        for (uint32_t i = 0; i < count; i++) found |= strcmp(all[i].extensionName, name) == 0;
    free(all);
    return found;
}

/* MoltenVK is listed only for programs that ask for such drivers, and its fast math would reorder sums. */
static VkResult create_instance(vulkan *vk, PFN_vkGetInstanceProcAddr get_proc) {
    const char *extensions[] = {VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME,
                                VK_EXT_LAYER_SETTINGS_EXTENSION_NAME};
    VkLayerSettingEXT no_fast_math = {"MoltenVK", "MVK_CONFIG_FAST_MATH_ENABLED",
                                      VK_LAYER_SETTING_TYPE_INT32_EXT, 1, &(int32_t){0}};
    VkLayerSettingsCreateInfoEXT settings = {VK_STRUCTURE_TYPE_LAYER_SETTINGS_CREATE_INFO_EXT,
                                             .settingCount = 1, .pSettings = &no_fast_math};
    VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "Mach",
                                     .apiVersion = VK_API_VERSION_1_2};
    VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application,
                                 .ppEnabledExtensionNames = extensions};
    PFN_vkEnumerateInstanceExtensionProperties list =
        (PFN_vkEnumerateInstanceExtensionProperties)get_proc(NULL, "vkEnumerateInstanceExtensionProperties");
    if (has_extension(vk, list, extensions[0])) {
        info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
        info.pNext = has_extension(vk, list, extensions[1]) ? &settings : NULL;
        info.enabledExtensionCount = info.pNext ? 2 : 1;
    }
    VkInstance instance;
    VkResult result = ((PFN_vkCreateInstance)get_proc(NULL, "vkCreateInstance"))(&info, NULL, &instance);
    if (result == VK_SUCCESS) vk->instance = instance;
    return result;
}

/* The first instance is never destroyed, which keeps the drivers loaded. NVIDIA's is no longer found once it
 * has been unloaded a few dozen times. */
static _Atomic(VkInstance) first_instance;

/* The loader stays open for good, since drivers leave threads and exit handlers behind. */
static mach_status open_instance(vulkan *vk, mach_err *err) {
    void *library = NULL;
    for (size_t i = 0; !library && i < COUNT_OF(loaders); i++) library = dlopen(loaders[i], RTLD_NOW);
    PFN_vkGetInstanceProcAddr get_proc =
        library ? (PFN_vkGetInstanceProcAddr)dlsym(library, "vkGetInstanceProcAddr") : NULL;
    if (!get_proc) return no_driver(err);
    if (create_instance(vk, get_proc) != VK_SUCCESS) return no_driver(err);

    atomic_compare_exchange_strong(&first_instance, &(VkInstance){NULL}, vk->instance);

    vk->get_proc = get_proc;
    int missing = 0;
#define LOAD(name) missing += !(vk->name = (PFN_##name)get_proc(vk->instance, #name));
    VULKAN_FUNCTIONS(LOAD)
#undef LOAD
    return missing ? no_driver(err) : MACH_OK;
}

/* A discrete GPU offers its largest device-local heap, and for pinned weights its largest other one. Any
 * other GPU offers all its heaps, but competes with other programs for the host's memory. */
static void measure_memory(vulkan *vk) {
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    bool budgeted = has_extension(vk, NULL, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    VkPhysicalDeviceMemoryProperties2 memory = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                                .pNext = budgeted ? &budget : NULL};
    vk->vkGetPhysicalDeviceMemoryProperties2(vk->physical, &memory);
    vk->memory = memory.memoryProperties;

    bool unified = !vulkan_is_discrete(vk);
    size_t available = 0, in_host = 0;
    for (uint32_t i = 0; i < vk->memory.memoryHeapCount; i++) {
        const VkMemoryHeap *heap = &vk->memory.memoryHeaps[i];
        size_t left =
            budgeted ? budget.heapBudget[i] - MIN(budget.heapUsage[i], budget.heapBudget[i]) : heap->size;
        if (unified)
            available += left;
        else if (heap->flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
            available = MAX(available, left);
        else
            in_host = MAX(in_host, left);
    }
    if (unified) available = MIN(available, platform_memory_available());
    vk->memory_free = available - MIN(available, DRIVER_RESERVE);
    vk->host_heap_free = in_host - MIN(in_host, DRIVER_RESERVE);
}

/* Makes `device` vk->physical, and reads its properties. Returns what it lacks, or NULL. */
static const char *inspect(vulkan *vk, VkPhysicalDevice device) {
    vk->physical = device;
    vk->vkGetPhysicalDeviceProperties(device, &vk->properties);
    if (vk->properties.apiVersion < VK_API_VERSION_1_2) return "Vulkan 1.2";

    bool has_dot = has_extension(vk, NULL, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME);
    VkPhysicalDeviceShaderIntegerDotProductProperties dot = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES};
    VkPhysicalDeviceDriverProperties driver = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES,
                                               .pNext = has_dot ? &dot : NULL,
                                               .driverID = VK_DRIVER_ID_MAX_ENUM};
    bool has_size_control = has_extension(vk, NULL, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME);
    VkPhysicalDeviceSubgroupSizeControlProperties sizes = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES, .pNext = &driver};
    VkPhysicalDeviceVulkan11Properties properties11 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES,
        .pNext = has_size_control ? (void *)&sizes : &driver};
    vk->vkGetPhysicalDeviceProperties2(
        device, &(VkPhysicalDeviceProperties2){VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                               .pNext = &properties11});
    VkPhysicalDeviceVulkan12Features features12 = {.sType =
                                                       VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    VkPhysicalDeviceFeatures2 features = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &features12};
    vk->vkGetPhysicalDeviceFeatures2(device, &features);

    /* Intel's drivers, and MoltenVK on AMD, run narrower subgroups than subgroupSize says. */
    vk->min_subgroup_size = has_size_control ? sizes.minSubgroupSize : properties11.subgroupSize;
    vk->has_size_control = has_size_control;
    vk->has_integer_dot = has_dot;
    /* MoltenVK gets only the shaders that CI translates to Metal's language. */
    bool moltenvk = driver.driverID == VK_DRIVER_ID_MOLTENVK;
    vk->use_integer_dot = dot.integerDotProduct4x8BitPackedSignedAccelerated && !moltenvk;
    vk->portability_subset = has_extension(vk, NULL, PORTABILITY_SUBSET);
    vk->base.caps.max_allocation = properties11.maxMemoryAllocationSize;
    snprintf(vk->base.caps.name, sizeof vk->base.caps.name, "%s", vk->properties.deviceName);
    snprintf(vk->base.caps.driver_version, sizeof vk->base.caps.driver_version, "%.31s", driver.driverInfo);
    measure_memory(vk);

    VkQueueFamilyProperties families[MAX_FAMILIES];
    uint32_t count = MAX_FAMILIES;
    vk->vkGetPhysicalDeviceQueueFamilyProperties(device, &count, families);
    for (vk->queue_family = 0;
         vk->queue_family < count && !(families[vk->queue_family].queueFlags & VK_QUEUE_COMPUTE_BIT);)
        vk->queue_family++;

    const VkPhysicalDeviceLimits *limits = &vk->properties.limits;
    if (moltenvk && vk->properties.driverVersion < OLDEST_MOLTENVK) return "MoltenVK 1.3";
    if (vk->queue_family == count) return "a compute queue";
    if (!features12.bufferDeviceAddress) return "buffer device addresses";
    if (!features.features.shaderInt64) return "64-bit integers";
    if (vk->min_subgroup_size < 4 ||
        !(properties11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT))
        return "subgroup shuffles";
    if (limits->maxComputeSharedMemorySize < 32768) return "32 KB of workgroup memory";
    if (MIN(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]) < MAX_THREADS)
        return "workgroups of 512 threads";
    return NULL;
}

enum { SOFTWARE = 1, INTEGRATED, DISCRETE }; /* the best last */

static int preference(const vulkan *vk) {
    VkPhysicalDeviceType type = vk->properties.deviceType;
    return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? DISCRETE
           : type == VK_PHYSICAL_DEVICE_TYPE_CPU        ? SOFTWARE
                                                        : INTEGRATED;
}

mach_status vulkan_choose_device(vulkan *vk, vulkan_choice choice, mach_err *err) {
    TRY(open_instance(vk, err));
    VkPhysicalDevice devices[MAX_DEVICES], best = NULL;
    uint32_t count = MAX_DEVICES;
    if (vk->vkEnumeratePhysicalDevices(vk->instance, &count, devices) < 0 || count == 0)
        return no_driver(err);

    /* A real GPU that falls short is an error, even if software could stand in for it. */
    int best_score = 0;
    for (uint32_t i = 0; i < count; i++) {
        bool usable = !inspect(vk, devices[i]);
        int score = preference(vk) + (usable && preference(vk) > SOFTWARE ? DISCRETE : 0);
        if (score > best_score) best = devices[i];
        best_score = MAX(best_score, score);
    }
    const char *lack = inspect(vk, best);
    if (choice == VULKAN_REAL_GPU && preference(vk) == SOFTWARE)
        return FAIL(err, MACH_ERR_NOT_FOUND, "Vulkan has only a software renderer");
    if (lack)
        return FAIL(err, MACH_ERR_NOT_FOUND, "the %s lacks %s; update its driver, or use the CPU",
                    vk->properties.deviceName, lack);
    if (has_extension(vk, NULL, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) vulkan_choose_matrices(vk);
    return MACH_OK;
}

mach_status vulkan_start(gpu *g, mach_err *err) {
    vulkan *vk = vulkan_of(g);
    g->caps.unsplit_rows = vk->use_matrices ? 129 : 257; /* the cooperative tiles are quicker over the keys */
    const char *extensions[4];
    uint32_t count = 0;
    if (vk->use_integer_dot) extensions[count++] = VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME;
    if (vk->portability_subset) extensions[count++] = PORTABILITY_SUBSET;
    VkPhysicalDeviceShaderIntegerDotProductFeatures dot = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES,
        .shaderIntegerDotProduct = VK_TRUE};
    VkPhysicalDeviceVulkan12Features features12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                                   .pNext = vk->use_integer_dot ? &dot : NULL,
                                                   .bufferDeviceAddress = VK_TRUE};
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR, features12.pNext,
        .cooperativeMatrix = VK_TRUE};
    VkPhysicalDeviceSubgroupSizeControlFeatures sizes = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES, &matrices,
        .subgroupSizeControl = VK_TRUE, .computeFullSubgroups = VK_TRUE};
    VkPhysicalDeviceVulkan11Features features11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                                   &sizes, .storageBuffer16BitAccess = VK_TRUE};
    if (vk->use_matrices) {
        extensions[count++] = VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
        extensions[count++] = VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME;
        features12.pNext = &features11;
        features12.shaderFloat16 = features12.shaderInt8 = VK_TRUE;
        features12.vulkanMemoryModel = features12.vulkanMemoryModelDeviceScope = VK_TRUE;
    }
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = vk->queue_family, .queueCount = 1,
                                     .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               &features12,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = count,
                               .ppEnabledExtensionNames = extensions,
                               .pEnabledFeatures = &(VkPhysicalDeviceFeatures){.shaderInt64 = VK_TRUE}};
    VkDevice device;
    TRY(vulkan_check(vk, vk->vkCreateDevice(vk->physical, &info, NULL, &device), "start", err));
    vk->device = device;
    TRY(vulkan_open_queue(vk, err));
    return vulkan_open_staging(vk, err);
}

void vulkan_close(gpu *g) {
    vulkan *vk = vulkan_of(g);
    if (vk->device) {
        vk->vkDeviceWaitIdle(vk->device);
        vulkan_close_profile(vk);
        vulkan_close_queue(vk);
        vulkan_close_memory(vk);
        vk->vkDestroyDevice(vk->device, NULL);
    }
    if (vk->instance && vk->instance != first_instance) vk->vkDestroyInstance(vk->instance, NULL);
    free(vk);
}
