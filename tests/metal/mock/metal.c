/* The mock's Metal. It has its own spelling of every selector and its own value for every enum, so that a
 * mistake in the back end's does not pass. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/number.h"
#include "mock.h"
#include "runtime.h"

#define MOCK_KERNEL_ROW(name, arguments, max_threads) {"mach_" #name, sizeof(arguments), max_threads},
const mock_kernel mock_kernels[] = {METAL_KERNELS(MOCK_KERNEL_ROW)};

enum { STORAGE_MASK = 0xF0, STORAGE_SHARED = 0, STORAGE_PRIVATE = 0x20, UNTRACKED = 0x100 };
enum { USAGE_READ = 1, USAGE_WRITE = 2 };
enum { NOT_ENQUEUED = 0, COMMITTED = 2, COMPLETED = 4, FAILED = 5 };
enum { MAX_THREADGROUP_MEMORY = 32768, MAX_COMMAND_BUFFERS = 64 };

#define REQUIRE(condition, ...) ((condition) ? (void)0 : mock_fail(__VA_ARGS__))

static executor_info gpu;
static mock_counts counts;

mock_counts mock_count(void) {
    return counts;
}

typedef struct mock_buffer mock_buffer;

/* Unlike Metal's, each is a device of its own, so that two back ends do not answer for each other's buffers.
 */
typedef struct device {
    object head;
    mock_buffer *buffers;
    size_t outside_set; /* buffers that the committed residency set lacks */
    int uncompleted;    /* command buffers */
} device;

/* ---- Buffers and residency ---- */

struct mock_buffer {
    object head;
    device *device;
    mock_buffer *next;
    executor_memory memory;
    bool is_addressed; /* so kernels may reach it */
    bool is_in_set;    /* the device has one residency set at most */
    bool is_resident;  /* that set has been committed since */
    size_t used_by;    /* the number of the last command buffer that named it */
    unsigned long usage;
};

static void destroy_buffer(void *self) {
    mock_buffer *b = self, **link = &b->device->buffers;
    REQUIRE(b->device->uncompleted == 0, "a buffer was freed while a command buffer may reach it");
    while (*link != b) link = &(*link)->next;
    *link = b->next;
    b->device->outside_set--;
    *(b->memory.kind == MEMORY_MAPPED ? &counts.mapped_bytes : &counts.allocated_bytes) -= b->memory.bytes;
    counts.mapped_buffers -= b->memory.kind == MEMORY_MAPPED;
    executor_free(&b->memory);
    object_release(b->device);
}

METHOD(buffer_contents) {
    const executor_memory *memory = &((mock_buffer *)self)->memory;
    REQUIRE(memory->kind != MEMORY_PRIVATE, "a private buffer has no contents");
    return (uintptr_t)memory->host;
}

METHOD(buffer_address) {
    ((mock_buffer *)self)->is_addressed = true;
    return ((mock_buffer *)self)->memory.address;
}

static const mock_class buffer_class = {
    .name = "MTLBuffer",
    .size = sizeof(mock_buffer),
    .destroy = destroy_buffer,
    .methods = (const method[]){{"contents", buffer_contents, 0}, {"gpuAddress", buffer_address, 13}, {0}},
};

static size_t max_buffer_bytes(void) {
    return mock.max_buffer_bytes ? mock.max_buffer_bytes : gpu.memory_bytes / 4 * 3;
}

static uintptr_t buffer_make(device *d, executor_memory memory, unsigned long options) {
    REQUIRE((options & ~STORAGE_MASK) == UNTRACKED, "the mock tracks no hazards");
    REQUIRE(memory.bytes > 0 && memory.bytes <= max_buffer_bytes(), "a buffer of %zu bytes", memory.bytes);
    bool mapped = memory.kind == MEMORY_MAPPED;
    if (!mapped && mock.memory_bytes && counts.allocated_bytes + memory.bytes > mock.memory_bytes) return 0;
    if (!executor_alloc(&memory)) return 0;
    *(mapped ? &counts.mapped_bytes : &counts.allocated_bytes) += memory.bytes;
    counts.mapped_buffers += mapped;
    mock_buffer *b = object_new(&buffer_class);
    b->device = object_retain(d);
    b->memory = memory;
    b->next = d->buffers;
    d->outside_set++;
    return (uintptr_t)(d->buffers = b);
}

