/* A small GPU in software, so that the CUDA back end's own sources can be tested where there is no GPU.
 *
 * Blocks run one at a time until they end or wait for another, and their threads are coroutines. Each warp
 * runs as far ahead of the others as the barriers allow, and fresh memory holds NaN, so a missing barrier or
 * a stale read spoils the results. A copy to the GPU poisons its target at once, and lands only when
 * something waits for it. A read past the end of pinned memory faults. Kernels never overlap and tensor cores
 * round differently: a real GPU still has the last word. */
#include <cstdio>
#include <map>
#include <mutex>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>
#include <vector>

#include "../../support/fiber.h"
#include "backend/cuda/ptx.cuh"

struct emulated_graph {
    std::vector<std::function<void()>> kernels;
};

struct emulated_stream {
    emulated_graph *recording;
    std::vector<std::function<void()>> uploads; /* that have yet to land */
};

struct emulated_event {
    cudaStream_t stream;
    size_t uploads; /* of the stream's, that came before it */
};

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
constexpr size_t MEMORY = (size_t)8 << 30;

/* By default, few, and an odd number. */
const unsigned sm_count = getenv("EMULATE_SMS") ? atoi(getenv("EMULATE_SMS")) : 17;

/* It passes for Hopper, or for the compute capability in EMULATE_SM: 89 is Ada, and 120 a GeForce Blackwell.
 */
const int architecture = getenv("EMULATE_SM") ? atoi(getenv("EMULATE_SM")) : 90;
const size_t max_shared = architecture == 90 ? 227 << 10 : 99 << 10;

struct Copy {
    void *to;
    const void *from; /* NULL for zeros */
    size_t group;
};

struct Thread {
    enum { RUNNING, AT_BARRIER, PAUSED, DONE } state;
    fiber resume;
    bool started;
    size_t exchanges, groups;
    std::vector<Copy> copies;
};

struct Warp {
    Offer offers[2][WARP]; /* a lane can be one exchange ahead of the others */
    size_t completed;
};

struct Block {
    dim3 index;
    Thread threads[MAX_THREADS];
    Warp warps[MAX_THREADS / WARP];
    std::vector<uint4> shared;
};

Block *const blocks = new Block[sm_count](), *block;
fiber scheduler;
const std::function<void()> *kernel;
cudaError_t last_error;

[[noreturn]] void fail(const char *why) {
    fprintf(stderr, "emulator: %s\n", why);
    abort();
}

/* The start and length of each pinned allocation's mapping, which ends with a page that cannot be read. */
std::map<void *, std::pair<char *, size_t>> pinned;
std::mutex pinned_lock;

void land_uploads(cudaStream_t stream, size_t count = SIZE_MAX) {
    auto &uploads = stream->uploads;
    const auto end = uploads.begin() + std::min(count, uploads.size());
    std::for_each(uploads.begin(), end, [](const auto &land) { land(); });
    uploads.erase(uploads.begin(), end);
}

cudaError_t enqueue(cudaStream_t stream, const std::function<void()> &work) {
    land_uploads(stream);
    stream->recording ? stream->recording->kernels.push_back(work) : work();
    return cudaSuccess;
}

void yield() {
    fiber_switch(&scheduler, &block->threads[threadIdx.x].resume);
}

void thread_main() {
    for (;;) {
        yield();
        (*kernel)();
        block->threads[threadIdx.x].state = Thread::DONE;
    }
}

/* Until every lane is at a barrier or done. */
void run_warp(unsigned warp) {
    for (unsigned running = WARP; running;) {
        running = 0;
        for (threadIdx.x = warp * WARP; threadIdx.x < (warp + 1) * WARP; threadIdx.x++) {
            Thread &thread = block->threads[threadIdx.x];
            if (thread.state == Thread::RUNNING) fiber_switch(&thread.resume, &scheduler);
            running += thread.state == Thread::RUNNING;
        }
        if (running % WARP) fail("only some lanes of a warp reached an exchange");
    }
}

