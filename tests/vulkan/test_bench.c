/* `mach bench` must not time the compiler of shaders. The linker routes two of its calls through this file.
 */
#include "backend/harness.h"
#include "backend/vulkan/device.h"
#include "cli/parse.h"
#include "engine/engine.h"

/* Pipelines that had been compiled. */
static size_t before_last_request, in_the_end;

static size_t count_pipelines(engine *e) {
    engine_wait_idle(e);
    return vulkan_of(gpu_backend_device((backend *)engine_backend(e)))->pipeline_count;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the linker's names */
mach_status __real_engine_submit(engine *e, const engine_request *request, generation **out, mach_err *err);
mach_status __wrap_engine_submit(engine *e, const engine_request *request, generation **out, mach_err *err) {
    before_last_request = count_pipelines(e);
    return __real_engine_submit(e, request, out, err);
}

void __real_engine_close(engine *e);
void __wrap_engine_close(engine *e) {
    in_the_end = count_pipelines(e);
    __real_engine_close(e);
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */

/* From 256 rows a step takes other shaders than the self-test's and the warm-up's. */
static void the_timed_request_compiles_no_shader(void **state) {
    subject_of(state);
    const command bench = {"bench", COMMAND_BENCH, MODEL_OPTIONAL, .operands = "MODEL"};
    char *arguments[] = {TINY_PACK, "--device=vulkan", "--prompt=256", "--generate=2", NULL};
    cli_options options;
    MUST(options_parse(&bench, arguments, &options, &err));
    MUST(command_bench(&options, &err));
    options_free(&options);
    assert_true(before_last_request > 0);
    assert_int_equal(in_the_end, before_last_request);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_timed_request_compiles_no_shader)};
    return harness_main_on("vulkan", argc, argv, tests, COUNT_OF(tests));
}