METHOD(new_buffer) {
    size_t bytes = ARGUMENT(unsigned long);
    unsigned long options = ARGUMENT(unsigned long), storage = options & STORAGE_MASK;
    REQUIRE(storage == STORAGE_SHARED || storage == STORAGE_PRIVATE, "the storage mode %lu", storage);
    memory_kind kind = storage == STORAGE_SHARED ? MEMORY_SHARED : MEMORY_PRIVATE;
    return buffer_make(self, (executor_memory){.kind = kind, .bytes = bytes}, options);
}

METHOD(new_buffer_no_copy) {
    void *host = ARGUMENT(void *);
    size_t bytes = ARGUMENT(unsigned long), page = (size_t)sysconf(_SC_PAGESIZE);
    unsigned long options = ARGUMENT(unsigned long);
    REQUIRE((uintptr_t)host % page == 0 && bytes % page == 0, "a buffer without a copy must be whole pages");
    REQUIRE((options & STORAGE_MASK) == STORAGE_SHARED && !ARGUMENT(void *),
            "it must be shared, and stay the caller's");
    if (mock.refuses_no_copy) return 0;
    return buffer_make(self, (executor_memory){.kind = MEMORY_MAPPED, .bytes = bytes, .host = host}, options);
}

/* The head of an object that belongs to a device. */
typedef struct child {
    object head;
    device *device;
} child;

static void destroy_child(void *self) {
    object_release(((child *)self)->device);
}

static void *child_new(const mock_class *class, device *d) {
    child *c = object_new(class);
    c->device = object_retain(d);
    return c;
}

METHOD(add_allocation) {
    mock_buffer *b = object_argument(arguments, &buffer_class);
    if (!b->is_in_set) object_retain(b);
    return b->is_in_set = true;
}

METHOD(remove_allocation) {
    mock_buffer *b = object_argument(arguments, &buffer_class);
    REQUIRE(b->is_in_set, "that buffer is not in the residency set");
    b->device->outside_set += b->is_resident;
    b->is_in_set = b->is_resident = false;
    object_release(b);
    return 0;
}

METHOD(commit_residency) {
    for (mock_buffer *b = ((child *)self)->device->buffers; b; b = b->next) {
        b->device->outside_set -= b->is_in_set && !b->is_resident;
        b->is_resident = b->is_in_set;
    }
    return 0;
}

METHOD(do_nothing) {
    return 0;
}

static const mock_class residency_set_class = {
    .name = "MTLResidencySet",
    .size = sizeof(child),
    .destroy = destroy_child,
    .methods = (const method[]){{"addAllocation:", add_allocation, 15},
                                {"removeAllocation:", remove_allocation, 15},
                                {"commit", commit_residency, 15},
                                {"requestResidency", do_nothing, 15},
                                {"endResidency", do_nothing, 15},
                                {0}},
};

const mock_class residency_descriptor_class = {.name = "MTLResidencySetDescriptor", .size = sizeof(object)};

METHOD(new_residency_set) {
    object_argument(arguments, &residency_descriptor_class);
    return (uintptr_t)child_new(&residency_set_class, self);
}

/* ---- Compiling. The executor has the kernels' text built in already ---- */

typedef struct compile_options {
    object head;
    bool is_exact;
    unsigned long language;
} compile_options;

METHOD(set_fast_math) {
    return ((compile_options *)self)->is_exact = (ARGUMENT(int) & 0xFF) == 0;
}

METHOD(set_language_version) {
    return ((compile_options *)self)->language = ARGUMENT(unsigned long);
}

const mock_class compile_options_class = {
    .name = "MTLCompileOptions",
    .size = sizeof(compile_options),
    .methods = (const method[]){{"setFastMathEnabled:", set_fast_math, 0},
                                {"setLanguageVersion:", set_language_version, 0},
                                {0}},
};

/* A function, or its pipeline. */
typedef struct kernel_object {
    object head;
    uint kernel;
} kernel_object;

static uintptr_t kernel_make(const mock_class *class, uint kernel) {
    kernel_object *k = object_new(class);
    k->kernel = kernel;
    return (uintptr_t)k;
}

static const mock_class function_class = {.name = "MTLFunction", .size = sizeof(kernel_object)};

METHOD(new_function) {
    const char *name = string_argument(arguments);
    for (uint k = 0; k < MOCK_KERNELS; k++)
        if (strcmp(mock_kernels[k].name, name) == 0) return kernel_make(&function_class, k);
    return 0;
}

static const mock_class library_class = {
    .name = "MTLLibrary",
    .size = sizeof(object),
    .methods = (const method[]){{"newFunctionWithName:", new_function, 0}, {0}},
};