void start_block(Block &b, dim3 index, size_t shared_bytes) {
    block = &b;
    b.index = index;
    b.shared.assign(CEIL_DIV(shared_bytes, 16), {~0U, ~0U, ~0U, ~0U});
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
        Thread &thread = b.threads[threadIdx.x];
        if (!std::exchange(thread.started, true)) fiber_start(&scheduler, thread_main);
        thread.state = Thread::RUNNING;
        thread.exchanges = b.warps[threadIdx.x / WARP].completed = 0;
        thread.copies.clear();
    }
}

bool wake(decltype(Thread::state) from) {
    bool any = false;
    for (Thread *thread = block->threads; thread < block->threads + blockDim.x; thread++) {
        if (thread->state == from) thread->state = Thread::RUNNING, any = true;
    }
    return any;
}

/* True if it has ended, and false if it waits for another block. */
bool run_block(Block &b) {
    block = &b, blockIdx = b.index;
    const unsigned count = blockDim.x / WARP;
    for (bool backwards = blockIdx.x % 2;; backwards = !backwards) {
        for (unsigned i = 0; i < count; i++) run_warp(backwards ? count - 1 - i : i);
        if (wake(Thread::PAUSED)) return false;
        if (!wake(Thread::AT_BARRIER)) return true;
    }
}

/* A block keeps its SM only if it has to wait. */
void run_grid(size_t shared_bytes) {
    std::vector<Block *> waiting;
    for (unsigned i = 0; i < gridDim.x * gridDim.y * gridDim.z; i++) {
        if (waiting.size() == sm_count) fail("more blocks wait for each other than there are SMs");
        Block &b = blocks[waiting.size()];
        start_block(b, {i % gridDim.x, i / gridDim.x % gridDim.y, i / gridDim.x / gridDim.y}, shared_bytes);
        if (!run_block(b)) waiting.push_back(&b);
    }
    while (!waiting.empty())
        waiting.erase(std::remove_if(waiting.begin(), waiting.end(), [](Block *b) { return run_block(*b); }),
                      waiting.end());
}

} // namespace

/* ---- What kernels call ---- */

void __syncthreads() {
    block->threads[threadIdx.x].state = Thread::AT_BARRIER;
    yield();
}

void spin_yield() {
    block->threads[threadIdx.x].state = Thread::PAUSED;
    yield();
}

const Offer *emulate_exchange(const Offer &own, bool *first) {
    Warp &warp = block->warps[threadIdx.x / WARP];
    const size_t turn = ++block->threads[threadIdx.x].exchanges;
    warp.offers[turn % 2][threadIdx.x % WARP] = own;
    yield();
    if (first) *first = warp.completed < turn;
    warp.completed = turn;
    return warp.offers[turn % 2];
}

uint8_t *shared_memory() {
    return (uint8_t *)block->shared.data();
}

void cp_async(void *to, const void *from, bool valid) {
    memset(to, 0xFF, 16);
    block->threads[threadIdx.x].copies.push_back(
        {to, valid ? from : nullptr, block->threads[threadIdx.x].groups});
}

void cp_async_commit() {
    block->threads[threadIdx.x].groups++;
}

void emulate_copy_wait(size_t pending) {
    Thread &thread = block->threads[threadIdx.x];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group + pending < thread.groups; ++copy)
        *(uint4 *)copy->to = copy->from ? *(const uint4 *)copy->from : uint4{};
    thread.copies.erase(thread.copies.begin(), copy);
}