METHOD(new_library) {
    const char *source = string_argument(arguments);
    const compile_options *options = object_argument(arguments, &compile_options_class);
    object **error = ARGUMENT(object **);
    REQUIRE(strstr(source, "METAL_KERNELS(ENTRY_POINT)") && !strstr(source, "#include \""),
            "the source is not whole");
    REQUIRE(options->is_exact && options->language == 3 << 16,
            "the kernels are Metal 3.0, without fast math");
    if (!mock.compiler_log) return (uintptr_t)object_new(&library_class);
    *error = error_make(3, mock.compiler_log);
    return 0;
}

static uint thread_limit(uint kernel) {
    return mock.max_threads ? mock.max_threads : mock_kernels[kernel].max_threads;
}

METHOD(max_threads) {
    return thread_limit(((kernel_object *)self)->kernel);
}

METHOD(execution_width) {
    return 32;
}

static const mock_class pipeline_class = {
    .name = "MTLComputePipelineState",
    .size = sizeof(kernel_object),
    .methods = (const method[]){{"maxTotalThreadsPerThreadgroup", max_threads, 0},
                                {"threadExecutionWidth", execution_width, 0},
                                {0}},
};

static bool is_named(uint kernel, const char *name) {
    return name && strcmp(mock_kernels[kernel].name, name) == 0;
}

METHOD(new_pipeline) {
    const kernel_object *function = object_argument(arguments, &function_class);
    if (!is_named(function->kernel, mock.bad_pipeline)) return kernel_make(&pipeline_class, function->kernel);
    *ARGUMENT(object **) = error_make(2, "Compiler encountered an internal error");
    return 0;
}

/* ---- Command buffers, each with one encoder ---- */

typedef struct command_buffer command_buffer;

typedef struct command_queue {
    child base;
    object *residency_set;
    command_buffer *pending[MAX_COMMAND_BUFFERS]; /* committed, oldest first */
    int pending_count;
} command_queue;

struct command_buffer {
    object head;
    command_queue *queue;
    size_t number;
    unsigned long status;
    enum { UNENCODED, ENCODING, ENCODED } stage;
    object *awaited_fence;
    object *updated_fence;
    mock_dispatch *dispatches;
    size_t count;
    size_t capacity;
};

typedef struct encoder {
    object head;
    command_buffer *commands; /* NULL once it has ended */
    mock_dispatch next;
    bool has_pipeline;
    size_t argument_bytes;
} encoder;

static const mock_class fence_class = {.name = "MTLFence", .size = sizeof(object)};

static command_buffer *commands_of(void *self) {
    encoder *e = self;
    REQUIRE(e->commands, "that encoder has ended");
    return e->commands;
}

METHOD(set_pipeline) {
    encoder *e = self;
    e->next.kernel = ((kernel_object *)object_argument(arguments, &pipeline_class))->kernel;
    return e->has_pipeline = true;
}

METHOD(set_bytes) {
    encoder *e = self;
    const void *bytes = ARGUMENT(const void *);
    e->argument_bytes = ARGUMENT(unsigned long);
    REQUIRE(e->argument_bytes <= sizeof e->next.arguments && ARGUMENT(unsigned long) == 0,
            "no kernel takes those bytes");
    memcpy(memset(e->next.arguments, 0, sizeof e->next.arguments), bytes, e->argument_bytes);
    return 0;
}

METHOD(set_threadgroup_memory) {
    unsigned long bytes = ARGUMENT(unsigned long);
    REQUIRE(bytes % 16 == 0 && bytes <= MAX_THREADGROUP_MEMORY && ARGUMENT(unsigned long) == 0,
            "%lu bytes of threadgroup memory", bytes);
    return ((encoder *)self)->next.memory_bytes = bytes;
}

typedef struct size3 {
    unsigned long x;
    unsigned long y;
    unsigned long z;
} size3;

METHOD(dispatch_threadgroups) {
    encoder *e = self;
    command_buffer *c = commands_of(e);
    size3 grid = ARGUMENT(size3), threads = ARGUMENT(size3);
    const mock_kernel *k = &mock_kernels[e->next.kernel];
    REQUIRE(e->has_pipeline && e->next.memory_bytes > 0,
            "a dispatch lacks its pipeline or its threadgroup memory");
    REQUIRE(e->argument_bytes == k->argument_bytes, "%s was given another kernel's arguments", k->name);
    REQUIRE(grid.x && grid.y && grid.z && threads.y * threads.z == 1 && threads.x && threads.x % 32 == 0 &&
                threads.x <= thread_limit(e->next.kernel),
            "%s was given an empty grid, or %lu threads", k->name, threads.x);
    REQUIRE(!c->updated_fence, "a dispatch came after the update of the fence");
    memcpy(e->next.grid, (uint[]){grid.x, grid.y, grid.z}, sizeof e->next.grid);
    e->next.threads = threads.x;
    counts.dispatches++;
    if (mock.is_idle || is_named(e->next.kernel, mock.idle_kernel)) return 0;
    REQUIRE(array_reserve(&c->dispatches, &c->capacity, c->count + 1, sizeof e->next), "out of memory");
    c->dispatches[c->count++] = e->next;
    return e->next.follows_barrier = false;
}

METHOD(memory_barrier) {
    REQUIRE(ARGUMENT(unsigned long) == 1, "a barrier must cover buffers");
    counts.barriers++;
    return ((encoder *)self)->next.follows_barrier = true;
}

METHOD(use_resources) {
    mock_buffer *const *buffers = ARGUMENT(mock_buffer *const *);
    unsigned long count = ARGUMENT(unsigned long), usage = ARGUMENT(unsigned long);
    REQUIRE(count > 0, "no resources");
    for (size_t i = 0; i < count; i++) {
        REQUIRE(buffers[i]->head.class == &buffer_class, "a resource is no buffer");
        buffers[i]->used_by = commands_of(self)->number;
        buffers[i]->usage = usage;
    }
    return 0;
}

METHOD(wait_for_fence) {
    REQUIRE(commands_of(self)->count == 0, "a dispatch came before the wait for the fence");
    return (uintptr_t)(commands_of(self)->awaited_fence = object_argument(arguments, &fence_class));
}

METHOD(update_fence) {
    return (uintptr_t)(commands_of(self)->updated_fence = object_argument(arguments, &fence_class));
}

/* Kernels reach memory by address, so any buffer that has one may be needed. */
static void require_residency(const command_buffer *c) {
    if (c->queue->residency_set && c->queue->base.device->outside_set == 0) return;
    for (const mock_buffer *b = c->queue->base.device->buffers; b; b = b->next) {
        unsigned long usage = b->memory.kind == MEMORY_MAPPED ? USAGE_READ : USAGE_READ | USAGE_WRITE;
        bool resident =
            (b->is_resident && c->queue->residency_set) || (b->used_by == c->number && b->usage == usage);
        REQUIRE(resident || !b->is_addressed, "a buffer of %zu bytes is not resident", b->memory.bytes);
    }
}

METHOD(end_encoding) {
    command_buffer *c = commands_of(self);
    require_residency(c);
    c->stage = ENCODED;
    ((encoder *)self)->commands = NULL;
    object_release(c);
    return 0;
}

static void destroy_encoder(void *self) {
    REQUIRE(!((encoder *)self)->commands, "an encoder was released without endEncoding");
}

static const mock_class encoder_class = {
    .name = "MTLComputeCommandEncoder",
    .size = sizeof(encoder),
    .destroy = destroy_encoder,
    .methods = (const method[]){{"setComputePipelineState:", set_pipeline, 0},
                                {"setBytes:length:atIndex:", set_bytes, 0},
                                {"setThreadgroupMemoryLength:atIndex:", set_threadgroup_memory, 0},
                                {"dispatchThreadgroups:threadsPerThreadgroup:", dispatch_threadgroups, 0},
                                {"memoryBarrierWithScope:", memory_barrier, 0},
                                {"useResources:count:usage:", use_resources, 0},
                                {"waitForFence:", wait_for_fence, 0},
                                {"updateFence:", update_fence, 0},
                                {"endEncoding", end_encoding, 0},
                                {0}},
};

METHOD(compute_encoder) {
    command_buffer *c = self;
    REQUIRE(c->stage == UNENCODED && ARGUMENT(unsigned long) == 1,
            "the mock has one concurrent encoder to a buffer");
    encoder *e = object_new(&encoder_class);
    e->commands = object_retain(c);
    c->stage = ENCODING;
    return (uintptr_t)object_autorelease(e);
}

/* With untracked buffers, only a fence keeps two command buffers from overlapping. */
METHOD(commit) {
    command_buffer *c = self;
    command_queue *q = c->queue;
    REQUIRE(c->status == NOT_ENQUEUED && c->stage == ENCODED, "that command buffer cannot be committed");
    REQUIRE(q->pending_count < MAX_COMMAND_BUFFERS, "the queue is full, and would block for ever");
    REQUIRE(q->pending_count == 0 ||
                (c->awaited_fence && c->awaited_fence == q->pending[q->pending_count - 1]->updated_fence),
            "a command buffer may overtake the one before it");
    q->pending[q->pending_count++] = object_retain(c);
    q->base.device->uncompleted++;
    c->status = COMMITTED;
    if (!gpu.runs_late) executor_run(c->dispatches, c->count);
    return 0;
}