/* The first lane to go on multiplies for the whole warp. */
void mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
    struct Operands {
        uint32_t pairs[6];
    };
    static float product[16][8];
    Exchange<Operands> all(Operands{{a.x, a.y, a.z, a.w, b0, b1}});
    if (all.first) {
        float left[16][16], right[16][8];
        for (unsigned lane = 0; lane < WARP; lane++) {
            const Operands operands = all[lane];
            for (unsigned i = 0, g = lane / 4, k = lane % 4 * 2; i < 6; i++) {
                const float2 pair = half2_unpack(operands.pairs[i]);
                if (i < 4)
                    memcpy(&left[g + i % 2 * 8][k + i / 2 * 8], &pair, sizeof pair);
                else
                    right[k + i % 2 * 8][g] = pair.x, right[k + i % 2 * 8 + 1][g] = pair.y;
            }
        }
        for (int row = 0; row < 16; row++) {
            float sums[8] = {};
            for (int k = 0; k < 16; k++)
                for (int column = 0; column < 8; column++) sums[column] += left[row][k] * right[k][column];
            memcpy(product[row], sums, sizeof sums);
        }
    }
    for (int i = 0; i < 4; i++)
        c[i] += product[threadIdx.x % WARP / 4 + i / 2 * 8][threadIdx.x % 4 * 2 + i % 2];
}

cudaError_t emulate_launch(const cudaLaunchConfig_t &config, std::function<void()> thread) {
    const dim3 grid = config.gridDim, size = config.blockDim;
    if (size.x % WARP || size.x > MAX_THREADS || config.dynamicSmemBytes > max_shared || !grid.x || !grid.y ||
        !grid.z)
        return last_error = cudaErrorInvalidValue;
    return enqueue(config.stream, [grid, size, bytes = config.dynamicSmemBytes, thread] {
        static std::mutex one_grid; /* the converter launches from several threads */
        const std::lock_guard<std::mutex> hold(one_grid);
        kernel = &thread, gridDim = grid, blockDim = size;
        run_grid(bytes);
    });
}

int emulated_architecture() {
    return architecture;
}

/* ---- What the host calls ---- */

const char *cudaGetErrorString(cudaError_t) {
    return "the emulator refused";
}

cudaError_t cudaGetLastError() {
    return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int) {
    *properties = {"emulated GPU", architecture / 10, (int)sm_count, max_shared, 0, 1 << 20};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) {
    *value = 0;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = *total = MEMORY;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    *memory = malloc(bytes);
    return *memory ? cudaMemset(*memory, 0xFF, bytes) : cudaErrorMemoryAllocation;
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    const size_t page = sysconf(_SC_PAGESIZE), readable = ROUND_UP(bytes, page);
    char *start = (char *)mmap(nullptr, readable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start, readable, PROT_READ | PROT_WRITE) != 0)
        return cudaErrorMemoryAllocation;
    *memory = start + readable - ROUND_UP(bytes, 256);
    const std::lock_guard<std::mutex> lock(pinned_lock);
    pinned[*memory] = {start, readable + page};
    return cudaMemset(*memory, 0xFF, bytes);
}

cudaError_t cudaFree(void *memory) {
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
    const std::lock_guard<std::mutex> lock(pinned_lock);
    if (const auto mapping = pinned.extract(memory)) munmap(mapping.mapped().first, mapping.mapped().second);
    return cudaSuccess;
}

cudaError_t cudaMemset(void *memory, int value, size_t bytes) {
    memset(memory, value, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    return enqueue(stream, [=] { memset(memory, value, bytes); });
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, int) {
    memcpy(to, from, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, cudaStream_t stream) {
    land_uploads(stream);
    if (kind != cudaMemcpyHostToDevice) return cudaMemcpy(to, from, bytes, kind);
    stream->uploads.push_back([to, copy = std::vector<char>((const char *)from, (const char *)from + bytes)] {
        std::copy(copy.begin(), copy.end(), (char *)to);
    });
    return cudaMemset(to, 0xFF, bytes);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = new emulated_stream();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    land_uploads(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    if (stream->recording) fail("a graph would wait for an event from outside it");
    if (event->stream) land_uploads(event->stream, std::exchange(event->uploads, 0));
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new emulated_event();
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    if (stream->recording) fail("an event would be recorded in a graph");
    *event = {stream, stream->uploads.size()};
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    if (event->stream) land_uploads(event->stream, std::exchange(event->uploads, 0));
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
    stream->recording = new emulated_graph();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = std::exchange(stream->recording, nullptr);
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long) {
    *runnable = new emulated_graph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    land_uploads(stream);
    for (const auto &run : graph->kernels) run();
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    return cudaGraphDestroy(graph);
}