METHOD(wait_until_completed) {
    command_buffer *c = self;
    command_queue *q = c->queue;
    REQUIRE(c->status != NOT_ENQUEUED, "waiting for a command buffer that is not committed");
    const char *killer = getenv("MOCK_METAL_KILL_FILE");
    if (killer && access(killer, F_OK) == 0) mock.kill_error = 1;
    while (c->status == COMMITTED) {
        command_buffer *oldest = q->pending[0];
        memmove(q->pending, q->pending + 1, --q->pending_count * sizeof(command_buffer *));
        if (gpu.runs_late && !mock.kill_error) executor_run(oldest->dispatches, oldest->count);
        executor_finish();
        oldest->status = mock.kill_error ? FAILED : COMPLETED;
        q->base.device->uncompleted--;
        object_release(oldest);
    }
    return 0;
}

METHOD(command_status) {
    return ((command_buffer *)self)->status;
}

METHOD(command_error) {
    if (((command_buffer *)self)->status != FAILED) return 0;
    return (uintptr_t)error_make(mock.kill_error,
                                 mock.kill_error == 8 ? "Insufficient Memory" : "Impacting Interactivity");
}

static void destroy_commands(void *self) {
    command_buffer *c = self;
    free(c->dispatches);
    object_release(c->queue);
}

static const mock_class command_buffer_class = {
    .name = "MTLCommandBuffer",
    .size = sizeof(command_buffer),
    .destroy = destroy_commands,
    .methods = (const method[]){{"computeCommandEncoderWithDispatchType:", compute_encoder, 0},
                                {"commit", commit, 0},
                                {"waitUntilCompleted", wait_until_completed, 0},
                                {"status", command_status, 0},
                                {"error", command_error, 0},
                                {0}},
};

METHOD(make_command_buffer) {
    command_buffer *c = object_new(&command_buffer_class);
    c->queue = object_retain(self);
    c->number = ++counts.command_buffers;
    return (uintptr_t)object_autorelease(c);
}

METHOD(add_residency_set) {
    return (uintptr_t)(((command_queue *)self)->residency_set =
                           object_retain(object_argument(arguments, &residency_set_class)));
}

static void destroy_queue(void *self) {
    object_release(((command_queue *)self)->residency_set);
    destroy_child(self);
}

static const mock_class queue_class = {
    .name = "MTLCommandQueue",
    .size = sizeof(command_queue),
    .destroy = destroy_queue,
    .methods = (const method[]){{"commandBuffer", make_command_buffer, 0},
                                {"addResidencySet:", add_residency_set, 15},
                                {0}},
};

/* ---- The device ---- */

METHOD(new_queue) {
    return (uintptr_t)child_new(&queue_class, self);
}

METHOD(new_fence) {
    return (uintptr_t)object_new(&fence_class);
}

METHOD(device_name) {
    return (uintptr_t)string_make(mock.is_intel ? "Intel Iris Plus" : gpu.name);
}

METHOD(supports_family) {
    long family = ARGUMENT(long);
    return family == 1007 ? !mock.is_intel : family == 5001 && mock_macos() >= 13;
}

METHOD(working_set_size) {
    return mock.working_set_bytes ? mock.working_set_bytes : gpu.memory_bytes;
}

METHOD(allocated_size) {
    return counts.allocated_bytes + counts.mapped_bytes;
}

METHOD(max_buffer_length) {
    return max_buffer_bytes();
}

static const mock_class device_class = {
    .name = "MTLDevice",
    .size = sizeof(device),
    .methods =
        (const method[]){{"name", device_name, 0},
                         {"supportsFamily:", supports_family, 0},
                         {"recommendedMaxWorkingSetSize", working_set_size, 0},
                         {"currentAllocatedSize", allocated_size, 0},
                         {"maxBufferLength", max_buffer_length, 0},
                         {"newCommandQueue", new_queue, 0},
                         {"newFence", new_fence, 0},
                         {"newLibraryWithSource:options:error:", new_library, 0},
                         {"newComputePipelineStateWithFunction:error:", new_pipeline, 0},
                         {"newBufferWithLength:options:", new_buffer, 0},
                         {"newBufferWithBytesNoCopy:length:options:deallocator:", new_buffer_no_copy, 0},
                         {"newResidencySetWithDescriptor:error:", new_residency_set, 15},
                         {0}},
};

object *metal_default_device(void) {
    if (mock.has_no_gpu || (!gpu.name[0] && !executor_open(&gpu))) return NULL;
    return object_new(&device_class);
}
